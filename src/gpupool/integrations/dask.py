"""Dask's scheduler and workers, as they run on a node."""

from __future__ import annotations

import asyncio
import os
from typing import TYPE_CHECKING

from gpupool.integrations.service import announce, count_as_use

if TYPE_CHECKING:
    from distributed import Security

_ROLES = ("client", "scheduler", "worker")


def dask_variables(key: str) -> dict[str, str]:
    """Dask's settings for TLS. `key` is a private key with its certificate, in PEM."""
    settings = {"REQUIRE_ENCRYPTION": "True", "TLS__CA_FILE": _certificate(key)}
    settings |= {f"TLS__{role.upper()}__CERT": key for role in _ROLES}
    return {f"DASK_DISTRIBUTED__COMM__{name}": value for name, value in settings.items()}


def dask_security(key: str) -> Security:
    """Dask's settings for TLS, for a client."""
    from distributed import Security

    return Security(require_encryption=True, tls_ca_file=_certificate(key), tls_client_cert=key)


def _certificate(key: str) -> str:
    return key[key.index("-----BEGIN CERTIFICATE") :]


def dask_scheduler(host: str) -> None:
    """Run a scheduler, whose work counts as use of the pool."""
    from distributed import Scheduler

    async def serve() -> None:
        async with Scheduler(
            host=host, port=0, protocol="tls", dashboard=True, dashboard_address="127.0.0.1:0"
        ) as scheduler:
            announce(scheduler=scheduler.port, dashboard=scheduler.http_server.port)
            finished, transitions = asyncio.ensure_future(scheduler.finished()), 0
            while not (await asyncio.wait([finished], timeout=1))[0]:
                working = any(each.processing for each in scheduler.workers.values())
                if working or scheduler.transition_counter != transitions:
                    count_as_use()
                transitions = scheduler.transition_counter

    asyncio.run(serve())


def dask_worker(scheduler: str, hosts: dict[str, str], options: dict[str, object]) -> None:
    """Run this node's worker. `hosts` has each node's address."""
    from distributed import Nanny

    async def serve() -> None:
        node = os.environ["GPUPOOL_NODE"]
        settings = {"host": hosts[node], "name": node, "dashboard_address": "127.0.0.1:0", **options}
        async with Nanny(scheduler, **settings) as nanny:
            await nanny.finished()

    asyncio.run(serve())
