"""Starts a job's supervisor: forked from a warm process where it can be, else cold."""

from __future__ import annotations

import contextlib
import glob
import io
import logging
import os
import resource
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from gpupool.node.host.early_variables import read_before_the_fork
from gpupool.node.host.environments import efa
from gpupool.node.host.environments.manager import Environment
from gpupool.node.host.spare_recipe import SpareRecipe
from gpupool.node.job.plan import RayShape, SparePlan, python_command
from gpupool.protocol.wire import Link, LinkLost
from gpupool.util.files import digest_of, modified
from gpupool.util.log import ignoring

log = logging.getLogger(__name__)

WARM_SECONDS = 600
MOST_WARM = 4
SPARE_SECONDS = 1
MOST_OPEN_FILES = 1 << 20


@dataclass
class WarmProcess:
    """A process that has the slow imports behind it, and forks a supervisor for each job."""

    process: subprocess.Popen[bytes]
    control: socket.socket
    used: float = 0
    spare: list[tuple[float, socket.socket]] = field(default_factory=list)
    """Supervisors between two jobs of a queue, with when each was last used. Forking one costs as much as a job."""

    def take_spare(self) -> socket.socket | None:
        """The link to the spare supervisor that was used last, of those that are still there."""
        while self.spare:
            stream = self.spare.pop()[1]
            if not Link(stream).has_hung_up():
                return stream
            stream.close()
        return None


@dataclass(frozen=True)
class SpareRay:
    """A supervisor that keeps a node of an unused Ray cluster, and ends it when the link closes."""

    warm: WarmProcess
    stream: socket.socket
    plan: SparePlan

    @property
    def is_lost(self) -> bool:
        """Whether the supervisor has ended, or has given the node up."""
        return Link(self.stream).has_hung_up() or not os.path.isdir(self.plan.folder)

    def remove_files(self) -> None:
        """Remove the node's folder, as its supervisor does unless it is killed."""
        shutil.rmtree(self.plan.folder, ignore_errors=True)


class Starter:
    """Keeps a node's warm processes, and lends out supervisors."""

    def __init__(self, root: Path, keeps_spares: bool = False) -> None:
        """With `keeps_spares`, a supervisor waits for the next job for as long as its warm process does."""
        self.root = root
        self._keeps_spares = keeps_spares
        self._warm: dict[str, WarmProcess] = {}
        self._spare_ray: SpareRay | None = None
        self._leaving: list[subprocess.Popen[bytes]] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def supervisor(
        self,
        environment: Environment,
        variables: dict[str, str],
        preload: list[str],
        scratch: Path,
        gpus: bool,
        keep: bool,
        folders: Sequence[Path] = (),
        ray: RayShape | None = None,
    ) -> Iterator[Link]:
        """Lend a link to a supervisor. With `keep`, that may serve the next job too.

        What it prints before it can speak goes to `scratch/start.log`. A container sees `folders` too.
        A spare Ray node comes with it if that has the shape `ray`, and else makes way.
        """
        early = read_before_the_fork(variables)
        with io.FileIO(scratch / "start.log", "w") as output, self._lock:
            taken = None
            if environment.container:
                self._end_spare_ray("a job in a container has come")
                mounts = [*map(str, [self.root, scratch, *folders]), *filter(None, [variables.get("GPUPOOL_SCRATCH")])]
                warm = None
                stream = self._start_cold(_in_container(environment, early, mounts, gpus), early, output)
            else:
                warm = self._warm_for(environment, early, preload if sys.platform == "linux" else [])
                taken = self._take_spare_ray(warm, ray)
                stream = taken.stream if taken else warm.take_spare() or self._fork(warm, output)
        keep = keep or self._keeps_spares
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
            if taken:
                taken.remove_files()

    def start_ray(self, recipe: SpareRecipe, plan: SparePlan) -> None:
        """Have a new supervisor start a spare Ray node. That stays for as long as its warm process, at most."""
        with io.FileIO(plan.log, "w") as output, self._lock:
            self._end_spare_ray("a newer one takes its place")
            warm = self._warm_for(recipe.environment, recipe.early, recipe.preload)
            self._spare_ray = SpareRay(warm, self._fork(warm, output), plan)
            with ignoring("asking a supervisor that is gone for a spare Ray node", LinkLost):
                Link(self._spare_ray.stream).send(plan)

    def _take_spare_ray(self, warm: WarmProcess, shape: RayShape | None) -> SpareRay | None:
        spare = self._spare_ray
        if spare and spare.warm is warm and spare.plan.shape == shape and not spare.is_lost:
            self._spare_ray = None
            return spare
        self._end_spare_ray("a job has come that cannot use it")
        return None

    def _end_spare_ray(self, why: str) -> None:
        if spare := self._spare_ray:
            log.info("Dismissing the spare Ray node, since %s", why)
            self._spare_ray = None
            if spare.is_lost:
                spare.remove_files()
            spare.stream.close()

    def _start_cold(self, command: list[str], early: dict[str, str], output: IO[bytes]) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            streams = {"stdin": theirs.fileno(), "stdout": theirs.fileno(), "stderr": output.fileno()}
            self._leaving.append(subprocess.Popen(command, env={**os.environ, **early}, **streams))  # type: ignore[call-overload]
        return ours

    def _fork(self, warm: WarmProcess, output: IO[bytes]) -> socket.socket:
        ours, theirs = socket.socketpair()
        # If the warm process has just died, the link closes, which is a node's fault like any other.
        with theirs, ignoring("asking a warm process to fork", ConnectionError):
            socket.send_fds(warm.control, [b"."], [theirs.fileno(), output.fileno()])
        return ours

    def _warm_for(self, environment: Environment, early: dict[str, str], preload: list[str]) -> WarmProcess:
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
                self._warm[key] = WarmProcess(subprocess.Popen(command, stdin=theirs.fileno(), env=env), control)
        self._warm[key].used = time.monotonic()
        return self._warm[key]

    def _dismiss(self, key: str) -> None:
        """Let a warm process go. It leaves once its jobs are over."""
        warm = self._warm.pop(key)
        if self._spare_ray and self._spare_ray.warm is warm:
            self._end_spare_ray("its warm process is leaving")
        for stream in [warm.control, *(stream for _, stream in warm.spare)]:
            stream.close()
        self._leaving.append(warm.process)

    def tidy(self, unused_for: float = WARM_SECONDS) -> None:
        """Dismiss the warm processes and spare supervisors that have gone unused."""
        with self._lock:
            for key in [key for key, warm in self._warm.items() if time.monotonic() - warm.used >= unused_for]:
                self._dismiss(key)
            if self._spare_ray and self._spare_ray.is_lost:
                self._end_spare_ray("it has stopped")
            spare_seconds = WARM_SECONDS if self._keeps_spares else SPARE_SECONDS
            for warm in self._warm.values():
                while warm.spare and time.monotonic() - warm.spare[0][0] > spare_seconds:
                    warm.spare.pop(0)[1].close()
            self._leaving = [process for process in self._leaving if process.poll() is None]

    def close(self) -> None:
        """End all warm processes."""
        self.tidy(0)
        for process in self._leaving:
            with ignoring("waiting for a warm process to end", subprocess.TimeoutExpired):
                process.wait(3)
            process.kill()


