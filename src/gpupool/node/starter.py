"""Starts a job's supervisor: forked from a warm process where it can be, else cold."""

from __future__ import annotations

import contextlib
import glob
import io
import os
import resource
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from gpupool.node import efa
from gpupool.node.early_variables import is_read_before_the_fork
from gpupool.node.environments import Environment
from gpupool.node.files import digest_of, modified
from gpupool.node.job.plan import python_command
from gpupool.node.wire import Link, Message

WARM_SECONDS = 600
MOST_WARM = 4
SPARE_SECONDS = 1
MOST_OPEN_FILES = 1 << 20


@dataclass
class Warm:
    process: subprocess.Popen[bytes]
    control: socket.socket
    used: float = 0
    spare: list[tuple[float, socket.socket]] = field(default_factory=list)
    """Supervisors between two jobs of a queue, with when each was last used. Forking one costs as much as a job."""


class Starter:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._warm: dict[str, Warm] = {}
        self._leaving: list[subprocess.Popen[bytes]] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def supervisor(
        self,
        environment: Environment,
        variables: dict[str, str],
        request: Message,
        scratch: Path,
        gpus: bool,
        keep: bool,
    ) -> Iterator[Link]:
        """What it prints before it can speak goes to `scratch/start.log`. With `keep`, it may serve the next job."""
        early = {name: value for name, value in variables.items() if is_read_before_the_fork(name)}
        with io.FileIO(scratch / "start.log", "w") as log, self._lock:
            if environment.container:
                mounts = [str(self.root), str(scratch), *filter(None, [variables.get("GPUPOOL_SCRATCH")])]
                warm, stream = None, self._start_cold(_in_container(environment, early, mounts, gpus), early, log)
            else:
                warm = self._warm_for(environment, early, request["preload"] if sys.platform == "linux" else [])
                stream = warm.spare.pop()[1] if warm.spare else self._fork(warm, log)
        try:
            yield Link(stream)
        except BaseException:
            keep = False
            raise
        finally:
            with self._lock:
                if keep and warm and warm in self._warm.values():
                    warm.spare.append((time.monotonic(), stream))
                else:
                    stream.close()

    def _start_cold(self, command: list[str], early: dict[str, str], log: IO[bytes]) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            streams = {"stdin": theirs.fileno(), "stdout": theirs.fileno(), "stderr": log.fileno()}
            self._leaving.append(subprocess.Popen(command, env={**os.environ, **early}, **streams))  # type: ignore[call-overload]
        return ours

    def _fork(self, warm: Warm, log: IO[bytes]) -> socket.socket:
        ours, theirs = socket.socketpair()
        # If the warm process has just died, the link closes, which is a node's fault like any other.
        with theirs, contextlib.suppress(ConnectionError):
            socket.send_fds(warm.control, [b"."], [theirs.fileno(), log.fileno()])
        return ours

    def _warm_for(self, environment: Environment, early: dict[str, str], preload: list[str]) -> Warm:
        # Installing a package changes its site folder, and so makes a new warm process.
        key = digest_of([environment.python, early, preload, [modified(path) for path in environment.site]])
        if key in self._warm and self._warm[key].process.poll() is not None:
            self._dismiss(key)
        if key not in self._warm:
            if len(self._warm) >= MOST_WARM:
                self._dismiss(min(self._warm, key=lambda other: self._warm[other].used))
            control, theirs = socket.socketpair()
            with theirs:
                env = {**os.environ, **environment.variables}
                env |= {**_own_libraries_first(environment, env), **early}
                command = python_command(environment.python, "warm", *preload)
                self._warm[key] = Warm(subprocess.Popen(command, stdin=theirs.fileno(), env=env), control)
        self._warm[key].used = time.monotonic()
        return self._warm[key]

    def _dismiss(self, key: str) -> None:
        """It leaves once its jobs are over."""
        warm = self._warm.pop(key)
        for stream in [warm.control, *(stream for _, stream in warm.spare)]:
            stream.close()
        self._leaving.append(warm.process)

    def tidy(self, unused_for: float = WARM_SECONDS) -> None:
        with self._lock:
            for key in [key for key, warm in self._warm.items() if time.monotonic() - warm.used >= unused_for]:
                self._dismiss(key)
            for warm in self._warm.values():
                while warm.spare and time.monotonic() - warm.spare[0][0] > SPARE_SECONDS:
                    warm.spare.pop(0)[1].close()
            self._leaving = [process for process in self._leaving if process.poll() is None]

    def close(self) -> None:
        self.tidy(0)
        for process in self._leaving:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(3)
            process.kill()


def _own_libraries_first(environment: Environment, env: dict[str, str]) -> dict[str, str]:
    """A login's LD_LIBRARY_PATH would put the system's cuDNN or NCCL in place of those that torch was built for.

    The login's own entries stay, since AWS's NCCL plugin finds libcudart there.
    """
    own = [folder for site in environment.site for folder in sorted(glob.glob(f"{glob.escape(site)}/nvidia/*/lib"))]
    if own and env.get("LD_LIBRARY_PATH"):
        return {"LD_LIBRARY_PATH": os.pathsep.join([*own, env["LD_LIBRARY_PATH"]])}
    return {}


def _in_container(environment: Environment, early: dict[str, str], mounts: list[str], gpus: bool) -> list[str]:
    docker = environment.engine == "docker"
    command = [environment.engine, "run", "--rm", "-i", "--network=host", "--ipc=host", "--log-driver=none"]
    # Files that the job writes must stay the login's. Rootless podman sees to that itself.
    command += [f"--user={os.getuid()}:{os.getgid()}", "--ulimit=memlock=-1"] if docker else ["--user=0"]
    # Docker's own default is 1,024 open files, too few for a DataLoader's workers. Podman passes on the host's limit.
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if not 0 < open_files < MOST_OPEN_FILES:
        open_files = MOST_OPEN_FILES
    command += [f"--ulimit=nofile={open_files}:{open_files}"] if docker else []
    command += ["--env=HOME=/tmp", "--env=USER=gpupool"] if docker else []
    command += ["--gpus=all" if docker else "--device=nvidia.com/gpu=all"] if gpus else []
    command += ["--device=/dev/infiniband"] if (docker and os.path.isdir("/dev/infiniband")) or efa.attached() else []
    command += [f"--volume={path}:{path}" for path in mounts]
    command += [f"--env={name}" for name in early]
    python, *arguments = python_command(environment.python, "supervisor")
    return [*command, f"--entrypoint={python}", str(environment.container), *arguments]
