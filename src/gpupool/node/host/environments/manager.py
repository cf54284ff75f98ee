"""Builds the environment that a job asks for, once for each recipe."""

from __future__ import annotations

import collections
import contextlib
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast
from urllib.parse import quote

from gpupool.node.host.environments import containers, indexes, installing
from gpupool.node.host.environments.baked import BAKED_LINK, BakedEnvironment, site_of
from gpupool.node.host.environments.build import Build
from gpupool.node.host.environments.sent import SentFiles
from gpupool.protocol.failures import FailureKind, Refused
from gpupool.protocol.recipe import Recipe
from gpupool.util.files import digest_of, modified, read_cache, write_json
from gpupool.util.hardware import cpu_count
from gpupool.util.log import ignoring

__all__ = ["Build", "Environment", "Environments"]

log = logging.getLogger(__name__)

# With fewer, compiling all of torch to bytecode takes longer than a first job takes to compile what it imports.
PRECOMPILING_CPUS = 4

_PROBE = "import json, site, sys; print(json.dumps([sys.executable, site.getsitepackages()]))"
_ACTIVATE = 'for script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do . "$script"; done >/dev/null 2>&1; env -0'


@dataclass
class Environment:
    """A Python or a container that is ready for jobs."""

    python: str = "python3"
    variables: dict[str, str] = field(default_factory=dict)
    site: list[str] = field(default_factory=list)
    container: str | None = None
    engine: str = ""


