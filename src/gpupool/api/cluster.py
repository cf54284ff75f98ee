"""`gp.Cluster`: a stack with a Dask cluster on it."""

from __future__ import annotations

import atexit
import importlib.metadata
import importlib.util
import logging
import re
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from gpupool.catalog.kinds import kind_of
from gpupool.compute import choose_cloud
from gpupool.errors import NodeError, SpecError
from gpupool.integrations.dask import dask_scheduler, dask_security, dask_variables, dask_worker
from gpupool.integrations.starting import start_notebook, start_service
from gpupool.protocol.records import JobState
from gpupool.protocol.request import JobKind
from gpupool.runner.options import Options
from gpupool.runner.packing import recipes
from gpupool.spec import ClusterSpec, ImageSpec, PoolSpec
from gpupool.stack.rescue import ResultsKept
from gpupool.stack.stack import Stack
from gpupool.stack.temporary import remove_at_exit, start, temporary_name
from gpupool.util.keys import new_link_key
from gpupool.util.terminal import step

if TYPE_CHECKING:
    import distributed

    from gpupool.spec.arguments import DurationLike, ImageLike, PoolArguments

log = logging.getLogger(__name__)


def _dask_packages(jupyter: bool) -> list[str]:
    packages = ["distributed", "bokeh"]
    if jupyter:
        packages.append("jupyterlab")
    return packages


def _with_dask(image: ImageSpec | None, jupyter: bool) -> ImageSpec | None:
    """Add the caller's version of Dask to an image, since all sides must agree. A container brings its own."""
    if not (image and image.names_environment) or image.container:
        return image
    lines = image.requirements + (image.conda.dependencies if image.conda else [])
    named = {re.split(r"[^\w-]", line)[0].lower() for line in lines}
    pins = [f"{name}=={importlib.metadata.version(name)}" for name in _dask_packages(jupyter) if name not in named]
    return image.model_copy(update={"pip": [*(image.pip or []), *pins]})


