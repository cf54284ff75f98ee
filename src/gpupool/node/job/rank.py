"""One rank: runs the user's function or script, and reports how it went."""

from __future__ import annotations

import base64
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from gpupool.node import values
from gpupool.node.compat import cpython
from gpupool.node.job import breakpoints, interpreter, processes, script
from gpupool.node.job.plan import LaunchPlan, python_command
from gpupool.protocol.failures import Failure, FailureKind, Refused
from gpupool.protocol.job_folder import JobFolder
from gpupool.protocol.parts import Done, Failed, RankStarted
from gpupool.protocol.request import Launcher
from gpupool.util.files import replacing
from gpupool.util.log import ignoring
from gpupool.util.plugins import integration_modules

LONGEST_TEXT = 50_000
LARGEST_EXCEPTION = 1 << 20
_PEER_WENT_AWAY = re.compile(
    r"Connection (reset|closed) by (peer|remote)|gloo.*(Read|Write|writev) error|remote process exited"
    r"|Failed to recv|connectFullMesh failed|gloo.*Broken pipe"
)
_NEEDS_CUDA = re.compile(r"CUDA|NCCL|NVIDIA|torch\._C.*_cuda", re.IGNORECASE)


def death_report(plan: LaunchPlan, code: int) -> Done | Failed:
    """The report for a rank that ended without giving one. A script may leave by `os._exit(0)`, as under torchrun."""
    if code == 0 and plan.command:
        return Done()
    return Failed(death_failure(code))


def death_failure(code: int) -> Failure:
    """The failure of a process that ended in the middle of its work. A negative code is a signal."""
    if code >= 0:
        message = f"exited with code {code} before it had finished"
    else:
        names = {member.value: member.name for member in signal.Signals}
        message = f"was killed by {names.get(-code, f'signal {-code}')}"
        if -code == signal.SIGKILL:
            message += ". That is usually the kernel, when memory runs out"
    return Failure(FailureKind.DIED, message, exit_code=code if code >= 0 else 128 - code)


def _start_own_ray(plan: LaunchPlan) -> None:
    from gpupool.node.job import ray_cluster

    ray_cluster.start(plan)


def main(
    plan: LaunchPlan, local: int | None = None, start_ray: Callable[[LaunchPlan], None] = _start_own_ray
) -> NoReturn:
    """Be one rank, and exit. torch's agent gives no `local`, having set the variables itself."""
    if local is None:
        local = int(os.environ["LOCAL_RANK"])
    elif plan.launcher is not Launcher.RAY:
        os.environ.update(_torchrun_variables(plan, local))
    if plan.rank_variables:
        known = {**os.environ, "HOSTS": ",".join(plan.hosts)}
        os.environ.update({name: text.format_map(known) for name, text in plan.rank_variables.items()})
    pid = os.getpid()
    processes.die_with_parent()
    report: Done | Failed = Done()
    preloaded = 0
    try:
        interpreter.begin(plan, local)
        preloaded = len(sys.modules)
        plan.report(local, RankStarted(pid))
        _work(plan, local, start_ray)
    except SystemExit as leaving:
        report = _exit_report(plan, leaving)
    except Refused as refusal:
        report = Failed(Failure(refusal.kind, str(refusal), exit_code=1))
    except BaseException as error:
        report = _exception_report(plan, local, error)
    # A process that the user's code forked may come this far too.
    if os.getpid() == pid:
        interpreter.end(isinstance(report, Done), preloaded, ran_script=bool(plan.command))
        plan.report(local, report)
        if isinstance(report, Failed):
            # Its connections stay open, so that no other rank fails because of it first.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(60)
    os._exit(0)


def run_in_new_interpreter(plan: LaunchPlan, local: int | None) -> NoReturn:
    """Become a new interpreter, which runs `main`. It inherits the job's variables, which may hold secrets."""
    # torch's agent takes a closed pipe for the rank's end.
    for descriptor in os.listdir("/dev/fd"):
        with ignoring("passing on a descriptor", OSError):
            os.set_inheritable(int(descriptor), True)
    command = python_command(sys.executable, "rank", plan.encode(), json.dumps(local), function="main_from_arguments")
    os.execv(sys.executable, command)


def main_from_arguments() -> NoReturn:
    """The entry point of a rank in a new interpreter."""
    plan, local = sys.argv[2:]
    main(LaunchPlan.decode(plan), json.loads(local))


def _torchrun_variables(plan: LaunchPlan, local: int) -> dict[str, str]:
    numbers = {
        "RANK": plan.first_rank + local,
        "LOCAL_RANK": local,
        "GROUP_RANK": plan.node_rank,
        "WORLD_SIZE": sum(plan.ranks),
        "LOCAL_WORLD_SIZE": plan.local_ranks,
        "GROUP_WORLD_SIZE": len(plan.ranks),
        "MASTER_PORT": plan.port,
    }
    return {"MASTER_ADDR": plan.hosts[0], **{name: str(number) for name, number in numbers.items()}}