class Environments:
    """A node's environments, each in a folder named by the digest of what it is built from."""

    def __init__(self, root: Path, blobs: Path, may_build: bool = True, is_for_an_image: bool = False) -> None:
        """`blobs` holds the snapshots' files. A node that uses its head's environments may not build any."""
        self._may_build = may_build
        self._precompiles = is_for_an_image or cpu_count() >= PRECOMPILING_CPUS
        self.folder = root / "envs"
        self._root = root
        self._tools = root / "tools"
        self._blobs = blobs
        self._known: dict[str, Environment] = {}
        self._locks: dict[str, threading.Lock] = collections.defaultdict(threading.Lock)

    def prepare(self, asked: Mapping[str, object], build: Build) -> Environment:
        """The environment of a recipe, which is built first if this node lacks it."""
        recipe = cast(Recipe, asked)
        sent = SentFiles(recipe, self._blobs, build.snapshot)
        key = _key_of(recipe, sent.stamps())
        prefix = self.folder / key
        with self._locked(key, build):
            if key not in self._known:
                self._known[key] = self._make(recipe, sent, prefix, build)
            # The file's time is the environment's last use. A container or a given Python has no folder here.
            if recipe["kind"] not in ("given", "container"):
                with ignoring("noting an environment's use", FileNotFoundError):
                    os.utime(prefix / "gpupool.json")
            return self._known[key]

    def is_ready(self, recipe: Recipe, snapshot: str | None) -> bool:
        """Whether `prepare` would return at once."""
        with ignoring("naming an environment, which `prepare` refuses too", Refused, OSError):
            return _key_of(recipe, SentFiles(recipe, self._blobs, snapshot).stamps()) in self._known
        return False

    def prune(self, before: float) -> None:
        """Remove the environments that were last used before this time, but for the one that came with the disk."""
        baked = (self._root / BAKED_LINK).resolve().name
        for prefix in self.folder.glob("*"):
            if prefix.name != baked and 0 < modified(prefix / "gpupool.json") < before:
                log.info("Removing the unused environment %s", prefix.name)
                self._known.pop(prefix.name, None)
                shutil.rmtree(prefix, ignore_errors=True)

    @contextlib.contextmanager
    def _locked(self, key: str, build: Build) -> Iterator[None]:
        while not self._locks[key].acquire(timeout=0.2):
            if build.stopped:
                raise Refused("was stopped while it waited for its environment", FailureKind.SETUP)
        try:
            yield
        finally:
            self._locks[key].release()

    def _make(self, recipe: Recipe, sent: SentFiles, prefix: Path, build: Build) -> Environment:
        if recipe["kind"] == "given":
            return _probe(os.path.expanduser(recipe["python"]), {})
        if recipe["kind"] == "container":
            engine, image = containers.pull(recipe, self._root, build)
            return Environment(container=image, engine=engine)
        if read_cache(prefix / "gpupool.json", None) is None:
            if not self._may_build:
                raise Refused(f"does not see the environment that its head has built in {prefix}")
            if build.secrets_lost:
                raise Refused(
                    "has to build the job's environment, and the credentials for that were lost when the head "
                    "restarted: they are never stored. Submit the job again",
                    FailureKind.SETUP,
                )
            log.info("Building the %s environment %s", recipe["kind"], prefix.name)
            build.say("Building the environment. Later jobs reuse it.")
            baked = BakedEnvironment.fitting(self._root, recipe, build.say)
            self._build(recipe, sent, prefix, build, baked)
            if baked and baked.has_other_torch_than(prefix):
                build.say("Its torch is not the baked image's, whose packages may be compiled for that. Starting over.")
                self._build(recipe, sent, prefix, build, None)
            write_json(prefix / "gpupool.json", recipe)
            log.info("Built the environment %s", prefix.name)
        variables = _activated(prefix) if recipe["kind"] == "conda" else {"VIRTUAL_ENV": str(prefix)}
        return _probe(str(prefix / "bin" / "python"), variables)

    def _build(
        self, recipe: Recipe, sent: SentFiles, prefix: Path, build: Build, baked: BakedEnvironment | None
    ) -> None:
        """Build an environment, from nothing or from the packages of a baked one."""
        shutil.rmtree(prefix, ignore_errors=True)
        self.folder.mkdir(exist_ok=True)
        variables = indexes.for_build(recipe, build.secrets, build.say)
        no_index = ["--no-index"] if indexes.is_on(variables.get("UV_NO_INDEX")) else []
        uv = self._uv(build, variables)
        scripts = Path(__file__).parent
        if recipe["kind"] == "conda":
            uv_run = [uv, "run", "--quiet", "--no-project", "--python", sys.executable, *no_index]
            create: list[str | Path] = ["python", "-I", scripts / "conda.py", prefix, installing.conda_order(recipe)]
            build.run(*uv_run, "--with", installing.RATTLER, *create, variables=variables)
        else:
            build.run(uv, "venv", "--quiet", "--no-project", "--python", recipe["python"], prefix)
        root = sent.lay_out(prefix)
        for name, lines in installing.requirement_files(recipe).items():
            (prefix / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        variables |= {installing.SENT: quote(str(root)), "UV_PROJECT_ENVIRONMENT": str(prefix)}
        steps = installing.steps(recipe, str(prefix), str(prefix), str(root), self._precompiles)
        if baked and steps:
            build.say("It starts from the baked image's packages, and installs what differs.")
            baked.link_into(prefix)
            # In a conda environment, uv would remove conda's packages too.
            if recipe["kind"] == "pip":
                steps[0] = installing.removing_the_rest(steps[0])
        for step in steps:
            command = [uv, *step.arguments, *no_index]
            build.run(sys.executable, "-I", scripts / "uv_retry.py", *command, cwd=step.folder, variables=variables)
        site = site_of(prefix)
        sent.follow_edits(prefix, site)
        _write_scripts(recipe.get("scripts", {}), prefix)
        if "newest_cuda" in recipe:
            _check_torch(site, recipe["newest_cuda"])

    def _uv(self, build: Build, variables: dict[str, str]) -> str:
        """The path of uv, which is installed first if the node has none."""
        folders = [os.environ.get("PATH", ""), f"{self._tools}/bin", os.path.expanduser("~/.local/bin")]
        path = os.pathsep.join(folders)
        with self._locked("uv", build):
            if not shutil.which("uv", path=path):
                log.info("Installing uv")
                try:
                    build.run(sys.executable, "-m", "venv", "--clear", self._tools)
                    install = [self._tools / "bin" / "python", "-m", "pip", "install", "--quiet", "uv"]
                    build.run(*map(str, install), variables=indexes.for_pip(variables))
                except Refused as error:
                    raise Refused(f"needs uv, or python3-venv to get it with. It {error}", FailureKind.SETUP) from None
        return shutil.which("uv", path=path) or "uv"


def _key_of(recipe: Recipe, stamps: list[str]) -> str:
    """An environment's name. Where the caller keeps its files does not count, so colleagues get the same one."""
    anywhere: dict[str, object] = {key: value for key, value in recipe.items() if key != "root"}
    if "sent" in recipe:
        anywhere["sent"] = [{**each, "source": ""} for each in recipe["sent"]]
    return digest_of([anywhere, stamps] if stamps else anywhere)


def _write_scripts(scripts: dict[str, str], prefix: Path) -> None:
    """Write the commands of packages that travel as files, which no installer saw. The job's PATH finds the Python."""
    for name, function in scripts.items():
        path = prefix / "bin" / name
        path.unlink(missing_ok=True)
        path.write_text(f"#!/usr/bin/env python\nimport pkgutil, sys\nsys.exit(pkgutil.resolve_name({function!a})())\n")
        path.chmod(0o755)


def _check_torch(site: Path, newest_cuda: int) -> None:
    """Refuse a torch that cannot use this node's GPUs, as a lock file or an index other than PyTorch's may give."""
    path = site / "torch" / "version.py"
    built = re.search(r"(?m)^cuda\b.*= ['\"](\d+)", path.read_text()) if path.is_file() else None
    if built and int(built[1]) > newest_cuda:
        raise Refused(
            f"got a torch that is built for CUDA {built[1]}, and its card or driver runs CUDA {newest_cuda} at most. "
            "Take torch 2.14 or older from PyTorch's cu126 index",
            FailureKind.SETUP,
        )


def _probe(python: str, variables: dict[str, str]) -> Environment:
    """Run a Python, to learn that it works and where its packages are."""
    try:
        answer = subprocess.run([python, "-c", _PROBE], capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise Refused(f"cannot run {python}: {error}. Check the pool's `python`", FailureKind.SETUP) from None
    executable, site = json.loads(answer.splitlines()[-1])
    path = os.pathsep.join([os.path.dirname(executable), variables.get("PATH") or os.environ.get("PATH", "")])
    return Environment(executable, {**variables, "PATH": path}, site)


def _activated(prefix: Path) -> dict[str, str]:
    """The variables that activating a conda environment sets."""
    start = {**os.environ, "CONDA_PREFIX": str(prefix), "PATH": f"{prefix}/bin:{os.environ.get('PATH', '')}"}
    listed = subprocess.run(["bash", "-c", _ACTIVATE], env=start, capture_output=True, check=False).stdout
    variables = dict(os.fsdecode(item).split("=", 1) for item in listed.split(b"\0") if item)
    return {name: value for name, value in variables.items() if os.environ.get(name) != value}
