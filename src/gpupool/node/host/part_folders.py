"""The output folder and the working folder of one node's part of a job, and the paths at which its ranks see them."""

from __future__ import annotations

import contextlib
import json
import os
import posixpath
from collections.abc import Callable, Mapping
from pathlib import Path

from gpupool.node.bootstrap import is_private
from gpupool.node.host.host import Host
from gpupool.node.host.stable_paths import StablePaths
from gpupool.node.host.workdir import Workdir
from gpupool.node.storage.finished import FileWatch
from gpupool.node.storage.manifests import OUTPUT, WORK, shown_name
from gpupool.node.storage.writers import writers_below
from gpupool.protocol.failures import FailureKind, Refused
from gpupool.protocol.job_folder import JobFolder
from gpupool.protocol.parts import RunPart
from gpupool.protocol.stored import StoredFile
from gpupool.protocol.tree import is_log, scan
from gpupool.util.files import digest_of, write_whole
from gpupool.util.log import ignoring


class PartFolders:
    """Makes them. When `cleanup` closes, what the job wrote in either is in the output folder of `home`."""

    def __init__(
        self, host: Host, order: RunPart, home: JobFolder, cleanup: contextlib.ExitStack, remark: Callable[[str], None]
    ) -> None:
        self.has_own = not (order.shares_folders and order.node_rank)
        """False on a node that only uses the first node's."""
        self.real: dict[str, Path] = {}
        """Where each is on this node's disk, by its name in a manifest. A job that runs in place has no working one."""
        self.workdir: Workdir | None = None
        self._host = host
        self._order = order
        self._home = home
        self._cleanup = cleanup
        self._remark = remark
        self._stable: StablePaths | None = None
        if self.has_own:
            self._make()
        self.visible = dict(self.real)
        """Where the ranks see them. The agent must not touch these: it carries a mount's requests, and could hang."""
        if order.shares_folders:
            self._make_meeting_point()

    def _make(self) -> None:
        order, request, home = self._order, self._order.request, self._home
        home.output.mkdir(parents=True, exist_ok=True)
        write_whole(home.finished, [b"{}"])
        self.real[OUTPUT] = home.output
        if request.snapshot:
            borrowed = self._host.workdirs.borrow(
                request.snapshot, request.project, request.cwd, home.output, self._remark
            )
            self.workdir = self._cleanup.enter_context(borrowed)
            self.real[WORK] = self.workdir.path
        # Other jobs keep the working folder's path, under which compilers have cached what they built.
        if request.retries or order.shares_folders:
            stable = StablePaths(self._host.root, order.job, order.node_rank, dict(self.real))
            self._stable = self._cleanup.enter_context(stable)
            self.real = {name: stable.path / name for name in self.real}

    @property
    def run(self) -> Path:
        """The folder that holds both, for a job that may be retried or that shares them."""
        return self.real[OUTPUT].parent

    @property
    def are_taken_over(self) -> bool:
        """Whether a later attempt, on a node with the same disk, has their paths by now."""
        return bool(self._stable and self._stable.is_taken_over)

    @property
    def meeting_point(self) -> Path:
        """A private folder that each of the job's nodes has at one path, in every attempt."""
        return Path("/tmp", f"gpupool-{digest_of([self._host.settings.link_key, self._order.job])}")

    def _make_meeting_point(self) -> None:
        self.meeting_point.mkdir(0o700, exist_ok=True)
        if not is_private(str(self.meeting_point)):
            problem = f"has another user's {self.meeting_point}, where it would share the job's folders"
            raise Refused(f"{problem}. Submit the job again", FailureKind.SETUP)
        self._cleanup.callback(_remove_if_empty, self.meeting_point)

    def share(self, while_running: contextlib.ExitStack, is_stopped: Callable[[], bool]) -> None:
        """Let the ranks see the first node's folders, until `while_running` closes."""
        order, host = self._order, self._host
        if not (first := order.first_node):
            return
        if self.has_own:
            while_running.enter_context(host.sharing.offer(order.token, self.run, len(order.hosts)))
        joined = host.sharing.join(
            order.token,
            lambda: host.stores.connect(first),
            self.meeting_point / "run",
            may_install=host.settings.is_cloud_node,
            is_stopped=is_stopped,
            say=self._remark,
        )
        run = while_running.enter_context(joined)
        self.visible = {name: run / name for name in ((OUTPUT, WORK) if order.request.snapshot else (OUTPUT,))}

    def _name_of(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self._order.request.cwd, path))

    def path_of(self, path: str) -> Path:
        """Where a path of the ranks' own, from their current folder, is on this node's disk."""
        return self.real[WORK] / self._name_of(path)

    def link_data(self, path: str, target: Path) -> None:
        """Put a link in the working folder, which is not among what the job wrote."""
        link = self.path_of(path)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)
        if self.workdir:
            self.workdir.data_links.add(self._name_of(path))

    def watch(self) -> dict[str, FileWatch]:
        """Begin to watch what the job writes in each."""
        if not self.has_own:
            return {}
        output, is_alone = self.real[OUTPUT], not self._order.shares_folders
        watches = {OUTPUT: FileWatch(output, lambda: scan(output), self._home.finished, is_alone)}
        if workdir := self.workdir:
            work = self.real[WORK]
            watches[WORK] = FileWatch(work, lambda: workdir.written(work), workdir.journal, is_alone)
        return watches

    def has_open_files(self) -> bool:
        """Whether this node is writing to the first node's folders, which that one may not see."""
        if OUTPUT not in self.visible:
            return False
        run = self.visible[OUTPUT].parent
        return not all(map(is_log, writers_below(run.parent.resolve() / run.name)))

    def note_stored(self, files: Mapping[str, StoredFile]) -> None:
        """Record what the store has. If this part is kept, `fetch` can then tell what is new in it."""
        stamps = {shown_name(name): (file.size, file.modified) for name, file in files.items()}
        with ignoring("noting which files the store has", OSError):
            write_whole(self._home.sent, [json.dumps(stamps).encode()])


def _remove_if_empty(folder: Path) -> None:
    with ignoring("removing a folder that a node on the same machine may still use", OSError):
        os.rmdir(folder)
