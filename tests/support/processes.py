"""Finding the processes that a test started, and waiting for things."""

import os
import time

import psutil


def wait_for(condition, seconds=90, what=None):
    """The first true value of `condition()`. The limit only stops a hang: it is no timing target."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Still waiting after {seconds} s for {what or condition}"
        time.sleep(0.05)
    return value


def alive(pid):
    """Whether a process exists and is no zombie."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def on_each(processes, step):
    """What `step` returns for each process. Any may end after it was listed, and is then left out."""
    results = []
    for process in processes:
        try:
            results.append(step(process))
        except psutil.NoSuchProcess:
            continue
    return results


def commands_of(processes):
    """The command line of each process that has not ended, by process."""
    return dict(on_each(processes, lambda process: (process, process.cmdline())))


def having(text, processes):
    """The processes whose command line holds `text`."""
    return [process for process, command in commands_of(processes).items() if text in " ".join(command)]


def processes_under(folder):
    """Live processes whose command, working directory or environment names `folder`, and their descendants."""
    mine = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    found = set()
    for process in psutil.process_iter():
        try:
            if process.pid not in mine and _names(process, folder):
                found.update([process, *process.children(recursive=True)])
        except (psutil.Error, OSError):
            continue  # It has just ended, or is another user's.
    return [process for process in found if alive(process.pid)]


def _names(process, folder):
    texts = [process.cwd(), *process.cmdline(), *process.environ().values()]
    return any(f"{folder}/" in f"{text}/" for text in texts)


def kill_under(folder):
    """Kill the processes under `folder` all at once, as a power cut does: none may live to see another die."""
    doomed = set()
    while running := set(processes_under(folder)) - doomed:
        doomed |= running
        on_each(running, psutil.Process.suspend)
    on_each(doomed, psutil.Process.kill)
    wait_for(lambda: not any(alive(process.pid) for process in doomed), what="killed processes to end")
