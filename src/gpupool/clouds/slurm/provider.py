"""The provider of pools on a Slurm cluster."""

from __future__ import annotations

import os
import posixpath
import socket
import time
from collections.abc import Mapping
from dataclasses import replace

from gpupool.catalog.slurm import KIND
from gpupool.clouds.context import Fields
from gpupool.clouds.hosts import FolderProvider
from gpupool.clouds.remote_folders import find_folders, letting_go, retire_remotely, stored_access
from gpupool.clouds.slurm.checking import check, sbatch_arguments
from gpupool.clouds.slurm.login import logged_in
from gpupool.errors import CouldNotLook
from gpupool.node.head.scaling.allocator import AllocatorError
from gpupool.placement import PoolPlacement
from gpupool.protocol.inventory import Node, Pool
from gpupool.protocol.scaling import Scaling
from gpupool.runner.nodes.session import NoAnswer
from gpupool.runner.nodes.ssh import host_settings
from gpupool.spec.model import BadField
from gpupool.spec.pool import split_address
from gpupool.util.terminal import say

# Slurm gives a cancelled job 30 s by default, and then runs the cluster's epilog.
CANCEL_SECONDS = 120


def _access(pool: PoolPlacement) -> tuple[Pool, Node]:
    """What a login to a pool's cluster needs."""
    user, host, port = split_address(pool.spec.login) if pool.spec.login else (None, None, None)
    head = Node(name=pool.node_names[0], root="", user=user, host=host, port=port)
    settings = pool.spec.model_dump(include={"python", "identity_file", "jump", "setup"})
    return Pool(name=pool.name, cloud="slurm", nodes=[head], **settings), head


def _nodes_folder(pool: PoolPlacement) -> str:
    folder = posixpath.join(pool.spec.folder or "~", ".gpupool/nodes")
    return folder.removeprefix("~/") if pool.spec.login else os.path.expanduser(folder)


def _tag(stack_id: str, head: str) -> str:
    """What the names of a pool's batch jobs start with."""
    return f"gpupool-{stack_id}-{head}"


class SlurmProvider(FolderProvider):
    """Pools whose one resource is the head's folder, on the cluster's shared disk."""

    kind = KIND

    def check(self, pool: PoolPlacement) -> list[str]:
        """Ask the cluster whether it would run the pool, and when."""
        try:
            with logged_in(*_access(pool)) as (slurm, python):
                if python < (3, 10):
                    problem = "python3 is {}.{} there. Load 3.10 or newer here, or set `python`".format(*python)
                    raise BadField(problem, "setup")
                return check(pool.spec, slurm)
        except AllocatorError as error:
            if error.is_final:
                raise BadField(str(error)) from None
            raise CouldNotLook(f"Pool {pool.name} could not be checked. {error}") from None
        except NoAnswer as error:
            raise CouldNotLook(
                f"Pool {pool.name} could not be checked on {pool.spec.login or 'this machine'}: {error}"
            ) from None

    def describe_nodes(self, stack_id: str, pools: list[PoolPlacement]) -> dict[str, Fields]:
        """Give each head's folder, and the login that leads to it."""
        nodes: dict[str, Fields] = {}
        for pool in pools:
            head = _access(pool)[1]
            address = socket.gethostname()
            if head.host:
                address = host_settings(head.host, head.user, head.port).get("hostname", head.host)
            where = {"root": f"{_nodes_folder(pool)}/{stack_id}/{head.name}", "private_host": address}
            nodes[head.name] = {"user": head.user, "host": head.host, "port": head.port, **where}
        return nodes

    def scaling(self, stack_id: str, pool: PoolPlacement) -> Scaling | None:
        """The pool's range, and its options for sbatch."""
        return pool.scaling and replace(
            pool.scaling, tag=_tag(stack_id, pool.node_names[0]), arguments=sbatch_arguments(pool.spec)
        )

    def node_folders(self, pool: PoolPlacement) -> list[tuple[str, str]]:
        """Ask the login node for the head's folders."""
        where = pool.spec.login or "this machine"
        return [(where, root) for root in find_folders(*_access(pool), _nodes_folder(pool), where)]

    def retire(self, props: Mapping[str, object]) -> None:
        """End the head, cancel its allocations and no others, and remove its folder."""
        pool, head = stored_access(props, KIND.name)
        stack, name = posixpath.split(head.root)
        with letting_go(head):
            # First, or it would ask for others.
            retire_remotely(pool, head, keeps_folder=True)
            _cancel_all(pool, head, f"{_tag(posixpath.basename(stack), name)}-")
            retire_remotely(pool, head)


def _cancel_all(pool: Pool, head: Node, name_start: str) -> None:
    """Cancel the batch jobs whose names start so, and wait until they have left the queue."""
    deadline, pause = time.monotonic() + CANCEL_SECONDS, 0.5
    try:
        with logged_in(pool, head) as (slurm, _):
            while jobs := slurm.jobs(name_start):
                running = [job for job in jobs if job.state != "COMPLETING"]
                if time.monotonic() > deadline:
                    ids = " ".join(job.id for job in jobs)
                    if running:
                        raise AllocatorError(f"Slurm did not end its jobs {ids}. Run `scancel {ids}` there.")
                    say(f"Slurm is still clearing up after its jobs {ids}, which are cancelled.")
                    return
                for job in running:
                    slurm.cancel(job.name)
                time.sleep(pause)
                pause = min(2 * pause, 15)
    except AllocatorError as error:
        raise CouldNotLook(str(error)) from None


PROVIDER = SlurmProvider()
