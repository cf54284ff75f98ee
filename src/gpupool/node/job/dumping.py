"""Has a rank's processes dump their stacks through `instruments`, and reads what faulthandler writes."""

from __future__ import annotations

import os
import re
import signal
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from gpupool.node.job import instruments, processes
from gpupool.node.job.plan import PROGRAM, LaunchPlan
from gpupool.node.job.progress import ProgressWatch, is_stopped, processes_of_rank
from gpupool.protocol.dumps import Activity, Frame, RankDump, RankProgress, Thread, own_line
from gpupool.util.files import is_installed
from gpupool.util.log import ignoring
from gpupool.util.polling import holds_within

if TYPE_CHECKING:
    import psutil

# A process that takes longer to answer is in C code.
ANSWER_SECONDS = 0.5
FORCED_ANSWER_SECONDS = 2
PAUSE_SECONDS = 0.001
MOST_PROCESSES = 64
"""Of one rank."""

_CALL = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_GPUPOOL = f"{PROGRAM}/gpupool/node/"


def dump_ranks(
    plan: LaunchPlan, watch: ProgressWatch, pids: Mapping[int, int], over: Mapping[int, Activity]
) -> list[RankDump]:
    """Where each of a node's ranks is. They go on as they were. Both mappings go by local rank."""

    def dump(local: int) -> RankDump:
        family = processes_of_rank(local, pids, over)
        progress = watch.of_rank(local, family, over)
        with ignoring("dumping a rank", OSError):
            return _dump_rank(plan, local, progress, family)
        return RankDump(progress)

    with ThreadPoolExecutor(plan.local_ranks) as threads:
        return list(threads.map(dump, range(plan.local_ranks)))


def _dump_rank(plan: LaunchPlan, local: int, progress: RankProgress, family: list[psutil.Process]) -> RankDump:
    prefix = plan.rank_prefix(local)
    forced = Path(instruments.forced_dump_path(prefix))
    family = [process for process in family if _holds(process, forced)][:MOST_PROCESSES]
    texts = dict.fromkeys((process.pid for process in family), "")
    stopped = [process.pid for process in family if is_stopped(process)]
    texts |= _ask(prefix, [pid for pid in texts if pid not in stopped], are_stopped=False)
    if stopped:
        # They have to run for a moment, which may free the other ranks. So those are dumped first.
        time.sleep(2 * ANSWER_SECONDS)
        texts |= _ask(prefix, stopped, are_stopped=True)
    found = [threads for text in texts.values() if (threads := read_threads(text, plan.cwd))]
    # The first process only waits if the job is a program, such as `python train.py`.
    in_own_code = [threads for threads in found if own_line(threads[0])]
    threads, *others = in_own_code or found[-1:] or [[]]
    # An idle forked worker shows the line at which its parent made it, and so tells nothing.
    children = [each[0] for each in others if own_line(each[0]) not in threads[0]]
    return RankDump(progress, threads, children)


def _holds(process: psutil.Process, path: Path) -> bool:
    with ignoring("listing the files of a process", Exception):
        return os.path.realpath(path) in (file.path for file in process.open_files())
    return False


def _ask(prefix: str, pids: list[int], are_stopped: bool) -> dict[int, str]:
    """What each of these processes dumps."""
    paths = {pid: Path(instruments.dump_path(prefix, pid)) for pid in pids}
    for path in paths.values():
        path.unlink(missing_ok=True)
    processes.send_signal(pids, instruments.DUMP_SIGNAL)
    try:
        processes.send_signal(pids if are_stopped else [], signal.SIGCONT)
        holds_within(ANSWER_SECONDS, lambda: all(path.exists() for path in paths.values()), PAUSE_SECONDS)
        return {pid: path.read_text("ascii") if path.exists() else _force(prefix, pid) for pid, path in paths.items()}
    finally:
        processes.send_signal(pids if are_stopped else [], signal.SIGSTOP)


def _force(prefix: str, pid: int) -> str:
    with open(instruments.forced_dump_path(prefix), encoding="ascii") as file:
        start = file.seek(0, os.SEEK_END)
        processes.send_signal([pid], instruments.FORCED_DUMP_SIGNAL)
        holds_within(FORCED_ANSWER_SECONDS, lambda: os.fstat(file.fileno()).st_size > start, PAUSE_SECONDS)
        text = ""
        # It comes in many small writes.
        while more := file.read():
            text += more
            time.sleep(0.05)
        return text


def read_threads(text: str, cwd: str) -> list[Thread]:
    """The threads in one dump of faulthandler's, the one that made it first, without gpupool's own calls."""
    blocks = sorted(text.split("\n\n"), key=lambda block: not block.startswith("Current thread"))
    threads = [_read_thread(block, cwd) for block in blocks]
    return [thread for thread in threads if thread]


def _read_thread(block: str, cwd: str) -> Thread:
    thread: Thread = []
    for escaped_file, line, escaped_function in _CALL.findall(block):
        file, function = _unescaped(escaped_file), _unescaped(escaped_function)
        if file.startswith(_GPUPOOL) and function == "dump":
            continue
        if file.startswith(_GPUPOOL):
            break  # from here on it is the launcher
        is_own = not (is_installed(file) or file.startswith("<frozen"))
        thread.append(Frame(_shortened(file, cwd), int(line), function, is_own))
    return thread


def _unescaped(text: str) -> str:
    return text.encode().decode("unicode_escape", errors="replace")


def _shortened(file: str, cwd: str) -> str:
    """A file's name without the folders that differ from node to node."""
    for folder in ("/site-packages/", "/dist-packages/", f"{os.path.dirname(os.__file__)}/"):
        if folder in file:
            return file.rpartition(folder)[2]
    return file.removeprefix(f"{cwd}/")
