"""Keeps jobs' secrets in the pool's entry of the cloud's secret store, so that their jobs outlive the head."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from gpupool.node.head.cloud.api import CloudApi, CloudRefusal
from gpupool.node.head.job_store import JobStore
from gpupool.node.host.host import Host
from gpupool.protocol.codec import decode, encode
from gpupool.protocol.failures import FailureKind, Refused
from gpupool.protocol.request import JobRequest, JobSecrets

FORMAT = 1
# Both clouds take 64 KiB.
MOST_BYTES = 60_000
# A cloud may take minutes to honour the role of a new head. A client waits two for an answer.
PATIENCE_SECONDS = 90
PAUSE_SECONDS = 3

T = TypeVar("T")


@dataclass(frozen=True)
class StoredSecrets:
    """What the pool's entry holds."""

    format: int = FORMAT
    sets: dict[str, JobSecrets] = field(default_factory=dict)


class SecretStore:
    """Holds each distinct set of secrets once, under a random key. Its failures are Refused."""

    def __init__(self, head: Host, api: CloudApi, jobs: JobStore) -> None:
        self._head = head
        self._api = api
        self._jobs = jobs
        self._known: dict[str, JobSecrets] | None = None
        self._lock = threading.Lock()

    def _sets(self) -> dict[str, JobSecrets]:
        if self._known is None:
            text = _patiently(lambda: self._api.read_secret(self._head.cloud_range))
            stored = decode(StoredSecrets, json.loads(text or "{}"))
            if stored.format > FORMAT:
                raise Refused(f"has stored secrets of format {stored.format}, from a newer gpupool. Upgrade gpupool")
            self._known = stored.sets
        return self._known

    def keep(self, request: JobRequest, secrets: JobSecrets) -> JobRequest:
        """Store a job's secrets, unless another's were the same. Returns its request, with their key."""
        if request.kind.is_service or not (request.has_secrets or request.has_build_secrets):
            return request
        with self._lock:
            known = (key for key, each in self._sets().items() if each == secrets)
            return replace(request, secrets_key=next(known, None) or self._add(secrets))

    def _add(self, secrets: JobSecrets) -> str:
        """Store a new set. To make room, the oldest go that no active job has."""
        key = os.urandom(8).hex()
        sets = self._sets() | {key: secrets}
        in_use = {job.request.secrets_key for job in list(self._jobs.active.values())}
        unused = [each for each in self._sets() if each not in in_use]
        while len(text := _as_text(sets)) > MOST_BYTES:
            if not unused:
                problem = f"can store {MOST_BYTES:,} bytes of secrets for its jobs, and this one's do not fit"
                raise Refused(f"{problem}. Put large ones in a volume", FailureKind.SETUP)
            del sets[unused.pop(0)]
        _patiently(lambda: self._api.write_secret(self._head.cloud_range, text))
        self._known = sets
        return key

    def find(self, key: str) -> JobSecrets | None:
        """The secrets that were stored under a key."""
        with self._lock:
            return self._sets().get(key)


def _patiently(ask: Callable[[], T]) -> T:
    give_up_at = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return ask()
        except CloudRefusal as refusal:
            if refusal.kind not in ("transient", "denied") or time.monotonic() > give_up_at:
                problem = f"could not use the cloud's secret store: {refusal}. Try again in a few minutes"
                raise Refused(problem, FailureKind.SETUP) from None
        time.sleep(PAUSE_SECONDS)


def _as_text(sets: dict[str, JobSecrets]) -> str:
    return json.dumps(encode(StoredSecrets(sets=sets)))
