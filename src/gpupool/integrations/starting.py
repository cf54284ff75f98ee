"""Starts a service on a pool, and opens the way to it."""

from __future__ import annotations

import json
import re
import secrets
import time
from collections.abc import Callable

from gpupool.errors import NodeError
from gpupool.integrations.jupyter import jupyter
from gpupool.integrations.service import ANNOUNCEMENT
from gpupool.protocol.request import JobKind
from gpupool.runner.jobs.job import Job
from gpupool.runner.options import Options
from gpupool.runner.runner import Runner
from gpupool.util.terminal import step


def start_service(
    runner: Runner,
    service: Callable[..., None],
    arguments: tuple[object, ...],
    options: Options,
    secret_env: dict[str, str] | None = None,
) -> tuple[Job[None], dict[str, int]]:
    """Start a service, and wait until it is up. Returns its job, and the ports that it listens on."""
    job = runner.submit(JobKind.SERVICE, (service, arguments, {}), options, False, secret_env)
    try:
        with step(f"Starting {service.__name__.replace('_', ' ')}"):
            while not (said := re.search(f"{ANNOUNCEMENT}(.*)\n", job.logs())):
                if not job.is_active:
                    job.result()
                    raise NodeError(f"{service.__name__} ended at once:\n{job.logs()}")
                time.sleep(0.2)
    except KeyboardInterrupt:
        job.cancel()
        raise
    return job, json.loads(said[1])


def start_notebook(
    runner: Runner, options: Options, local_port: int | None = None, secret_env: dict[str, str] | None = None
) -> tuple[Job[None], str]:
    """Start JupyterLab. Returns its job, and the link that opens it."""
    token = secrets.token_hex(24)
    job, ports = start_service(runner, jupyter, (), options, {**(secret_env or {}), "JUPYTER_TOKEN": token})
    port = runner.forward(ports["jupyter"], local_port, node=job.record.nodes[0])
    return job, f"http://127.0.0.1:{port}/lab?token={token}"
