"""How each attempt of a job spent its time."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from gpupool.protocol.records import AttemptRecord, JobRecord


@dataclass(frozen=True)
class AttemptTimes:
    """One attempt. Its four stretches follow each other, from `since`, and are in seconds."""

    number: int
    nodes: list[str]
    since: float
    waiting: float
    preparing: float
    running: float
    lost: float
    """What it ran after its last committed state, and the next attempt had to do again."""
    outcome: str
    usd: float | None

    @property
    def stretches(self) -> dict[str, float]:
        """The four, by name and in order."""
        return {"waiting": self.waiting, "preparing": self.preparing, "running": self.running, "lost": self.lost}


def timeline_of(record: JobRecord, now: float) -> list[AttemptTimes]:
    """A job's attempts. Waiting costs the job nothing, and the rest its share of the nodes' list price."""
    timeline = []
    since = record.submitted
    for attempt in record.attempts:
        number = attempt.number
        ended = attempt.ended or record.ended or now
        ranks_started = attempt.ranks_started or ended
        kept_until = (attempt.committed or ranks_started) if number < record.attempt else ended
        moments = [since, attempt.started, ranks_started, min(kept_until, ended), ended]
        waiting, preparing, running, lost = (max(end - start, 0) for start, end in itertools.pairwise(moments))
        price = attempt.usd_per_hour
        usd = None if price is None else price * (preparing + running + lost) / 3600
        outcome = _outcome(attempt, record)
        timeline.append(AttemptTimes(number, attempt.nodes, since, waiting, preparing, running, lost, outcome, usd))
        since = ended
    return timeline


def _outcome(attempt: AttemptRecord, record: JobRecord) -> str:
    if attempt.ended:
        return attempt.cause or "succeeded"
    return record.state.value
