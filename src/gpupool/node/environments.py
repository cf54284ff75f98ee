"""Builds the environment that a job asks for, once for each recipe."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpupool.errors import hide_credentials
from gpupool.node.files import digest_of, modified, read_json, write_json
from gpupool.node.wire import Refused

_PROBE = "import json, site, sys; print(json.dumps([sys.executable, site.getsitepackages()]))"
_ACTIVATE = 'for script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do . "$script"; done >/dev/null 2>&1; env -0'


@dataclass
class Environment:
    python: str = "python3"
    variables: dict[str, str] = field(default_factory=dict)
    site: list[str] = field(default_factory=list)
    container: str | None = None
    engine: str = ""


class Build:
    """Runs one job's build commands, with their output in its log and its credentials kept out.

    `secrets` is None when the job had some and they were lost. `snapshot` names the job's files in the node's store.
    """

    def __init__(self, secrets: dict[str, str] | None, say: Callable[[str], None], snapshot: str | None = None) -> None:
        self.secrets, self.secrets_lost = secrets or {}, secrets is None
        self.say, self.snapshot = say, snapshot
        self._process: subprocess.Popen[str] | None = None
        self.stopped = False

    def stop(self) -> None:
        self.stopped = True
        if (process := self._process) and process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def _scrubbed(self, line: str) -> str:
        line = hide_credentials(line)
        for secret in self.secrets.values():
            line = line.replace(secret, "***") if len(secret) > 3 else line
        return line

    def run(self, *command: str | Path, cwd: Path | None = None) -> None:
        last: collections.deque[str] = collections.deque(maxlen=15)
        with subprocess.Popen(
            command,
            env={**os.environ, **self.secrets, "NO_COLOR": "1"},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        ) as self._process:
            if self.stopped:
                self.stop()
            for line in self._process.stdout or ():
                last.append(self._scrubbed(line.rstrip()))
                self.say(last[-1])
        if self._process.returncode:
            raise Refused("could not build the environment. Mend what this names:\n" + "\n".join(last), "setup")


class Environments:
    def __init__(self, root: Path) -> None:
        self.folder, self._tools = root / "envs", root / "tools"
        self._known: dict[str, Environment] = {}
        self._locks: dict[str, threading.Lock] = collections.defaultdict(threading.Lock)

    def prepare(self, recipe: dict[str, Any], build: Build) -> Environment:
        key = digest_of(recipe)
        prefix = self.folder / key
        with self._locked(key, build):
            if key not in self._known:
                self._known[key] = self._make(recipe, prefix, build)
            with contextlib.suppress(FileNotFoundError):
                os.utime(prefix / "gpupool.json")
            return self._known[key]

    def prune(self, before: float) -> None:
        for prefix in self.folder.glob("*"):
            if 0 < modified(prefix / "gpupool.json") < before:
                self._known.pop(prefix.name, None)
                shutil.rmtree(prefix, ignore_errors=True)

    @contextlib.contextmanager
    def _locked(self, key: str, build: Build) -> Iterator[None]:
        while not self._locks[key].acquire(timeout=0.2):
            if build.stopped:
                raise Refused("was stopped while it waited for its environment", "setup")
        try:
            yield
        finally:
            self._locks[key].release()

    def _make(self, recipe: dict[str, Any], prefix: Path, build: Build) -> Environment:
        if recipe["kind"] == "given":
            return _probe(os.path.expanduser(recipe["python"]), {})
        if recipe["kind"] == "container":
            return _pull(recipe["image"], build)
        if read_json(prefix / "gpupool.json") is None:
            if build.secrets_lost:
                raise Refused(
                    "has to build the job's environment, and the credentials for that were lost when the head "
                    "restarted: they are never stored. Submit the job again",
                    "setup",
                )
            build.say("Building the environment. Later jobs reuse it.")
            shutil.rmtree(prefix, ignore_errors=True)
            self.folder.mkdir(exist_ok=True)
            if recipe["kind"] == "conda":
                script = Path(__file__).with_name("conda.py")
                uv_run = [self._uv(build), "run", "--quiet", "--no-project", "--python", sys.executable]
                build.run(*uv_run, "--with", "py-rattler", "python", "-I", script, prefix, json.dumps(recipe))
            else:
                build.run(self._uv(build), "venv", "--quiet", "--no-project", "--python", recipe["python"], prefix)
            if recipe["requirements"]:
                self._install(recipe, prefix, build)
            write_json(prefix / "gpupool.json", recipe)
        variables = _activated(prefix) if recipe["kind"] == "conda" else {"VIRTUAL_ENV": str(prefix)}
        return _probe(str(prefix / "bin" / "python"), variables)

    def _install(self, recipe: dict[str, Any], prefix: Path, build: Build) -> None:
        (prefix / "requirements.txt").write_text("\n".join(recipe["requirements"]))
        # Relative names, because uv splits the paths of overrides at spaces.
        options = ["--python", "bin/python", "--compile-bytecode", "-r", "requirements.txt"]
        # A mirror holds what the caller has, even where its packages disagree.
        options += ["--override", "requirements.txt"] if recipe.get("exact") else []
        options += ["--torch-backend", recipe["torch_build"]] if recipe.get("torch_build") else []
        build.run(self._uv(build), "pip", "install", *options, cwd=prefix)

    def _uv(self, build: Build) -> str:
        folders = [os.environ.get("PATH", ""), f"{self._tools}/bin", os.path.expanduser("~/.local/bin")]
        path = os.pathsep.join(folders)
        with self._locked("uv", build):
            if not shutil.which("uv", path=path):
                try:
                    build.run(sys.executable, "-m", "venv", "--clear", self._tools)
                    build.run(self._tools / "bin" / "python", "-m", "pip", "install", "--quiet", "uv")
                except Refused as error:
                    raise Refused(f"needs uv, or python3-venv to get it with. It {error}", "setup") from None
        return shutil.which("uv", path=path) or "uv"


def _probe(python: str, variables: dict[str, str]) -> Environment:
    try:
        answer = subprocess.run([python, "-c", _PROBE], capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise Refused(f"cannot run {python}: {error}. Check the pool's `python`", "setup") from None
    executable, site = json.loads(answer.splitlines()[-1])
    path = os.pathsep.join([os.path.dirname(executable), variables.get("PATH") or os.environ.get("PATH", "")])
    return Environment(executable, {**variables, "PATH": path}, site)


def _activated(prefix: Path) -> dict[str, str]:
    start = {**os.environ, "CONDA_PREFIX": str(prefix), "PATH": f"{prefix}/bin:{os.environ.get('PATH', '')}"}
    listed = subprocess.run(["bash", "-c", _ACTIVATE], env=start, capture_output=True, check=False).stdout
    variables = dict(os.fsdecode(item).split("=", 1) for item in listed.split(b"\0") if item)
    return {name: value for name, value in variables.items() if os.environ.get(name) != value}


def _pull(image: str, build: Build) -> Environment:
    def works(*command: str) -> bool:
        return bool(shutil.which(command[0])) and not subprocess.run(command, capture_output=True).returncode

    if not (engines := [name for name in ("docker", "podman") if works(name, "info")]):
        raise Refused("has no working docker or podman, which a container needs. Install one", "setup")
    if not (engine := next((name for name in engines if works(name, "image", "inspect", image)), None)):
        build.run(engine := engines[0], "pull", image)
    return Environment(container=image, engine=engine)
