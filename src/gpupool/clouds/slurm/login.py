"""Runs Slurm's commands from a client, on the login node and after the pool's `setup`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from gpupool.clouds.slurm.commands import COMMAND_SECONDS, Slurm
from gpupool.protocol.inventory import Node, Pool
from gpupool.runner.nodes.session import NodeSession

# Its syntax is old enough for any Python that a login node has.
_RUN_COMMANDS = """
import json, subprocess, sys
print("\\ngpupool " + json.dumps({"python": sys.version_info[:2]}), flush=True)
for line in sys.stdin.buffer:
    command, text = json.loads(line)
    done = subprocess.run(command, input=text, stdout=subprocess.PIPE, stderr=subprocess.PIPE, errors="replace")
    print("\\ngpupool " + json.dumps({"done": [done.returncode, done.stdout, done.stderr]}), flush=True)
"""


@contextlib.contextmanager
def logged_in(pool: Pool, head: Node) -> Iterator[tuple[Slurm, tuple[int, int]]]:
    """A pool's cluster, over one login, and the version of the Python that its head would get. Raises NoAnswer."""
    with contextlib.closing(NodeSession(pool, head, _RUN_COMMANDS)) as session:

        def run(command: list[str], text: str) -> tuple[int, str, str]:
            session.send_line([command, text])
            code, output, errors = session.receive(COMMAND_SECONDS)["done"]
            return code, output, errors

        major, minor = session.receive()["python"]
        yield Slurm(run), (major, minor)
