"""The one exception to the promises: what existed only on a cloud node that was terminated with no notice."""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from tests.chaos.train import results_among


@dataclass
class Loss:
    """What went with the node. With the defaults, no node was terminated and nothing is excused."""

    node: str | None = None
    jobs: set = field(default_factory=set)
    """The jobs that it was head of."""
    stored: dict = field(default_factory=dict)
    """The records that the bucket had then, by job."""
    results: set = field(default_factory=set)
    """The job and rank of each result that no other node had, while the bucket lacked it or the job's final record."""

    @classmethod
    def of_node(cls, scenario, name):
        """Take stock just after the node has stopped."""
        loss = cls(name, stored=scenario.pool.stored_records())
        loss.jobs = {job for job, head in scenario.clients.told("head") if head == loss.node}
        loss.jobs |= {job for job, record in loss.stored.items() if record["head"] == loss.node}
        ranks = [rank for rank in scenario.witness.ranks if rank.finished or rank.node == loss.node]
        unsaved = {(rank.job, rank.rank) for rank in ranks if not loss._was_stored_as_ended(rank.job)}
        # A node that could not save a job's files keeps them, and tries again later.
        kept = [job for job, record in loss.stored.items() if name in record.get("unsaved_on", [])]
        unsaved |= {(rank.job, rank.rank) for rank in ranks if rank.node == name and rank.job in kept}
        loss.results = unsaved - _results_under(scenario.pool.node_folders())
        return loss

    def _was_stored_as_ended(self, job):
        return job in self.stored and bool(self.stored[job]["ended"])

    def took_the_outcome(self, job):
        """Whether a final state that a client saw may be gone, so that the job is lost or runs again."""
        return job in self.jobs and not self._was_stored_as_ended(job)

    def took_every_record(self, job):
        return job in self.jobs and job not in self.stored


def _results_under(folders):
    """The nodes go on working, so files come and go during the search."""
    found = set()
    for folder in folders:
        for parent, _, names in os.walk(folder):
            for name in names:
                if name.startswith("result-") and name.endswith(".ckpt"):
                    with contextlib.suppress(FileNotFoundError):
                        found |= results_among([Path(parent, name)])
    return found
