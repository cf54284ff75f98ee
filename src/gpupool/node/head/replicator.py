"""Keeps a copy of a head's records on another node."""

from __future__ import annotations

import itertools
import threading

from gpupool.node.head.members import Members
from gpupool.protocol.failures import Refused
from gpupool.protocol.records import JobRecord
from gpupool.protocol.rpc import KeepCopies
from gpupool.protocol.wire import LinkLost
from gpupool.util.log import ignoring


class RecordReplicator:
    """Copies each changed record to the node that would be head next."""

    def __init__(self, members: Members) -> None:
        self._members = members
        self._pending: dict[str, JobRecord] = {}
        self._wake = threading.Event()

    def on_saved(self, record: JobRecord) -> None:
        """Have a record copied soon."""
        if len(self._members) > 1:
            self._pending[record.id] = record
            self._wake.set()

    def step(self) -> None:
        """Wait until there are records to copy, and copy them."""
        self._wake.wait()
        self._wake.clear()
        records = [self._pending.pop(job) for job in list(self._pending)]
        for member in itertools.islice(self._members, 1, None):
            if member.is_reachable:
                with ignoring(f"copying records to {member.name}", LinkLost, Refused):
                    member.links.ask(KeepCopies(records))
                    return
