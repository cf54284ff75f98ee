"""Makes one MLflow run for a job, which `mlflow.start_run()` then joins on every rank."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from gpupool.errors import NodeError, SpecError
from gpupool.node.hardware import is_loopback
from gpupool.node.tracking import STORE
from gpupool.node.wire import Message
from gpupool.proxy import exempt_loopback
from gpupool.runner.group import Group, on_each
from gpupool.runner.reach import Reach
from gpupool.terminal import say_once

_CREDENTIALS = re.compile(r"MLFLOW_TRACKING_(USERNAME|PASSWORD|TOKEN)$|DATABRICKS_(HOST|TOKEN)$")


@dataclass
class Tracked:
    node_env: dict[str, dict[str, str]] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)
    folder: Path = Path()
    seeded: bool = False
    """Whether `folder/output` holds a store for the job's output folder to start with."""


def in_use(request: Message, reach: Reach, asked: bool | None) -> bool:
    """Unless the option says, the job's code imports it, or the caller has pointed at a server."""
    if asked is False or request["service"] or "MLFLOW_RUN_ID" in request["env"]:
        return False
    pointed = "MLFLOW_TRACKING_URI" in {**os.environ, **request["env"]} or (
        "mlflow" in sys.modules and sys.modules["mlflow"].is_tracking_uri_set()
    )
    if not (asked or pointed or reach.imports("mlflow")):
        return False
    installed = importlib.util.find_spec("mlflow") is not None
    if asked and not installed:
        raise SpecError("mlflow=True needs MLflow on this machine too. Install it: pip install mlflow")
    return installed


@contextlib.contextmanager
def prepare(
    group: Group, request: Message, job: str, reach: Reach, asked: bool | None, detached: bool
) -> Iterator[Tracked]:
    """`asked` is the job's `mlflow` option."""
    if not in_use(request, reach, asked):
        yield Tracked()
        return
    import mlflow

    uri = request["env"].get("MLFLOW_TRACKING_URI") or mlflow.get_tracking_uri()
    on_server = uri.startswith(("http:", "https:", "databricks"))
    settings = {**os.environ, **request["env"]}
    shared = not _chooses_for_itself(reach, on_server, settings)
    if on_server:
        exempt_loopback()
        routes = _routes(group, uri, detached)
        secrets = {name: value for name, value in os.environ.items() if _CREDENTIALS.match(name)}
        if (address := urlsplit(uri)).password:
            secrets |= {"MLFLOW_TRACKING_USERNAME": str(address.username), "MLFLOW_TRACKING_PASSWORD": address.password}
        run = _create_run(uri, request["name"], job, _experiment(mlflow, uri, settings)) if shared else {}
        yield Tracked({node: {**run, "MLFLOW_TRACKING_URI": route} for node, route in routes.items()}, secrets)
        return
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        run = _create_run(f"file://{folder}/output/{STORE}", request["name"], job, "0") if shared else {}
        run |= {"MLFLOW_ALLOW_FILE_STORE": "true", "GPUPOOL_MLFLOW_STORE": STORE}
        yield Tracked({door.node.name: run for door in group.doors}, {}, Path(folder), seeded=True)


def _chooses_for_itself(reach: Reach, on_server: bool, settings: dict[str, str]) -> bool:
    """MLflow refuses to join a run that lies elsewhere than the job's code says. A caller that chose too is trusted."""
    if not on_server:
        calls = ["set_tracking_uri", "set_experiment"]
    elif {"MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID"} & settings.keys():
        calls = []
    else:
        calls = ["set_experiment"]
    for call in calls:
        if call in reach.code.names:
            say_once(f"The job calls mlflow.{call}(), so each start_run() makes a run of its own.")
            return True
    return False


def _experiment(mlflow: Any, uri: str, settings: dict[str, str]) -> str:
    if name := settings.get("MLFLOW_EXPERIMENT_NAME"):
        client = mlflow.MlflowClient(uri)
        known = client.get_experiment_by_name(name)
        return known.experiment_id if known else client.create_experiment(name)
    # set_experiment() sets this too.
    return settings.get("MLFLOW_EXPERIMENT_ID", "0")


def _create_run(uri: str, name: str, job: str, experiment: str) -> dict[str, str]:
    import mlflow

    active = mlflow.active_run() if uri == mlflow.get_tracking_uri() else None
    tags = {"gpupool.job": job, **({"mlflow.parentRunId": active.info.run_id} if active else {})}
    try:
        run = mlflow.MlflowClient(uri).create_run(experiment, tags=tags, run_name=name)
    except mlflow.MlflowException as error:
        raise SpecError(f"MLflow would not start a run: {error}. Check MLFLOW_TRACKING_URI.") from None
    return {"MLFLOW_RUN_ID": run.info.run_id, "MLFLOW_EXPERIMENT_ID": experiment}


def _routes(group: Group, uri: str, detached: bool) -> dict[str, str]:
    """Each node's way to the server: straight, or through a tunnel back to this machine."""
    address = urlsplit(uri)
    address = address._replace(netloc=address.netloc.rpartition("@")[2])
    host, port = address.hostname or "", address.port or (443 if address.scheme == "https" else 80)
    straight = group.pool.cloud == "local" or not address.scheme.startswith("http")
    if straight or (not is_loopback(host) and group.ask("can_reach", host=host, port=port)["reached"]):
        return {door.node.name: address.geturl() for door in group.doors}
    if detached:
        raise SpecError(
            f"The nodes reach MLflow at {host}:{port} only through this process, so the job cannot be detached. "
            "Wait for it here, or use a server that the nodes can reach."
        )
    ports = on_each(group.doors, lambda door: door.reverse(host, port))
    return {
        door.node.name: address._replace(netloc=f"127.0.0.1:{tunnel}").geturl()
        for door, tunnel in ports.items()
        if not isinstance(tunnel, NodeError)
    }