class Cluster:
    """A Dask cluster on a stack of its own, which is up when the constructor returns. It needs the `dask` extra.

    Each node has one worker, and the first also has the scheduler and the notebook. The stack is destroyed by
    `shutdown()`, at the end of a `with` block, or when the process ends.

    Args:
        n_workers: How many nodes.
        worker_gpu: How many GPUs each node has.
        worker_gpu_type: Their type, such as l4.
        worker_vm_types: Machine types, in order of preference. Default: the cheapest that fits.
        software: The environment, as `image=` takes it. Default: a mirror of the caller's.
        worker_options: Keyword arguments for Dask's workers, such as `nthreads`.
        jupyter: Start JupyterLab too.
        cloud: Where it runs. Default: the machine type's cloud, else GPUPOOL_CLOUD.
        region: A region or a city code.
        name: The stack's name. Default: a temporary one.
        idle_timeout: Idle nodes end after this. Default: 30m.

    Attributes:
        dashboard_link: The URL of Dask's dashboard, through a tunnel.
        jupyter_link: The URL of JupyterLab, or None.
        scheduler_address: The scheduler's address, through a tunnel.
        security: What a `distributed.Client` of your own needs, beside `scheduler_address`.
    """

    def __init__(
        self,
        n_workers: int = 1,
        *,
        worker_gpu: int | None = None,
        worker_gpu_type: str | None = None,
        worker_vm_types: Sequence[str] | str = (),
        software: ImageLike | None = None,
        worker_options: Mapping[str, object] | None = None,
        jupyter: bool = False,
        cloud: str | None = None,
        region: str | None = None,
        name: str | None = None,
        idle_timeout: DurationLike | None = None,
    ) -> None:
        if not all(map(importlib.util.find_spec, _dask_packages(jupyter))):
            raise SpecError("gp.Cluster needs an extra. Install it: pip install 'gpupool[dask]'")
        types = [worker_vm_types] if isinstance(worker_vm_types, str) else list(worker_vm_types)
        image = _with_dask(recipes.image_of(Options(image=software)), jupyter)
        recipes.check_python(image)
        machine_type = types[0] if types else None
        cloud = choose_cloud(cloud, machine_type)
        if kind_of(cloud).is_cluster:
            raise SpecError(f"gp.Cluster needs nodes that stay, which {cloud} does not give. Use `map`, or Ray.")
        gpus = None if worker_gpu is None else int(worker_gpu)
        pool: PoolArguments = {"cloud": cloud, "nodes": n_workers, "gpu": worker_gpu_type, "gpus_per_node": gpus}
        if not kind_of(cloud).is_local:
            pool |= {
                "image": image,
                "machine_type": machine_type,
                "fallback_machine_types": types[1:],
                "regions": region,
            }
        spec = ClusterSpec(pools={"workers": PoolSpec(**pool)}, idle_timeout=idle_timeout or "30m")
        self.stack = Stack(name or temporary_name(), spec)
        self.name = self.stack.name
        self.jupyter_link: str | None = None
        self._clients: list[distributed.Client] = []
        state = self.stack.engine.state()
        if state and state.resources:
            raise SpecError(f"The stack {self.name} is up already. Choose another name, or `gpupool down {self.name}`.")
        self.runner = start(self.stack)
        self._up = True
        self._at_exit = remove_at_exit(self.stack, force=True)
        try:
            self._start_dask(n_workers, dict(worker_options or {}), jupyter)
        except BaseException:
            self.shutdown()
            raise

    def _start_dask(self, n_workers: int, worker_options: dict[str, object], jupyter: bool) -> None:
        log.info("Starting Dask on %s, with %d workers", self.name, n_workers)
        runner = self.runner
        options = Options(pool="workers", torch=False)
        host = runner.agent().node.private_host
        # Dask runs what it is sent, so it talks only to those who hold this cluster's key.
        key = new_link_key()
        self.security = dask_security(key)
        tls = dask_variables(key)
        _, ports = start_service(runner, dask_scheduler, (host,), options, tls)
        inside = f"tls://[{host}]:{ports['scheduler']}" if ":" in host else f"tls://{host}:{ports['scheduler']}"
        hosts = {node.name: node.private_host for node in runner.nodes}
        workers = runner.submit(
            JobKind.WORKERS, (dask_worker, (inside, hosts, worker_options), {}), options, False, tls
        )
        self.scheduler_address = f"tls://127.0.0.1:{runner.agent().forward(ports['scheduler'], host=host)}"
        self.dashboard_link = f"http://127.0.0.1:{runner.forward(ports['dashboard'])}/status"
        if jupyter:
            self.jupyter_link = start_notebook(runner, options, secret_env={**tls, "DASK_SCHEDULER_ADDRESS": inside})[1]
        import distributed

        with (
            step("Waiting for Dask's workers"),
            distributed.Client(self.scheduler_address, security=self.security, set_as_default=False) as client,
        ):
            while len(client.nthreads()) < n_workers:
                if not JobState(workers.status()).is_active:
                    workers.result()
                    raise NodeError(f"Dask's workers ended before they had joined:\n{workers.logs()}")
                time.sleep(0.1)

    def get_client(self) -> distributed.Client:
        """Return a new `distributed.Client`. Its `shutdown()` tears the cluster down."""
        import distributed

        cluster = self

        class ClusterClient(distributed.Client):
            """A Dask client that owns its cluster."""

            dashboard_link = cluster.dashboard_link

            def shutdown(self) -> None:
                cluster.shutdown()

        # Workers cannot be reached from here, so all data goes through the scheduler's tunnel.
        client = ClusterClient(self.scheduler_address, security=self.security, direct_to_workers=False)
        self._clients.append(client)
        return client

    def shutdown(self) -> None:
        """Close the clients and destroy the stack. A second call does nothing."""
        if not self._up:
            return
        log.info("Shutting down the Dask cluster %s", self.name)
        while self._clients:
            self._clients.pop().close()
        try:
            self.stack.finish()
        except ResultsKept:
            self._mark_down()
            raise
        self._mark_down()

    close = shutdown

    def _mark_down(self) -> None:
        """Note that the machines have ended, so that nothing is done when the process ends."""
        self._up = False
        atexit.unregister(self._at_exit)

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def __repr__(self) -> str:
        return f"<Cluster {self.name}: {self.dashboard_link if self._up else 'shut down'}>"
