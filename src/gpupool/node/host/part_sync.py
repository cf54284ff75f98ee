"""A worker's side of saving: sends its part's files to the head, and knows which of them the head has confirmed."""

from __future__ import annotations

import json
import time

from gpupool.node.storage.output import BEING_WRITTEN, saveable
from gpupool.node.storage.replica import Replica
from gpupool.protocol import parts
from gpupool.protocol.job_folder import JobFolder
from gpupool.protocol.transfer import receive_files, send_listed
from gpupool.protocol.tree import apply_layout, below, scan
from gpupool.protocol.wire import SILENCE_SECONDS, Link
from gpupool.util.files import Signature, write_whole
from gpupool.util.log import ignoring

SYNC_SECONDS = 10
# A file that is rewritten again and again is finished for only moments at a time.
RETRY_SECONDS = 1
# The head may have to compare large files, and wait for its disk.
STORING_SECONDS = 300


class PartSync:
    """The files of one part of a job, on their way to the head."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._copy = Replica(folder.path)
        self._due = time.monotonic() + SYNC_SECONDS

    def take_inputs(self, head: Link) -> None:
        """Receive the call, and the output of earlier attempts."""
        receive_files(head, self._folder.path)
        apply_layout(self._folder.path, head.receive(parts.InputsSent).layout)
        inputs = scan(self._folder.path, ["output"])
        self._hold(inputs.files)
        self._copy.hold_layout(inputs.layout)

    def _hold(self, files: dict[str, Signature]) -> None:
        """Record that the head has these. If this part is kept, `fetch` can then tell what is new in it."""
        self._copy.held |= files
        if below("output", files):
            sent = {name: signed[:2] for name, signed in below("output", self._copy.held).items()}
            with ignoring("noting which files the head has", OSError):
                write_whole(self._folder.sent, [json.dumps(sent).encode()])

    def sync_if_due(self, head: Link) -> None:
        """Send what has changed, every few seconds."""
        if time.monotonic() >= self._due:
            self._sync(head, succeeded=False)

    def finish(self, head: Link, succeeded: bool) -> bool:
        """Send the rest, once the part's processes are gone. Returns whether the head has it all."""
        if self._copy.held or scan(self._folder.output).files:
            for name in _wait_for_last_copy(head):
                self._copy.held.pop(name, None)
                self._copy.layout["links"].pop(name, None)
        return self._sync(head, succeeded)

    def _sync(self, head: Link, succeeded: bool) -> bool:
        tree = saveable(self._folder, "results", "output")
        changed = self._copy.outdated(tree.files)
        is_whole = True
        if changed or tree.layout != self._copy.layout:
            links = {name: to for name, to in tree.links.items() if self._copy.layout["links"].get(name) != to}
            head.stream.settimeout(STORING_SECONDS)
            head.send(parts.SendingFiles({"folders": tree.folders, "links": links}))
            tree.missing |= send_listed(head, self._folder.path, changed)
            stored = head.receive(parts.FilesStored)
            head.stream.settimeout(SILENCE_SECONDS)
            self._hold({name: changed[name] for name in stored.names if name in changed})
            if not stored.failed:
                self._copy.hold_layout(tree.layout)
            is_whole = not stored.failed and not self._copy.outdated(tree.files)
        deleted = self._copy.take_deleted(tree, succeeded and is_whole)
        head.send(parts.Synced(deleted, below("output", tree.missing)))
        is_behind = BEING_WRITTEN in tree.missing.values() or not is_whole
        self._due = time.monotonic() + (RETRY_SECONDS if is_behind else SYNC_SECONDS)
        return is_whole


def _wait_for_last_copy(head: Link) -> list[str]:
    """Wait until the head takes the last copy. Returns the files that it wants again."""
    while True:
        head.send(parts.Finishing())
        answer = head.receive(parts.LastCopy)
        if not answer.wait:
            return answer.again
