"""Saves what one node's ranks write: every few seconds, for each state that the head commits, and at their end."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from gpupool.node.data.volume import VolumeCopy
from gpupool.node.host.commit_calls import CommitCalls
from gpupool.node.host.part_folders import PartFolders
from gpupool.node.job_threads import in_job_thread
from gpupool.node.storage.bulk import Progress, Stopped
from gpupool.node.storage.finished import BEING_WRITTEN, Ending
from gpupool.node.storage.manifests import shown_name
from gpupool.node.storage.saver import LocalState, Saver
from gpupool.node.storage.store import StoreError
from gpupool.node.storage.upload import CHANGED, local_files
from gpupool.protocol import parts
from gpupool.protocol.failures import failure_of
from gpupool.protocol.job_folder import remark
from gpupool.protocol.stored import Listing, StoredFile
from gpupool.protocol.tree import Tree
from gpupool.protocol.wire import Message
from gpupool.util.log import ignoring

log = logging.getLogger(__name__)

SAVE_SECONDS = 10
# A file that is rewritten again and again is finished for only moments at a time.
RETRY_SECONDS = 1
QUIET_SECONDS = 5
"""Files that have all stayed as they are for this long, on every node, are taken for a whole checkpoint."""
# Each save writes a manifest of all the files, so with many of them the saves are further apart.
FILES_A_SECOND = 1000
# Through a shared folder, a file's closing arrives a moment after its writer has gone on.
CLOSING_SECONDS = 1


def describe(error: StoreError | OSError) -> str:
    """Why saving has failed."""
    return str(error) if isinstance(error, StoreError) else f"it {failure_of(error).message}"


@dataclass
class _Offer:
    """What the part has put into a state that the head has yet to confirm."""

    number: int
    local: LocalState
    volumes: list[Tree]
    changes: tuple[int, int]
    deleted: dict[str, StoredFile] = field(default_factory=dict)


class PartSaving:
    """Watches a part's folders and volumes from now on. With no `saver`, only its volumes are saved."""

    def __init__(
        self,
        node: str,
        folders: PartFolders,
        volumes: list[VolumeCopy],
        saver: Saver | None,
        calls: CommitCalls,
        report: Callable[[Message], None],
    ) -> None:
        self.saver = saver
        self.volumes = volumes
        self.watches = folders.watch()
        self._folders = folders
        self.is_abandoned = False
        """Its store is gone, so nothing more is tried."""
        self._node = node
        self._all_watches = [*self.watches.values(), *(volume.watch for volume in volumes)]
        self._calls = calls
        self._report = report
        self._busy = threading.Lock()
        self._saving: Future[None] | None = None
        self._due = self._news_due = time.monotonic() + SAVE_SECONDS
        self._committed = self._changes, self._log_changes
        self._offer: _Offer | None = None
        self._changes_at_stop: int | None = None
        self._is_over = self._has_output = False
        self._last_complaint = ""

    def local_state(self) -> LocalState:
        """The finished files, as of the last look."""
        state = LocalState()
        for top, watch in self.watches.items():
            tree = watch.finished()
            if not tree.is_empty:
                state.files |= local_files(watch.root, tree, f"{top}/")
                state.rest.update(Listing({}, tree.folders, tree.links, tree.missing).under(top))
        return state

    @property
    def _changes(self) -> int:
        return sum(watch.changes for watch in self._all_watches)

    @property
    def _log_changes(self) -> int:
        return sum(watch.log_changes for watch in self._all_watches)

    @property
    def is_quiet(self) -> bool:
        """Whether no file but a log has changed for some seconds."""
        if not self._folders.has_own:
            return not self._folders.has_open_files()
        return all(watch.is_quiet(QUIET_SECONDS) for watch in self._all_watches)

    @property
    def wrote_after_stop(self) -> bool:
        """Whether the ranks have changed a file since they were told to end."""
        return self._changes_at_stop is not None and self._changes > self._changes_at_stop

    def _pause(self, *folders: LocalState | Tree) -> float:
        return max(SAVE_SECONDS, sum(len(folder.files) for folder in folders) / FILES_A_SECOND)

    def _remark(self, text: str) -> None:
        self._report(parts.Log(remark(text)))

    def progress(self, what: str = "its files", is_worth_telling: bool = True) -> Progress:
        """For one transfer."""
        say = self._remark if is_worth_telling else None
        return Progress(f"Node {self._node} is saving {what}", say, lambda: self.is_abandoned)

    # While the ranks run.

    def tick(self, soon: bool) -> bool:
        """Look at the files, and start a save if one is due. Returns whether the head should hear of it at once."""
        for watch in self._all_watches:
            watch.look_if_due(soon)
        is_idle = not self._saving or self._saving.done()
        if self.saver and is_idle and time.monotonic() >= self._due:
            self._saving = in_job_thread(self._save_latest)
        return self._calls.look()

    def look(self, nobody_was_killed: bool = False) -> None:
        """Look at all the files now."""
        for watch in self._all_watches:
            watch.look(nobody_was_killed)

    def before_stop(self, is_late: bool = False) -> None:
        """Note what is open, and start to save at once, since the node itself may be about to go.

        It `is_late` if the ranks may have been signalled already.
        """
        if self._changes_at_stop is None:
            for watch in self._all_watches:
                watch.before_stop(is_late)
            self._changes_at_stop = self._changes
            self._due = 0

    @property
    def all_changes(self) -> int:
        """A number that rises whenever a file in the job's folders changes, a log too."""
        return self._changes + self._log_changes

    def heartbeat(self, is_done: bool) -> parts.Heartbeat:
        """What the head needs to know to commit a state."""
        # Once ranks are being killed, silence no longer means that a checkpoint is whole.
        is_quiet = self.is_quiet and self._changes_at_stop is None
        return parts.Heartbeat(is_quiet, self._has_news(), bool(self._changes), self._calls.complete, is_done)

    def _has_news(self) -> bool:
        if not (self.saver or self.volumes):
            return False
        changes, log_changes = self._committed
        return self._changes != changes or (self._log_changes != log_changes and time.monotonic() >= self._news_due)

    def _save(self, local: LocalState, progress: Progress, is_final: bool = False) -> dict[str, str]:
        if not self.saver:
            return {}
        before = self.saver.manifest
        failed = self.saver.save(local, progress, is_final)
        if self.saver.manifest is not before:
            self._folders.note_stored(self.saver.manifest.listing.files)
        if not (self._has_output or self.saver.manifest.listing.is_empty):
            self._has_output = True
            self._report(parts.HasOutput())
        return failed

    def _complain(self, error: StoreError | OSError, what: str = "its files") -> str:
        problem = f"could not save {what}: {describe(error).rstrip('.')}"
        if problem != self._last_complaint:
            self._last_complaint = problem
            log.warning("This node %s", problem)
            self._remark(f"Node {self._node} {problem}. That is tried again.")
        return problem

    def _prune(self) -> None:
        # A user's own bucket may forbid it, and the job is saved all the same.
        with ignoring("deleting what no state needs", StoreError, OSError):
            if self.saver:
                self.saver.prune()

    def _save_latest(self) -> None:
        with self._busy, ignoring("saving a job's latest files", Stopped):
            if self._is_over:
                return
            local, is_behind = self.local_state(), False
            try:
                failed = self._save(local, self.progress(is_worth_telling=False))
                is_behind = CHANGED in failed.values() or BEING_WRITTEN in local.rest.missing.values()
                self._prune()
            except (StoreError, OSError) as error:
                self._complain(error)
            is_urgent = is_behind or self._changes_at_stop is not None
            self._due = time.monotonic() + self._pause(local) * (RETRY_SECONDS / SAVE_SECONDS if is_urgent else 1)

    # Committing a state.

    def commit(self, order: parts.Commit) -> None:
        """Take stock now, when the other nodes do, and then save that."""
        self._calls.is_being_served = order.is_called_for
        in_job_thread(self._take_stock, order)

    def _take_stock(self, order: parts.Commit) -> None:
        is_called_for = order.is_called_for
        self.look(nobody_was_killed=is_called_for)
        deadline = time.monotonic() + CLOSING_SECONDS
        while is_called_for and BEING_WRITTEN in self.local_state().rest.missing.values():
            if time.monotonic() > deadline:
                break
            time.sleep(CLOSING_SECONDS / 10)
            self.look(nobody_was_killed=True)
        if order.even_if_busy or (self.is_quiet and self._changes_at_stop is None):
            volumes = [volume.watch.finished() for volume in self.volumes]
            changes = self._changes, self._log_changes
            self._offer_state(_Offer(order.number, self.local_state(), volumes, changes))
        else:
            self._report(parts.Committed(order.number, None, "has files that are changing"))

    def _offer_state(self, offer: _Offer) -> None:
        state, problem = None, "has ended"
        with self._busy, ignoring("saving a job's state", Stopped):
            try:
                if not self._is_over:
                    failed = self._save(offer.local, self.progress())
                    changed = [name for name, why in failed.items() if why == CHANGED]
                    if changed:
                        problem = f"had {shown_name(changed[0])} change while it was saved"
                    else:
                        state = self.saver.offer() if self.saver else parts.PartState()
                        offer.deleted = self.saver.manifest.deleted if self.saver else {}
                        self._offer = offer
            except (StoreError, OSError) as error:
                problem = self._complain(error)
        self._report(parts.Committed(offer.number, state, None if state else problem))

    def commit_over(self, order: parts.CommitOver) -> None:
        """Send the volumes their changes, let go of older states, and let ranks that wait go on."""
        in_job_thread(self._conclude, order)

    def _conclude(self, order: parts.CommitOver) -> None:
        problem = order.problem
        with self._busy, ignoring("concluding a state", Stopped):
            offer = self._offer
            if offer and offer.number == order.number and not (problem or self._is_over):
                self._news_due = time.monotonic() + self._pause(offer.local, *offer.volumes)
                try:
                    for volume, tree in zip(self.volumes, offer.volumes, strict=True):
                        volume.publish(tree, self.progress(volume.source.label))
                    if self.saver:
                        self.saver.keep(order.keep)
                        self.saver.forget_deleted(offer.deleted)
                    self._committed = offer.changes
                except (StoreError, OSError) as error:
                    problem = f"node {self._node} {self._complain(error)}"
                self._prune()
        if order.is_called_for:
            self._calls.answer(problem)

    # Once the ranks are gone.

    def end(self, ending: Ending | None) -> list[str]:
        """Stop saving, and set aside the files that the ranks were cut off in. Returns their names."""
        self._is_over = True
        cut_off = []
        for top, watch in self.watches.items():
            cut_off += [shown_name(f"{top}/{name}") for name in watch.end(ending)]
        for volume in self.volumes:
            cut_off += [f"{volume.source.path}/{name}" for name in volume.watch.end(ending)]
        # A save that is under way goes on to its end. Any that starts later does nothing.
        while not self.is_abandoned:
            if self._busy.acquire(timeout=0.1):
                self._busy.release()
                break
        return cut_off

    def save_last(self, is_final: bool) -> dict[str, str]:
        """Save the folders as they are now. Returns what could not be, each with the reason."""
        for watch in self.watches.values():
            watch.rescan()
        return self._save(self.local_state(), self.progress(), is_final)
