"""The few requests that a head makes of its cloud, under its own role.

Each cloud's package under `clouds/` has a module `head_api`, with a class `KindApi`.
"""

from __future__ import annotations

import abc
import importlib
from dataclasses import dataclass
from typing import Literal

from gpupool.protocol.scaling import CloudRange, LaunchTemplate

RefusalKind = Literal["stock", "quota", "transient", "denied", "other"]
"""After a `transient` refusal nobody knows whether the request was carried out."""
InstanceState = Literal["running", "stopped", "ending"]
"""One that is starting counts as running."""


class CloudRefusal(Exception):
    """A cloud did not do what a head asked. The text is one clause."""

    def __init__(self, text: str, kind: RefusalKind) -> None:
        super().__init__(text.rstrip("."))
        self.kind = kind


@dataclass(frozen=True)
class LaunchRequest:
    """One try to get a launch's machines. Sending it twice gets them once."""

    launch: str
    """The launch's token, with which its instances are tagged."""
    number: int
    """How many other templates the launch has tried before."""
    template: LaunchTemplate
    count: int
    user_data: str
    is_last: bool
    """No other template is left to try."""


@dataclass(frozen=True)
class Instance:
    """One of the pool's launched instances, as its cloud lists it."""

    id: str
    launch: str
    state: InstanceState
    private_host: str | None
    public_host: str | None
    has_unsaved_results: bool = False
    spot_request: str | None = None
    interface: str | None = None
    """The id of its first network interface."""


class CloudApi(abc.ABC):
    """Any thread may call it. Each method may raise CloudRefusal."""

    launch_pause: float
    """The fewest seconds between two launches."""
    listing_lag: float
    """How long a new instance may be missing from a listing."""

    @abc.abstractmethod
    def launch(self, pool: CloudRange, request: LaunchRequest) -> list[str]:
        """Start all the instances of a request or none, and return their ids."""

    @abc.abstractmethod
    def instances(self, pool: CloudRange) -> list[Instance]:
        """All the instances that any head has launched for the pool."""

    @abc.abstractmethod
    def end(self, instance: Instance) -> None:
        """Begin to delete an instance, with its disks."""

    @abc.abstractmethod
    def read_secret(self, pool: CloudRange) -> str | None:
        """What the pool's entry in the secret store holds."""

    @abc.abstractmethod
    def write_secret(self, pool: CloudRange, text: str) -> None:
        """Replace what it holds."""

    def equip(self, pool: CloudRange, instance: Instance, node: str) -> None:
        """Give a new instance what its launch could not. Doing so twice is harmless."""
        return

    def clear_up(self, pool: CloudRange, instance: Instance) -> None:
        """Remove what outlasts an instance that has ended."""
        return


def api_for(kind: str) -> CloudApi:
    """The API of the cloud that has this name."""
    return importlib.import_module(f"gpupool.clouds.{kind}.head_api").KindApi()
