"""`ray.init`, as a job's own code sees it."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable

import ray

from gpupool.node.wire import Refused

# What a driver can choose when it joins a cluster. The other arguments shape a new cluster.
DRIVER_ARGUMENTS = {
    *("runtime_env", "namespace", "job_config", "log_to_driver"),
    *("configure_logging", "logging_level", "logging_format", "logging_config"),
}
_init = ray.init


def _is_default(name: str, value: object) -> bool:
    parameter = inspect.signature(_init).parameters.get(name)
    return (
        value is None or (name == "include_dashboard" and not value) or bool(parameter and parameter.default == value)
    )


def _has_been_used() -> bool:
    """Whether the driver holds an object or an actor, which connecting again would lose."""
    return bool(ray._private.worker.global_worker.core_worker.get_all_reference_counts())


def init_for(cluster: str, own_address: str) -> Callable[..., object]:
    """A `ray.init` that joins the job's cluster."""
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
                "setup",
            )
        if ray.is_initialized():
            if arguments in ({}, chosen) or (chosen and ignore_reinit_error):
                return context
            if _has_been_used():
                problem = f"called ray.init() with {', '.join(sorted(arguments))} after it had begun to use Ray"
                raise Refused(f"{problem}. Call it first, or after ray.shutdown()", "setup")
            ray.shutdown()
        context = _init(cluster, _node_ip_address=own_address, **{"logging_level": logging.WARNING, **arguments})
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