def _own_libraries_first(environment: Environment, env: dict[str, str]) -> dict[str, str]:
    """An LD_LIBRARY_PATH that starts with the cuDNN and NCCL that torch was built for, if the login sets one.

    The login's own entries would put the system's in their place. They stay behind, since EFA's NCCL plugin finds
    libcudart there.
    """
    own = [folder for site in environment.site for folder in sorted(glob.glob(f"{glob.escape(site)}/nvidia/*/lib"))]
    if own and env.get("LD_LIBRARY_PATH"):
        return {"LD_LIBRARY_PATH": os.pathsep.join([*own, env["LD_LIBRARY_PATH"]])}
    return {}


def _in_container(environment: Environment, early: dict[str, str], mounts: list[str], gpus: bool) -> list[str]:
    """The command that runs a supervisor in the environment's container."""
    is_docker = environment.engine == "docker"
    command = [environment.engine, "run", "--rm", "-i", "--network=host", "--ipc=host", "--log-driver=none"]
    command += _docker_options() if is_docker else ["--user=0"]
    if gpus:
        command.append("--gpus=all" if is_docker else "--device=nvidia.com/gpu=all")
    if (is_docker and os.path.isdir("/dev/infiniband")) or efa.attached():
        command.append("--device=/dev/infiniband")
    command += [f"--volume={path}:{path}" for path in dict.fromkeys(mounts)]
    command += [f"--env={name}" for name in early]
    python, *arguments = python_command(environment.python, "supervisor_loop")
    return [*command, f"--entrypoint={python}", str(environment.container), *arguments]


def _docker_options() -> list[str]:
    """What rootless podman sees to by itself: files that stay the login's, and the host's limit on open files."""
    # Docker's own default is 1,024, too few for a DataLoader's workers.
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if not 0 < open_files < MOST_OPEN_FILES:
        open_files = MOST_OPEN_FILES
    limits = ["--ulimit=memlock=-1", f"--ulimit=nofile={open_files}:{open_files}"]
    return [f"--user={os.getuid()}:{os.getgid()}", *limits, "--env=HOME=/tmp", "--env=USER=gpupool"]
