"""Runs a command on a pool, for `gp.launch` and `gpupool run`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from gpupool.errors import GpuPoolError, JobError, SpecError
from gpupool.protocol.request import JobKind
from gpupool.runner.options import JobOptions, Options, explains_options, with_gpus
from gpupool.runtime import in_job
from gpupool.util.terminal import say

if TYPE_CHECKING:
    from typing_extensions import Unpack


@explains_options
def launch(gpus: int | None = None, /, **options: Unpack[JobOptions]) -> None:
    """Rerun the calling script on a pool with one rank a GPU, and exit with the job's code.

    Call it at the top of the script. Inside a job, or under torchrun, it does nothing.
    """
    if in_job():
        return
    script = getattr(sys.modules["__main__"], "__file__", "")
    if not script.endswith(".py"):
        raise SpecError("gp.launch() reruns a script, and this is none. In a notebook, use @gp.distributed.")
    module = getattr(sys.modules["__main__"].__spec__, "name", None)
    program = ["-m", module] if module else [script]
    command = [*program, *sys.argv[1:]]
    try:
        sys.exit(run_command(command, False, with_gpus(gpus, options)))
    except GpuPoolError as error:
        say(str(error))
        sys.exit(2 if isinstance(error, SpecError) else 1)


def run_command(command: list[str], ray: bool, options: Options) -> int:
    """Run a command as a job, show its output, and return its exit code."""
    from gpupool.api.targets import runner_for

    options.refuse_reuse()
    runner = runner_for(JobKind.RAY if ray else JobKind.DISTRIBUTED, options, is_function=False)
    try:
        runner.submit_command(command, ray, options, detached=False).attend()
    except JobError as error:
        say(str(error))
        return error.exit_code or 1
    return 0
