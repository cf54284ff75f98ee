"""The `ray.init` that a job's own code sees, which joins the job's cluster."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable

import ray

from gpupool.node.compat import ray as ray_compat
from gpupool.protocol.failures import FailureKind, Refused

# What a driver can choose when it joins a cluster. The other arguments shape a new cluster.
DRIVER_ARGUMENTS = {
    *("runtime_env", "namespace", "job_config", "log_to_driver"),
    *("configure_logging", "logging_level", "logging_format", "logging_config"),
}
_init = ray.init


def _is_default(name: str, value: object) -> bool:
    if value is None or (name == "include_dashboard" and not value):
        return True
    parameter = inspect.signature(_init).parameters.get(name)
    return parameter is not None and bool(parameter.default == value)


def init_for(cluster: str, fixed: dict[str, object]) -> Callable[..., object]:
    """A `ray.init` that joins the cluster at this address, and always passes Ray the arguments in `fixed`."""
    context: object = None
    chosen: dict[str, object] = {}

    @functools.wraps(_init)
    def init(address: str | None = None, *, ignore_reinit_error: bool = False, **arguments: object) -> object:
        nonlocal context, chosen
        arguments = {name: value for name, value in arguments.items() if not _is_default(name, value)}
        refused = sorted(arguments.keys() - DRIVER_ARGUMENTS)
        if address not in (None, "auto", cluster):
            refused.insert(0, "address")
        if refused:
            raise Refused(
                f"called ray.init() with {', '.join(refused)}, which cannot take effect: the job's cluster is running "
                "already. Leave that out, and size the job with gpus= and nodes=",
                FailureKind.SETUP,
            )
        if ray.is_initialized():
            if arguments in ({}, chosen) or (chosen and ignore_reinit_error):
                return context
            if ray_compat.driver_may_hold_references():
                problem = f"called ray.init() with {', '.join(sorted(arguments))} after it had begun to use Ray"
                raise Refused(f"{problem}. Call it first, or after ray.shutdown()", FailureKind.SETUP)
            ray.shutdown()
        context = _init(cluster, **fixed, **{"logging_level": logging.WARNING, **arguments})
        chosen = arguments
        return context

    return init


def connect_on_first_use() -> None:
    """Leave connecting to the job's own `ray.init`. Ray's other calls connect by themselves, but for these."""

    def connected(query: Callable[[], object]) -> object:
        if not ray.is_initialized():
            ray.init()
        return query()

    for name in ("nodes", "cluster_resources", "available_resources"):
        setattr(ray, name, functools.partial(connected, getattr(ray, name)))
