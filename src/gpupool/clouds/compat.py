"""The private parts of Pulumi's SDK that gpupool uses. No other module of `clouds/` touches one."""

from __future__ import annotations

from typing import TypeVar

import pulumi
from pulumi.runtime.sync_await import _sync_await

T = TypeVar("T")


def wait_for_output(output: pulumi.Output[T]) -> T | None:
    """Block until the engine has given an output its value, as the SDK's own look-ups do. None is unknown."""
    return _sync_await(output.future())
