"""The jobs that open a port which gpupool cannot protect from a cluster's other users."""

from __future__ import annotations

from gpupool.errors import SpecError
from gpupool.protocol.inventory import Pool
from gpupool.protocol.request import JobKind, Launcher, Shape
from gpupool.runner.packing.analysis import CodeAnalysis


def refuse_open_ports(pool: Pool, kind: JobKind, launcher: Launcher, shape: Shape, analysis: CodeAnalysis) -> None:
    """Raise SpecError if a job is known to need such a port."""
    if kind.is_service:
        problem = "A notebook's kernels show their output to anyone on their node"
    elif kind is JobKind.DISTRIBUTED and launcher is Launcher.PLAIN and shape.count > 1:
        problem = "With torch=False, the ranks meet at a port of their own, through which anyone could run code as you"
    elif analysis.imports("ray.train.torch"):
        problem = "Ray Train opens a torch store of its own, through which anyone could run code as you"
    elif analysis.imports("ray") and "init" in analysis.code.names and launcher is not Launcher.RAY:
        problem = (
            "Outside `ray_launch` or `--ray`, `ray.init` starts a cluster with no token, on which anyone can run code"
        )
    else:
        return
    raise SpecError(
        f"{problem}, and other people use the machines of pool {pool.name}. If you trust them, set its "
        "`trusted_network: true`."
    )
