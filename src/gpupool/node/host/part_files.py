"""All that one node's part of a job does with files: before its ranks start, and after they are gone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path

from gpupool.node.bootstrap import ensure_link
from gpupool.node.data.volume import VolumeCopy
from gpupool.node.host.commit_calls import CommitCalls
from gpupool.node.host.data_mounts import DataMounts
from gpupool.node.host.host import Host
from gpupool.node.host.part_folders import PartFolders
from gpupool.node.host.part_saving import PartSaving, describe
from gpupool.node.host.resuming import restore
from gpupool.node.storage.bulk import PATIENT_PAUSES, Progress, Stopped, patiently
from gpupool.node.storage.finished import Ending
from gpupool.node.storage.folder_store import FolderStore
from gpupool.node.storage.manifests import OUTPUT
from gpupool.node.storage.saver import Saver
from gpupool.node.storage.store import StoreError
from gpupool.protocol import parts
from gpupool.protocol.dumps import RankDump
from gpupool.protocol.failures import FailureKind, Refused
from gpupool.protocol.job_folder import STORAGE, UNFINISHED, JobFolder, remark
from gpupool.protocol.stored import Listing
from gpupool.protocol.wire import Message
from gpupool.runtime import COMMIT_FOLDER, STORAGE_USED
from gpupool.util.log import ignoring

NOT_IN_VOLUME = "not-in-volume"
"""The folder in the output for what a job wrote to a volume, and the volume did not get."""


class PartFiles:
    """`home` is the job's folder if the part writes in place, and else a folder of the part's own.

    What it borrows goes back when `cleanup` closes.
    """

    def __init__(
        self,
        host: Host,
        order: parts.RunPart,
        home: JobFolder,
        scratch: Path,
        cleanup: contextlib.ExitStack,
        report: Callable[[Message], None],
        is_stopped: Callable[[], bool],
    ) -> None:
        self.is_saved = False
        """The store has all that the part leaves, so this node need keep nothing."""
        self._host = host
        self._order = order
        self._home = home
        self._scratch = scratch
        self._report = report
        self._has_run = self._has_used_storage = False
        self.folders = PartFolders(host, order, home, cleanup, self._remark)
        self.data = DataMounts(host, order, self.folders, cleanup, self._remark, is_stopped)
        # Until the ranks run, the folders hold nothing that the store lacks.
        self._mark_saved(True)
        saver, restored = None, Listing()
        if self.folders.has_own and not order.in_place:
            store = host.stores.open(order.store)
            saver = Saver(store, order.attempt, order.node_rank, host.name)
            if order.resume_from:
                progress = Progress(f"Node {host.name} is fetching the job's saved files", self._remark, is_stopped)
                restored = restore(store, order, self.folders.real, host.spare_files, progress)
        self.data.mount_all()
        calls = CommitCalls(scratch / COMMIT_FOLDER, order.ranks[order.node_rank])
        self.saving = PartSaving(host.name, self.folders, self.data.volumes, saver, calls, report)
        if saver and not restored.is_empty:
            saver.start_from(restored, self.saving.local_state())
            self.folders.note_stored(saver.manifest.listing.files)

    def before_ranks(self) -> None:
        """From now on, what the folders hold may exist nowhere else."""
        self._has_run = True
        self._mark_saved(False)

    def _remark(self, text: str) -> None:
        self._report(parts.Log(remark(text)))

    def _mark_saved(self, is_saved: bool) -> None:
        self.is_saved = is_saved
        if self.folders.workdir:
            self.folders.workdir.is_saved = is_saved

    def variables(self) -> dict[str, str]:
        """What tells the ranks where their files go."""
        order, output = self._order, self.folders.visible[OUTPUT]
        variables = {"GPUPOOL_OUTPUT_DIR": str(output), "GPUPOOL_CONTROL_DIR": str(self._scratch)}
        if order.store.scheme:
            variables["GPUPOOL_STORAGE_PATH"] = order.store.below(STORAGE).url
        elif order.shares_folders or len(order.hosts) == 1:
            variables["GPUPOOL_STORAGE_PATH"] = str(output / STORAGE)
        return variables

    def paths_in_use(self) -> list[Path]:
        """The folders outside the node's own that the ranks need."""
        paths = [self.folders.run] if self._order.request.retries and self.folders.has_own else []
        if self._order.shares_folders:
            meeting_point, run = self.folders.meeting_point, self.folders.visible[OUTPUT].parent
            # docker, which is root, may not enter a user's mount. It can bind the folder that holds one.
            paths = [meeting_point] if run.parent == meeting_point else [meeting_point, run]
        return [path for path in [*paths, *self.data.outside] if not path.is_relative_to(self._host.root)]

    def live_listing(self) -> Listing:
        """For a part that writes in place: its finished files, by keys in the job's folder."""
        listing, store = Listing(), FolderStore(self._home.path)
        self.saving.look()
        for top, watch in self.saving.watches.items():
            ensure_link(str(self._home.live(top)), str(watch.root))
            listing.update(store.describe_live(watch.finished(), self._home.live(top).name).under(top))
        return listing

    def has_just_used_storage(self) -> bool:
        """Whether a rank has asked for the job's own folder in the bucket. It says so once."""
        if self._has_used_storage or not self._order.store.scheme:
            return False
        self._has_used_storage = (self._scratch / STORAGE_USED).exists()
        return self._has_used_storage

    def keep_dumps(self, dumps: list[RankDump]) -> None:
        """Put in the output where each rank was."""
        if not self.folders.has_own:
            return
        folder = self.folders.real[OUTPUT] / "stacks"
        with ignoring("storing the ranks' stacks", OSError):
            folder.mkdir(exist_ok=True)
            for dump in dumps:
                if text := dump.as_text():
                    (folder / f"rank-{dump.progress.rank}.txt").write_text(f"{text}\n", "utf-8", "backslashreplace")

    def finish(self, ending: Ending | None, ended_by_itself: bool) -> None:
        """Save what the ranks have left. `ending` is None if they all succeeded."""
        if self.has_just_used_storage():
            self._report(parts.HasOutput())
        if self.folders.are_taken_over:
            self.saving.is_abandoned = True
            return
        saving = self.saving
        cut_off = saving.end(ending)
        for name in cut_off:
            self._remark(f"The job ended in the middle of writing {name}. That part is kept as {name}{UNFINISHED}.")
        for top in saving.watches:
            self._home.live(top).unlink(missing_ok=True)
        if not self._has_run:
            return
        is_clean = not cut_off and (ended_by_itself or saving.is_quiet)
        last = saving.is_quiet, ended_by_itself, saving.wrote_after_stop
        output = self.folders.real.get(OUTPUT, self._home.output)
        self.data.keep_strays(output)
        problems = [self._publish(volume, output, is_clean) for volume in saving.volumes]
        state = self._save_last(is_final=is_clean)
        if state and not cut_off:
            self._report(parts.LastSave(state, *last))
        for problem in filter(None, problems):
            raise Refused(problem, FailureKind.SETUP)

    def _publish(self, volume: VolumeCopy, output: Path, is_clean: bool) -> str | None:
        """Send a volume the last changes. What it does not get goes to the output. Returns why, if that is a fault."""
        tree, label, problem = volume.watch.finished(), volume.source.label, None
        for name, why in tree.missing.items():
            self._remark(f"{volume.source.path}/{name} is not saved: it {why}.")
        # A retry must not find half a checkpoint there.
        if is_clean or not self._order.request.retries:
            try:
                progress = self.saving.progress(label)
                pauses = PATIENT_PAUSES if volume.source.place.scheme else ()
                for name, why in patiently(lambda: volume.publish(tree, progress), pauses, progress).items():
                    problem = f"{name} {why}"
            except (StoreError, OSError) as error:
                problem = describe(error).rstrip(".")
            except Stopped:
                problem = "its head is gone"
        if not (rest := volume.unpublished(tree)):
            return problem and f"could not write to {label}: {problem}"
        place = f"{NOT_IN_VOLUME}/{volume.source.path}"
        volume.move_to(output / place, rest)
        if problem:
            return f"could not write to {label}: {problem}. What that lacks is in the job's output, in {place}"
        self._remark(f"What the job was writing to {label} as it ended is in its output, in {place}.")
        return None

    def _save_last(self, is_final: bool) -> parts.PartState | None:
        """Returns the part's last state, if the store has all its files."""
        saver, request = self.saving.saver, self._order.request
        if not saver:
            self._mark_saved(not self._order.in_place)
            return parts.PartState()
        try:
            if self.saving.is_abandoned:
                raise Stopped
            failed = self.saving.save_last(is_final)
        except (StoreError, OSError, Stopped) as error:
            if not isinstance(error, Stopped):
                self._tell_of_kept_files(describe(error).rstrip("."))
            return None
        if failed:
            return None
        self._mark_saved(True)
        state = saver.offer()
        if not request.retries:
            saver.keep([])
            with ignoring("deleting a job's earlier saves", StoreError, OSError):
                saver.prune(kept=1)
        return state

    def _tell_of_kept_files(self, cause: str) -> None:
        problem = f"could not save its files: {cause}. It keeps them, and `gpupool fetch` finds them there"
        # A bucket is tried again for as long as the node is up.
        if not self._order.store.scheme:
            raise Refused(problem, FailureKind.SETUP)
        self._remark(f"Node {self._host.name} {problem}.")

    def keep_for_retry(self) -> None:
        """Keep the saved files at hand, in case the job's next attempt comes to this node."""
        if self.is_saved and self.saving.saver:
            stored = self.saving.saver.manifest.listing.files
            self._host.spare_files.put(self._order.job, self.saving.local_state(), stored)
