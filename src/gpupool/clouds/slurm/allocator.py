"""Asks Slurm for a pool's allocations, on the login node. Each is a batch job, found again by its name."""

from __future__ import annotations

import argparse
import os
import shlex
import subprocess
from collections.abc import Collection

from gpupool.clouds.slurm.commands import COMMAND_SECONDS, Slurm, SlurmJob
from gpupool.clouds.slurm.task import SLURM_NAME
from gpupool.clouds.slurm.wording import plain_reason
from gpupool.node.bootstrap import agent_command
from gpupool.node.head.scaling.allocator import AllocatorError, Report
from gpupool.node.head.scaling.folders import FolderAllocator, Order
from gpupool.node.head.scaling.records import AllocationRecord
from gpupool.node.host.host import Host
from gpupool.node.job.plan import PROGRAM
from gpupool.protocol.nodes import NodeSettings
from gpupool.protocol.scaling import Phase, Scaling
from gpupool.util.log import ignoring
from gpupool.util.shell import setup_script

_PHASES = {"PENDING": Phase.PENDING, "CONFIGURING": Phase.PENDING, "RUNNING": Phase.LIVE, "SUSPENDED": Phase.LIVE}
"""In any other state, a job is on its way out."""


def size_arguments(nodes: int) -> list[str]:
    """What asks sbatch or srun for one agent on each of so many nodes."""
    return [f"--nodes={nodes}", "--ntasks-per-node=1"]


def batch_script(order: Order, setup: list[str]) -> str:
    """The script of an allocation's batch job, which runs an agent on each node until they have all ended."""
    agent = agent_command(PROGRAM, "gpupool.clouds.slurm.task", *map(str, order.folders))
    srun = ["srun", *size_arguments(len(order.folders)), "--export=ALL", "--cpu-bind=none", "--mpi=none"]
    # Some clusters would end every task, with no time to save, as soon as one has ended.
    srun += ["--kill-on-bad-exit=0", "--wait=0"]
    mark_end = f"touch {shlex.quote(str(order.end_mark))}"
    return (
        "#!/bin/bash -l\n"
        f"trap {shlex.quote(mark_end)} EXIT\n"
        f"{setup_script(setup)}"
        "# SIGTERM is the agents' notice. srun would answer it by killing them, so it is no child of this shell.\n"
        "trap '' TERM\n"
        f"setsid --fork {shlex.join([*srun, *agent])} 2>&1 | cat\n"
    )


def exclusion(arguments: list[str], machines: Collection[str]) -> list[str]:
    """What keeps sbatch off these machines. Only the last `--exclude` counts, so it repeats the one in `arguments`."""
    if not machines:
        return []
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-x", "--exclude")
    own = parser.parse_known_args(arguments)[0].exclude
    return [f"--exclude={','.join(filter(None, [own, *machines]))}"]


def _run_here(command: list[str], text: str) -> tuple[int, str, str]:
    # A head that was started inside a job must not ask for steps of that job.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_JOB", "SLURM_STEP"))}
    try:
        done = subprocess.run(
            command, input=text, capture_output=True, errors="replace", env=env, timeout=COMMAND_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return 1, "", f"it did not answer in {COMMAND_SECONDS} s"
    return done.returncode, done.stdout, done.stderr


def _report_of(job: SlurmJob) -> Report:
    is_pending = job.state == "PENDING"
    return Report(
        title=f"Slurm job {job.id}",
        phase=_PHASES.get(job.state, Phase.LEAVING),
        reason=plain_reason(job.reason) if is_pending else None,
        starts_at=job.starts_at if is_pending else None,
        time_limit=job.time_limit,
        seconds_left=job.seconds_left,
    )


class KindAllocator(FolderAllocator):
    """One `squeue` lists them all. The agents say through the shared disk when they start and end."""

    shortest_pause = 3
    longest_pause = 60

    def __init__(self, head: Host) -> None:
        super().__init__(head)
        self._slurm = Slurm(_run_here)
        self._avoided: dict[str, str] = {}
        """The machines whose GPUs have failed, each with how."""

    def avoid(self, record: AllocationRecord, node: str, why: str) -> None:
        """Exclude it from later batch jobs, or Slurm would likely hand it out next."""
        with ignoring("reading the name of a node's machine", OSError):
            self._avoided[(self._folder_of(record, node) / SLURM_NAME).read_text()] = why

    def submit(self, order: Order, scaling: Scaling, head: NodeSettings) -> None:
        """Submit its batch job. Slurm is not to run that again, since the head asks for what is needed then."""
        log = str(order.log).replace("%", "%%")
        own = [f"--job-name={scaling.tag}-{order.token}", f"--output={log}", f"--error={log}"]
        own += [f"--chdir={order.log.parent}", "--export=ALL", "--no-requeue", *size_arguments(len(order.folders))]
        own += exclusion(scaling.arguments, self._avoided)
        try:
            self._slurm.submit([*scaling.arguments, *own], batch_script(order, head.setup))
        except AllocatorError as error:
            excluded = [f"It was to leave out {machine}, which {why}." for machine, why in self._avoided.items()]
            # They may be why. If the pool is told to try again, they may have been mended.
            if error.is_final:
                self._avoided.clear()
            raise AllocatorError(" ".join([str(error), *excluded]), error.is_final) from None

    def reports(self, orders: Collection[Order], scaling: Scaling) -> dict[str, Report]:
        """List the user's jobs that bear the pool's tag."""
        return {job.name.rpartition("-")[2]: _report_of(job) for job in self._slurm.jobs(f"{scaling.tag}-")}

    def cancel(self, order: Order, scaling: Scaling) -> None:
        """Cancel its batch job."""
        self._slurm.cancel(f"{scaling.tag}-{order.token}")
