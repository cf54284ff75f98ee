"""Starts a service on a pool, and opens the way to it."""

from __future__ import annotations

import json
import re
import secrets
import time
from collections.abc import Callable
from typing import Any

from gpupool.errors import NodeError
from gpupool.options import Options
from gpupool.runner import Job, Runner
from gpupool.services import ANNOUNCEMENT
from gpupool.services.jupyter import jupyter
from gpupool.terminal import step


def start_service(
    runner: Runner,
    service: Callable[..., None],
    arguments: tuple[Any, ...],
    options: Options,
    secret_env: dict[str, str] | None = None,
) -> tuple[Job[None], dict[str, int]]:
    """Its job, and the ports that it listens on."""
    job = runner.submit("service", (service, arguments, {}), options, False, secret_env)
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
    """Its job, and the link that opens it."""
    token = secrets.token_hex(24)
    job, ports = start_service(runner, jupyter, (), options, {**(secret_env or {}), "JUPYTER_TOKEN": token})
    port = runner.forward(ports["jupyter"], local_port, node=job.record["nodes"][0])
    return job, f"http://127.0.0.1:{port}/lab?token={token}"