def _work(plan: LaunchPlan, local: int, start_ray: Callable[[LaunchPlan], None]) -> None:
    folder = JobFolder(Path(plan.folder))
    for integration in integration_modules("rank"):
        integration.before_rank(Path(os.environ["GPUPOOL_OUTPUT_DIR"]), plan.first_rank + local)
    if plan.launcher is Launcher.RAY:
        start_ray(plan)
        if plan.node_rank:
            plan.report(local, Done())
            signal.pause()
    if plan.command:
        _run_command(plan.command)
    else:
        _run_function(plan, local, folder)


def _run_function(plan: LaunchPlan, local: int, folder: JobFolder) -> None:
    try:
        with folder.call.open("rb") as file:
            function, arguments, keywords = script.load_call(file, plan.script)
    except Exception as error:
        remedy = "Install what it needs in the image, or keep its module inside the project"
        raise Refused(f"could not load the function or its arguments: {error!r}. {remedy}", FailureKind.SETUP) from None
    if plan.logging:
        from gpupool.node.job import logging_setup

        logging_setup.apply(plan.logging)
    result = function(*arguments, **keywords)
    if isinstance(result, types.CoroutineType):
        import asyncio

        result = asyncio.run(result)
    try:
        with replacing(folder.results / str(plan.first_rank + local)) as file:
            values.dump(result, file)
    except OSError as error:
        raise Refused(f"could not save its result: {error}. Free some disk space", FailureKind.SETUP) from None
    except Exception as error:
        remedy = "Return plain data, or write it to GPUPOOL_OUTPUT_DIR"
        raise Refused(f"returned a result that cannot be pickled: {error}. {remedy}", FailureKind.SETUP) from None


def _run_command(command: list[str]) -> None:
    if command[0] == "-m":
        sys.argv = command[1:]
        sys.path.insert(0, os.getcwd())
        cpython.run_module_as_main(command[1])
    elif command[0].endswith(".py"):
        sys.argv = command
        path = os.path.abspath(command[0])
        sys.path.insert(0, os.path.dirname(path))
        main = sys.modules["__main__"]
        main.__file__ = path
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(main))
    elif not shutil.which(command[0]):
        if os.path.isfile(command[0]):
            remedy = f"Make it executable and write ./{command[0].removeprefix('./')}, or name its interpreter first"
        else:
            remedy = "Check its name, or install it in the image"
        raise Refused(f"has no program {command[0]!r}. {remedy}", FailureKind.SETUP)
    elif code := subprocess.call(command):
        sys.exit(code if code > 0 else 128 - code)


def _exit_report(plan: LaunchPlan, leaving: SystemExit) -> Done | Failed:
    code = leaving.code or 0
    if not isinstance(code, int):
        print(code, file=sys.stderr)
        code = 1
    if plan.command and not code:
        return Done()
    message = f"exited with code {code}" + ("" if plan.command else " instead of returning")
    return Failed(Failure(FailureKind.EXITED, message, exit_code=code))


def _exception_report(plan: LaunchPlan, local: int, error: BaseException) -> Failed:
    at = time.time()
    if breakpoints.is_quit(error):
        return Failed(Failure(FailureKind.EXITED, breakpoints.why_quit(), exit_code=1))
    # The traceback starts at the user's own code.
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename in (__file__, cpython.__file__):
        frames = frames.tb_next
    summary = "".join(traceback.format_exception_only(error))
    note = ""
    if plan.slots and not plan.devices and _NEEDS_CUDA.search(summary):
        note = "This node has too few GPUs, so its ranks run on the CPU, where CUDA and NCCL cannot work.\n"
    failure = raised_failure(error, frames, note, at)
    is_secondary = sum(plan.ranks) > 1 and bool(_PEER_WENT_AWAY.search(summary))
    if not is_secondary:
        breakpoints.on_exception(plan.rank_prefix(local), error, frames)
    return Failed(failure, _pickled(error), is_secondary)


def raised_failure(
    error: BaseException, frames: types.TracebackType | None, note: str = "", at: float | None = None
) -> Failure:
    """The failure of code that raised. Its traceback starts at `frames`, and ends with `note`."""
    summary = "".join(traceback.format_exception_only(error)).splitlines()
    # A SyntaxError's place comes first, indented.
    headline = next((line for line in summary if line[:1].strip()), type(error).__name__)
    text = "".join(traceback.format_exception(type(error), error, frames)) + note
    if len(text) >= 2 * LONGEST_TEXT:
        text = f"{text[:LONGEST_TEXT]}\n...\n{text[-LONGEST_TEXT:]}"
    return Failure(FailureKind.RAISED, f"raised {headline[:500]}", exit_code=1, traceback=text, at=at)


def _pickled(error: BaseException) -> str | None:
    """An exception in base64, unless it cannot be pickled or is too large."""
    with ignoring("pickling a rank's exception", Exception):
        pickled = values.dumps(error)
        if len(pickled) < LARGEST_EXCEPTION:
            return base64.b64encode(pickled).decode()
    return None
