"""Under plain `pulumi`, has gpupool do what `gpupool up` does around the engine.

That work runs engines of its own and reaches the nodes, which a program cannot do from its own process. So each
request goes to a child, `gpupool.stack.plain_run`.
"""

from __future__ import annotations

import asyncio
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pulumi
from pydantic import BaseModel, JsonValue

from gpupool.clouds.handover import BootImage
from gpupool.clouds.location import Location
from gpupool.clouds.project_file import read_project_file
from gpupool.clouds.registry import project_of
from gpupool.errors import ProvisionError
from gpupool.node.host.environments.indexes import is_on
from gpupool.protocol.inventory import Inventory
from gpupool.spec import ClusterSpec

Work = Literal["plan", "make way", "boot images", "wait", "find images", "bake images"]
NO_WAIT = "GPUPOOL_NO_WAIT"
"""Set by a user whose `pulumi up` is to return while the nodes still boot."""
# The engine sets these for this program. The child's engines must not pass them on to theirs.
_OF_THIS_RUN = ("PULUMI_CONFIG", "PULUMI_CONFIG_SECRET_KEYS", "PULUMI_STACK", "PULUMI_PROJECT", "PULUMI_DRY_RUN")
# It runs in the project's folder, where a file such as secrets.py must not be taken for a module.
_CHILD = "import sys; sys.path[:] = filter(None, sys.path); from gpupool.stack.plain_run import main; main(sys.argv[1])"


@dataclass(frozen=True)
class ClusterName:
    """Tells one `GpuCluster` from the others in its stack."""

    id: str
    prefix: str
    """What the logical names of its resources start with."""


class Request(BaseModel):
    """One piece of work for the child."""

    work: Work
    stack: str
    spec: dict[str, JsonValue]
    cluster: ClusterName | None = None
    locations: dict[str, Location] = {}
    """Where each group is, by group name."""
    inventory: Inventory | None = None


class Reply(BaseModel):
    """What came of a request."""

    error: str | None = None
    images: dict[str, BootImage | None] = {}
    """By `boot_image_key`, or for a `BakedImage` by region. None is an image that is not made yet."""
    name: str | None = None
    """A `BakedImage`'s name."""
    python: str | None = None
    """The interpreter of its environment."""


def ask(request: Request) -> Reply:
    """Have the child do some work, and show what it says among the engine's output. Raises if that fails."""
    env = {name: value for name, value in os.environ.items() if name not in _OF_THIS_RUN}
    with tempfile.TemporaryDirectory() as folder:
        reply = Path(folder, "reply.json")
        with subprocess.Popen(
            [sys.executable, "-c", _CHILD, reply],
            cwd=project_of(os.getcwd()),
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as child:
            assert child.stdin and child.stdout
            # Not through a file, since an inventory has the stack's keys.
            child.stdin.write(json.dumps(request.model_dump(mode="json")))
            child.stdin.close()
            for line in child.stdout:
                pulumi.log.info(line.rstrip() or " ")
        if not reply.exists():
            raise ProvisionError(f"gpupool's helper ended with code {child.returncode}. Its output above says why.")
        answer = Reply.model_validate_json(reply.read_bytes())
    if answer.error:
        raise ProvisionError(answer.error)
    return answer


class PlainRun:
    """The steps around one cluster's resources, in the order in which its component takes them."""

    def __init__(self, spec: ClusterSpec, cluster: ClusterName) -> None:
        self._request = Request(work="plan", stack=pulumi.get_stack(), spec=spec.to_data(), cluster=cluster)
        self._is_preview = pulumi.runtime.is_dry_run()
        self._bakes = any(pool.bake for pool in spec.pools.values())

    def _ask(self, work: Work, **more: object) -> Reply:
        return ask(Request.model_validate({**self._request.model_dump(), "work": work, **more}))

    def make_way(self) -> None:
        """Raise if the update would end a job or lose a result. Call it before anything is declared."""
        if self._is_preview:
            return
        folder = project_of(os.getcwd())
        if not folder or read_project_file(folder).name != pulumi.get_project():
            pulumi.log.warn(
                "gpupool: An inline program cannot be previewed from outside, so nothing checks the nodes that this "
                "update removes. Fetch their results first, or keep the program in a Pulumi project's folder."
            )
            return
        # Only Pulumi Cloud has organizations. Every other backend has this name for them.
        organization = pulumi.get_organization()
        within = "" if organization == "organization" else f"{organization}/{pulumi.get_project()}/"
        self._ask("make way", stack=within + pulumi.get_stack())

    def boot_images(self, locations: Mapping[str, Location]) -> dict[str, BootImage]:
        """The baked images that the groups need, made if they are missing. A preview shows the priced plan instead."""
        if self._is_preview and locations:
            # Beside the rest of the preview. A program does not end before its outputs are known.
            self._shown: pulumi.Output[Reply] = pulumi.Output.from_input(
                asyncio.to_thread(self._ask, "plan", locations=locations)
            )
        if self._is_preview or not self._bakes:
            return {}
        return {key: image for key, image in self._ask("boot images", locations=locations).images.items() if image}

    def name_the_remedy(self, launching: Sequence[Location]) -> None:
        """Say what to do if a launch is refused. It comes first, since the engine ends a program at any failure."""
        if not self._is_preview:
            pulumi.log.info(
                f"gpupool: Plain `pulumi up` tries only {' and '.join(map(str, launching))}, and only once. If the "
                f"cloud refuses, run `gpupool up {pulumi.get_stack()}`, which fails over and tries again. In a program "
                "of your own, take that place out of the pool's `zones` or `regions`."
            )

    def wait_for_nodes(self, inventory: Mapping[str, object], after: pulumi.CustomResource | None) -> None:
        """Keep the update from ending until every node can take a job, and have it fail if one cannot."""
        if self._is_preview or is_on(os.environ.get(NO_WAIT)):
            return

        async def wait(known: list[object]) -> None:
            # In a thread, so that the program meanwhile records the inventory. `down` needs it if this fails.
            await asyncio.to_thread(self._ask, "wait", inventory=known[0])

        # A program does not end before its outputs are known.
        self._ready: pulumi.Output[None] = pulumi.Output.all(inventory, after.id if after else None).apply(wait)
