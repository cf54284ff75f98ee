"""Runs on a builder: installs the environment as a job's node would, then seals the disk.

It reads one `BakeOrder` from its input, and answers as every program under `NodeSession` does.
"""

from __future__ import annotations

import base64
import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import TypedDict
from urllib.parse import unquote

from gpupool.node import retire
from gpupool.node.host.environments import efa
from gpupool.node.host.environments.baked import BAKED_LINK, files_of, packages_in, site_of
from gpupool.node.host.environments.manager import Build, Environments
from gpupool.protocol.failures import Refused
from gpupool.protocol.recipe import Recipe

IMAGING_SECONDS = 3600
"""How long a sealed builder lives on, for its image to be taken."""
HEARTBEAT_SECONDS = 10
_speaking = threading.Lock()


class BakeOrder(TypedDict):
    """What a builder is to install."""

    root: str
    recipe: Recipe | None
    secrets: dict[str, str]
    snapshot: str | None
    blobs: dict[str, str]
    """The snapshot's manifest and files in base64, by digest."""
    variables: dict[str, str]
    """For the builds of packages, which cannot look at the nodes' GPUs."""
    efa: bool
    seal: str
    """The script that clears the disk of all that is the builder's own."""


def _answer(**fields: object) -> None:
    with _speaking:
        print("\ngpupool " + json.dumps(fields), flush=True)


def _beat(root: Path, build: Build, over: threading.Event) -> None:
    """Keep the builder in use while the client listens. Once that is gone, the builder idles out."""
    while not over.wait(HEARTBEAT_SECONDS):
        try:
            _answer()
        except OSError:
            build.stop()
            return
        (root / "lease").touch()


def install(order: BakeOrder, root: Path, build: Build) -> None:
    """Build the order's environment or pull its container, and take out what an image must not hold."""
    recipe = order["recipe"]
    if recipe is None:
        return
    # In memory, since they are the user's code.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as blobs:
        for digest, content in order["blobs"].items():
            Path(blobs, digest).write_bytes(base64.b64decode(content))
        environment = Environments(root, Path(blobs), is_for_an_image=True).prepare(recipe, build)
    if environment.container:
        if order["efa"]:
            efa.add_plugin(environment.engine, environment.container, build)
        return
    prefix = Path(environment.python).parents[1]
    _discard_own_code(prefix, Path(tempfile.mkdtemp(dir=root)))
    _mask_secrets(prefix, build)
    (root / BAKED_LINK).symlink_to(prefix.relative_to(root))


def _discard_own_code(prefix: Path, discarded: Path) -> None:
    """Move the caller's files, and the packages that were built from them, to a folder that the seal wipes."""
    sent = prefix / "sent"
    paths = [sent, *site_of(prefix).glob("*_gpupool_editable.*")]
    for package in packages_in(prefix).values():
        origin = json.loads(package.read_text("direct_url.json") or "{}").get("url", "")
        if unquote(origin).startswith(f"file://{sent}"):
            paths += files_of(package, prefix)
    for index, path in enumerate(dict.fromkeys(paths)):
        if os.path.lexists(path):
            path.rename(discarded / str(index))
            _remove_if_empty(path.parent)


def _remove_if_empty(folder: Path) -> None:
    """Python would import an empty folder as a package."""
    while folder.name != "site-packages" and not any(folder.iterdir()):
        folder.rmdir()
        folder = folder.parent


def _mask_secrets(prefix: Path, build: Build) -> None:
    """Take the build's credentials out of the records of where each package came from."""
    for path in [*site_of(prefix).glob("*.dist-info/direct_url.json"), *prefix.glob("conda-meta/*")]:
        text = path.read_text("utf-8")
        masked = build.without_secrets(text)
        if masked != text:
            with path.open("r+", encoding="utf-8") as file:
                # Padded, so that it overwrites all of the old blocks.
                file.write(masked.ljust(len(text)))


def _compile_program(root: Path) -> None:
    """Write the bytecode of the agent's program, for the agent's Python and for the jobs'."""
    program = Path(__file__).parents[2]
    for python in (Path(sys.executable), root / BAKED_LINK / "bin" / "python"):
        if python.exists():
            subprocess.run([python, "-I", "-m", "compileall", "-qq", program], check=False)


def _seal(order: BakeOrder) -> None:
    retire.end_agent(order["root"])
    settings = json.loads(Path("/opt/gpupool/watchdog.json").read_text())
    settings |= {"root": "/run/gpupool", "lifetime": IMAGING_SECONDS, "idle_seconds": None}
    command = ["sudo", "-n", "bash", "-c", order["seal"], "seal", json.dumps(settings)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", cwd="/")
    if done.returncode:
        raise Refused(f"could not clear its disk of its own keys:\n{done.stderr[-2000:]}")


def main() -> None:
    """Carry out the client's order."""
    order: BakeOrder = json.loads(sys.stdin.buffer.readline())
    root = Path(order["root"])
    os.environ.update(order["variables"])
    build = Build(order["secrets"], lambda line: _answer(line=line), order["snapshot"])
    over = threading.Event()
    heart = threading.Thread(target=_beat, args=(root, build, over), daemon=True)
    heart.start()
    try:
        install(order, root, build)
        _compile_program(root)
        over.set()
        heart.join()
        _answer(sealing=True)
        _seal(order)
    except Refused as refusal:
        _answer(error=str(refusal))
    else:
        _answer(sealed=True)
