"""One rank: runs the user's function or script, and reports how it went."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import time
import traceback
import types
from pathlib import Path
from typing import Any

from gpupool.node import tracking, values
from gpupool.node.files import replacing
from gpupool.node.folders import JobFolder
from gpupool.node.job import interpreter, processes, script
from gpupool.node.job.plan import Plan, python_command
from gpupool.node.wire import Message, Refused

LONGEST_TEXT = 50_000
LARGEST_EXCEPTION = 1 << 20
_PEER_WENT_AWAY = re.compile(
    r"Connection (reset|closed) by (peer|remote)|gloo.*(Read|Write|writev) error|remote process exited"
    r"|Failed to recv|connectFullMesh failed|gloo.*Broken pipe"
)
_NEEDS_CUDA = re.compile(r"CUDA|NCCL|NVIDIA|torch\._C.*_cuda", re.IGNORECASE)


def death(code: int) -> Message:
    """The report for a rank that ended without giving one."""
    if code >= 0:
        message = f"exited with code {code} before it had finished"
    else:
        names = {member.value: member.name for member in signal.Signals}
        message = f"was killed by {names.get(-code, f'signal {-code}')}"
        message += ". That is usually the kernel, when memory runs out" if -code == signal.SIGKILL else ""
    return {"event": "failed", "kind": "died", "message": message, "exit_code": code if code >= 0 else 128 - code}


def main(plan: Plan, local: int | None = None) -> None:
    """Never returns. torch's agent gives no `local`, having set the variables itself."""
    if local is None:
        local = int(os.environ["LOCAL_RANK"])
    elif plan.launcher != "ray":
        os.environ.update(_torchrun_variables(plan, local))
    pid = os.getpid()
    processes.die_with_parent()
    report: Message = {"event": "done"}
    preloaded = 0
    try:
        interpreter.begin(plan, local)
        preloaded = len(sys.modules)
        plan.report(local, {"event": "started", "pid": pid})
        _work(plan, local)
    except SystemExit as leaving:
        report = _exit_report(plan, leaving)
    except Refused as refusal:
        report = {"event": "failed", "kind": refusal.kind, "message": str(refusal), "exit_code": 1}
    except BaseException as error:
        report = _exception_report(plan, error)
    if os.getpid() == pid:
        interpreter.end(report["event"] == "done", preloaded, ran_script=bool(plan.target))
        plan.report(local, report)
        if report["event"] == "failed":
            # Its connections stay open, so that no other rank fails because of it first.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(60)
    os._exit(0)


def start_afresh(plan: Plan, local: int | None) -> None:
    """Become a new interpreter, which runs `main`. It inherits the job's variables, which may hold secrets."""
    # torch's agent takes a closed pipe for the rank's end.
    for descriptor in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            os.set_inheritable(int(descriptor), True)
    encoded = json.dumps([{**vars(plan), "env": {}, "token": ""}, local])
    os.execv(sys.executable, python_command(sys.executable, "rank", encoded, function="main_afresh"))


def main_afresh() -> None:
    plan, local = json.loads(sys.argv[2])
    main(Plan(**plan), local)


def _torchrun_variables(plan: Plan, local: int) -> dict[str, str]:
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


def _work(plan: Plan, local: int) -> None:
    folder = JobFolder(Path(plan.folder))
    if plan.tracks_in_output:
        os.environ["MLFLOW_TRACKING_URI"] = tracking.own_store(folder.output, plan.first_rank + local)
    if plan.launcher == "ray":
        from gpupool.node.job import ray_cluster

        ray_cluster.start(plan)
        if plan.node_rank:
            plan.report(local, {"event": "done"})
            signal.pause()
    if plan.target:
        return _run_command(plan.target)
    try:
        with folder.call.open("rb") as file:
            function, arguments, keywords = script.load_call(file, plan.script)
    except Exception as error:
        remedy = "Install what it needs in the image, or keep its module inside the project"
        raise Refused(f"could not load the function or its arguments: {error!r}. {remedy}", "setup") from None
    if plan.logging:
        from gpupool.node import logging_setup

        logging_setup.apply(plan.logging)
    result = function(*arguments, **keywords)
    if isinstance(result, types.CoroutineType):
        import asyncio

        result = asyncio.run(result)
    try:
        with replacing(folder.results / str(plan.first_rank + local)) as file:
            values.dump(result, file)
    except OSError as error:
        raise Refused(f"could not save its result: {error}. Free some disk space", "setup") from None
    except Exception as error:
        remedy = "Return plain data, or write it to GPUPOOL_OUTPUT_DIR"
        raise Refused(f"returned a result that cannot be pickled: {error}. {remedy}", "setup") from None


def _run_command(command: list[str]) -> None:
    if command[0] == "-m":
        sys.argv = command[1:]
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(command[1])  # type: ignore[attr-defined]
    elif command[0].endswith(".py"):
        sys.argv = command
        path = os.path.abspath(command[0])
        sys.path.insert(0, os.path.dirname(path))
        main = sys.modules["__main__"]
        main.__file__ = path
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(main))
    elif not shutil.which(command[0]):
        remedy = f"Make it executable and write ./{command[0].removeprefix('./')}, or name its interpreter first"
        remedy = remedy if os.path.isfile(command[0]) else "Check its name, or install it in the image"
        raise Refused(f"has no program {command[0]!r}. {remedy}", "setup")
    elif code := subprocess.call(command):
        sys.exit(code if code > 0 else 128 - code)


def _exit_report(plan: Plan, leaving: SystemExit) -> Message:
    code = leaving.code or 0
    if not isinstance(code, int):
        print(code, file=sys.stderr)
        code = 1
    if plan.target and not code:
        return {"event": "done"}
    message = f"exited with code {code}" + ("" if plan.target else " instead of returning")
    return {"event": "failed", "kind": "exited", "message": message, "exit_code": code}


def _exception_report(plan: Plan, error: BaseException) -> Message:
    at, frames = time.time(), error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    summary = "".join(traceback.format_exception_only(error)).splitlines()
    # A SyntaxError's place comes first, indented.
    headline = next((line for line in summary if line[:1].strip()), type(error).__name__)
    text = "".join(traceback.format_exception(type(error), error, frames))
    if plan.slots and not plan.devices and _NEEDS_CUDA.search("".join(summary)):
        text += "This node has too few GPUs, so its ranks run on the CPU, where CUDA and NCCL cannot work.\n"
    report: dict[str, Any] = {
        "event": "failed",
        "kind": "raised",
        "message": f"raised {headline[:500]}",
        "traceback": text if len(text) < 2 * LONGEST_TEXT else f"{text[:LONGEST_TEXT]}\n...\n{text[-LONGEST_TEXT:]}",
        "exit_code": 1,
        "at": at,
        "knock_on": sum(plan.ranks) > 1 and bool(_PEER_WENT_AWAY.search("".join(summary))),
    }
    with contextlib.suppress(Exception):
        if len(pickled := values.dumps(error)) < LARGEST_EXCEPTION:
            report["exception"] = base64.b64encode(pickled).decode()
    return report
