"""Where a job's Ray nodes are, and waiting for them."""

from __future__ import annotations

import socket
from collections.abc import Callable
from dataclasses import dataclass

from gpupool.node.job.plan import RayShape
from gpupool.protocol.failures import FailureKind, Refused
from gpupool.util import hardware
from gpupool.util.polling import holds_within

JOIN_SECONDS = 180


@dataclass(frozen=True)
class RayAddresses:
    """The IP addresses of this node and of Ray's head, and the head's port."""

    own: str
    head: str
    port: int

    @classmethod
    def of(cls, shape: RayShape, port: int) -> RayAddresses:
        """Look up the shape's hosts."""
        return cls(_address_of(shape.hosts[shape.node_rank]), _address_of(shape.hosts[0]), port)

    @property
    def cluster(self) -> str:
        """The cluster's address, as `ray.init` takes it."""
        return f"[{self.head}]:{self.port}" if ":" in self.head else f"{self.head}:{self.port}"

    def head_is_listening(self) -> bool:
        """Whether the head takes connections yet."""
        with socket.socket(hardware.family_of(self.head)) as probe:
            return probe.connect_ex((self.head, self.port)) == 0


def _address_of(host: str) -> str:
    """A host's address: an IPv4 one where there is one, since Ray knows those best."""
    return min(hardware.addresses_of(host), key=lambda address: ":" in address)


def wait_until(condition: Callable[[], object], what: str) -> None:
    """Wait for a step of the cluster's start, and fail the job if it does not come."""
    if not holds_within(JOIN_SECONDS, condition, pause=0.02):
        raise Refused(f"waited {JOIN_SECONDS}s for {what}. Check that the nodes reach each other", FailureKind.SETUP)
