"""The ways in which a cloud says no."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from gpupool.errors import GpuPoolError, ProvisionError, SpecError

log = logging.getLogger(__name__)


class CloudError(ProvisionError):
    """A request to a cloud failed."""

    def __init__(self, message: str, denied: bool = False, no_credentials: bool = False) -> None:
        super().__init__(message)
        self.denied = denied
        """The account or its organisation forbids the request, so asking again will not help."""
        self.no_credentials = no_credentials
        """This machine has no credentials for the cloud."""

    @property
    def is_absence(self) -> bool:
        """Whether it says that the thing does not exist. Each cloud has its own way to say so."""
        return False


def is_unused_cloud(error: GpuPoolError) -> bool:
    """Whether an error says only that this machine lacks a cloud's extra, or has no credentials for it."""
    return isinstance(error, SpecError) or (isinstance(error, CloudError) and error.no_credentials)


@contextlib.contextmanager
def unless_absent() -> Iterator[None]:
    """Pass over something that is not there. A listing can still name what has just been deleted."""
    try:
        yield
    except CloudError as error:
        if not error.is_absence:
            raise
        log.debug("It is gone already: %s", error)


class UnusableOffer(ProvisionError):
    """An offer cannot work: its reservation or subnet is wrong, or none of its zones has the machine."""


@dataclass(frozen=True)
class LaunchFailure:
    """Why a cloud did not make a resource, in the terms that failover acts on."""

    kind: Literal["stock", "quota", "transient", "other"]
    """`transient` passes by itself, as throttling does: the update is run again at the same offer."""
    reason: str
    everywhere: bool = False
    """The quota covers all regions."""
    whole_region: bool = False
    """The quota covers every machine type and kind of capacity in its region."""
