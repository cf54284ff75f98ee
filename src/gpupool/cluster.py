"""A stack with a Dask cluster on it."""

from __future__ import annotations

import atexit
import importlib.metadata
import importlib.util
import re
import time
from collections.abc import Sequence
from typing import Any

from gpupool.compute import choose_cloud
from gpupool.errors import NodeError, SpecError
from gpupool.keys import new_link_key
from gpupool.node.folders import ACTIVE
from gpupool.options import Options
from gpupool.runner import recipes
from gpupool.services.dask import dask_scheduler, dask_security, dask_variables, dask_worker
from gpupool.services.starting import start_notebook, start_service
from gpupool.spec import ClusterSpec, ImageSpec, PoolSpec
from gpupool.stack.rescue import ResultsKept
from gpupool.stack.stack import Stack
from gpupool.stack.temporary import remove_at_exit, start, temporary_name
from gpupool.terminal import step


def _with_dask(image: ImageSpec | None, jupyter: bool) -> ImageSpec | None:
    """Client, scheduler and workers must be of one version. A container has to bring its own."""
    if not (image and image.names_environment) or image.container:
        return image
    named = {
        re.split(r"[^\w-]", line)[0].lower()
        for line in image.requirements + (image.conda.dependencies if image.conda else [])
    }
    wanted = [name for name in ["distributed", "bokeh", *["jupyterlab"] * jupyter] if name not in named]
    return image.model_copy(
        update={"pip": [*(image.pip or []), *(f"{name}=={importlib.metadata.version(name)}" for name in wanted)]}
    )


class Cluster:
    """One worker on each node. The scheduler and the notebook share the first."""

    def __init__(
        self,
        n_workers: int = 1,
        *,
        worker_gpu: int | None = None,
        worker_gpu_type: str | None = None,
        worker_vm_types: Sequence[str] | str = (),
        software: Any = None,
        worker_options: dict[str, Any] | None = None,
        jupyter: bool = False,
        cloud: str | None = None,
        region: str | None = None,
        name: str | None = None,
        idle_timeout: Any = None,
    ) -> None:
        if not all(map(importlib.util.find_spec, ["distributed", "bokeh", *["jupyterlab"] * jupyter])):
            raise SpecError("gp.Cluster needs an extra. Install it: pip install 'gpupool[dask]'")
        types = [worker_vm_types] if isinstance(worker_vm_types, str) else list(worker_vm_types)
        image = _with_dask(recipes.image_of(Options(image=software)), jupyter)
        recipes.check_python(image)
        cloud = choose_cloud(cloud, types[0] if types else None)
        where = {"machine_type": types[0] if types else None, "fallback_machine_types": types[1:], "regions": region}
        pool = PoolSpec(
            cloud=cloud,
            nodes=n_workers,
            gpu=worker_gpu_type,
            gpus_per_node=None if worker_gpu is None else int(worker_gpu),
            image=None if cloud == "local" else image,
            **({} if cloud == "local" else where),
        )
        self.stack = Stack(
            name or temporary_name(), ClusterSpec(pools={"workers": pool}, idle_timeout=idle_timeout or "30m")
        )
        self.name = self.stack.name
        self.jupyter_link: str | None = None
        self._clients: list[Any] = []
        if (state := self.stack.engine.state()) and state.resources:
            raise SpecError(f"The stack {self.name} is up already. Choose another name, or `gpupool down {self.name}`.")
        self.runner, self._up = start(self.stack), True
        self._at_exit = remove_at_exit(self.stack, force=True)
        try:
            self._start_dask(n_workers, worker_options or {}, jupyter)
        except BaseException:
            self.shutdown()
            raise

    def _start_dask(self, n_workers: int, worker_options: dict[str, Any], jupyter: bool) -> None:
        runner, options = self.runner, Options(pool="workers", torch=False)
        host = runner.door().node.private_host
        # Dask runs what it is sent, so it talks only to those who hold this cluster's key.
        key = new_link_key()
        self.security = dask_security(key)
        """What a `distributed.Client` of your own needs, beside `scheduler_address`."""
        tls = dask_variables(key)
        _, ports = start_service(runner, dask_scheduler, (host,), options, tls)
        inside = f"tls://[{host}]:{ports['scheduler']}" if ":" in host else f"tls://{host}:{ports['scheduler']}"
        hosts = {node.name: node.private_host for node in runner.nodes}
        workers = runner.submit("workers", (dask_worker, (inside, hosts, worker_options), {}), options, False, tls)
        self.scheduler_address = f"tls://127.0.0.1:{runner.door().forward(ports['scheduler'], host=host)}"
        self.dashboard_link = f"http://127.0.0.1:{runner.forward(ports['dashboard'])}/status"
        if jupyter:
            self.jupyter_link = start_notebook(runner, options, secret_env={**tls, "DASK_SCHEDULER_ADDRESS": inside})[1]
        import distributed

        with (
            step("Waiting for Dask's workers"),
            distributed.Client(self.scheduler_address, security=self.security, set_as_default=False) as client,
        ):
            while len(client.nthreads()) < n_workers:
                if workers.status() not in ACTIVE:
                    workers.result()
                    raise NodeError(f"Dask's workers ended before they had joined:\n{workers.logs()}")
                time.sleep(0.1)

    def get_client(self) -> Any:
        """A `distributed.Client`. Its `shutdown()` tears the cluster down."""
        import distributed

        cluster = self

        class Client(distributed.Client):
            dashboard_link = cluster.dashboard_link

            def shutdown(self) -> None:
                cluster.shutdown()

        # Workers cannot be reached from here, so all data goes through the scheduler's tunnel.
        self._clients.append(Client(self.scheduler_address, security=self.security, direct_to_workers=False))
        return self._clients[-1]

    def shutdown(self) -> None:
        if self._up:
            while self._clients:
                self._clients.pop().close()
            try:
                self.stack.finish()
            except ResultsKept:
                self._forget()
                raise
            self._forget()

    close = shutdown

    def _forget(self) -> None:
        """Its machines have ended, so nothing is left to do when the process ends."""
        self._up = False
        atexit.unregister(self._at_exit)

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def __repr__(self) -> str:
        return f"<Cluster {self.name}: {self.dashboard_link if self._up else 'shut down'}>"
