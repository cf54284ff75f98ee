"""The first thing that runs on a node: installs the node program and starts its agent.

It travels as text, and speaks JSON lines on its standard streams. Over SSH, it then carries the client's
channels on them. Its syntax is old enough for an unfit Python to say so.
"""

import contextlib
import fcntl
import hashlib
import io
import json
import os
import signal
import socket
import subprocess
import sys
import time
import types

# The path of a socket has at most 104 bytes.
MAX_FOLDER_BYTES = 80
# Less than the client waits, so that it hears the cause.
START_SECONDS = 50


class Refusal(OSError):
    """An error that tells the client more than that the node is unfit: it is `retired`, or `not set up`."""

    def __init__(self, text: str, kind: str) -> None:
        super().__init__(text)
        self.kind = kind


def say(**fields: object) -> None:
    # In one write, so that nothing that the login prints can come between.
    sys.stdout.write("\ngpupool " + json.dumps(fields) + "\n")
    sys.stdout.flush()


def folders() -> "list[str]":
    """Where the user's sockets may lie, the best place first."""
    parents = ["/tmp", "/var/tmp", os.environ.get("TMPDIR", ""), os.path.expanduser("~"), "/dev/shm"]
    paths = [os.path.join(parent, f"gpupool-{os.getuid()}") for parent in parents]
    return [path for path in paths if os.path.isabs(path) and len(os.fsencode(path)) <= MAX_FOLDER_BYTES]


def is_private(folder: str) -> bool:
    try:
        status = os.lstat(folder)
    except OSError:
        return False
    return status.st_uid == os.getuid() and not status.st_mode & 0o077


def short_folder() -> str:
    """The user's private, writable folder on this machine whose path is short enough to hold sockets."""
    for folder in folders():
        with contextlib.suppress(OSError):
            os.mkdir(folder, 0o700)
        if is_private(folder) and os.access(folder, os.W_OK):
            return folder
    raise OSError("it has no folder for sockets. Make /tmp writable, or set TMPDIR there to a short path that is.")


def socket_path(root: str) -> str:
    """Where the agent of `root` listens, or is to. Not under the root, whose path may be too long for a socket."""
    name = hashlib.sha256(os.fsencode(f"{root} {os.stat(root).st_dev}")).hexdigest()[:16]
    # The best folder may have been another when the agent started.
    for folder in folders():
        if is_private(folder) and answers(f"{folder}/{name}"):
            return f"{folder}/{name}"
    return f"{short_folder()}/{name}"


def answers(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(path) == 0


def wait_for_setup(root: str, patient: bool) -> None:
    """A cloud node's set-up script writes `ok` or `failed` here."""
    deadline = time.monotonic() + 3600 * patient
    while not os.path.exists(root + "/setup"):
        if time.monotonic() > deadline:
            raise Refusal("its set-up has not finished. See /var/log/cloud-init-output.log there.", "not set up")
        say(waiting=True)
        time.sleep(0.5)
    with open(root + "/setup") as status:
        if status.read().strip() != "ok":
            with open(root + "/setup.log", errors="replace") as log:
                raise Refusal("its set-up failed. The log ends:\n" + "".join(log.readlines()[-30:]), "not set up")


def install(program: str) -> None:
    import tempfile
    import zipfile

    say(send=True)
    archive = sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))
    draft = tempfile.mkdtemp(dir=os.path.dirname(program))
    zipfile.ZipFile(io.BytesIO(archive)).extractall(draft)
    os.rename(draft, program)


def start_agent(root: str, program: str, path: str) -> None:
    code = "import sys; sys.path[0] = sys.argv[1]; from gpupool.node.agent import main; main(*sys.argv[2:])"
    with open(root + "/agent.log", "ab") as log:
        command = [sys.executable, "-E", "-S", "-c", code, program, root, path]
        agent = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=root, start_new_session=True
        )
    try:
        while not answers(path):
            if agent.poll() is not None:
                with open(root + "/agent.log", errors="replace") as text:
                    raise OSError("its agent did not start:\n" + text.read()[-2000:])
            time.sleep(0.005)
    except OSError:
        agent.kill()
        raise


def refuse_if_retired(root: str, tombstone: str) -> None:
    """A client that attached before `down` must not start an agent that no stack knows of."""
    if os.path.exists(os.path.join(os.path.expanduser("~"), tombstone)):
        # `down` may have been at work just as this process made the folders.
        with contextlib.suppress(OSError):
            if os.listdir(root) == ["start.lock"]:
                os.unlink(root + "/start.lock")
            os.rmdir(root)
            os.rmdir(os.path.dirname(root))
        raise Refusal("was removed by `down` or `up`.", "retired")


def give_up(*_: object) -> None:
    raise OSError(f"its agent did not start in {START_SECONDS} s. Check its load and its disk, and see its agent.log.")


def main() -> None:
    order = json.loads(sys.stdin.buffer.readline())
    if sys.version_info < (3, 10):  # noqa: UP036
        raise OSError(f"its python3 is {sys.version.split()[0]}. Put 3.10 or newer on its PATH, or set `python`.")
    root = os.path.join(os.path.expanduser("~"), order["root"])
    # The client's limit for a login stops here.
    say(started=True)
    if order["boots"]:
        wait_for_setup(root, order["patient"])
        # NVIDIA's packages put nvcc on no PATH. Builds and jobs inherit this one.
        os.environ["PATH"] = os.environ.get("PATH", os.defpath) + ":/usr/local/cuda/bin"
    # A disk that hangs, or a client that vanishes while it sends the program, must not keep the lock for ever.
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(START_SECONDS)
    refuse_if_retired(root, order["tombstone"])
    os.makedirs(root, mode=0o700, exist_ok=True)
    program = root + "/programs/" + order["program"]
    with open(root + "/start.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        refuse_if_retired(root, order["tombstone"])
        os.makedirs(root + "/programs", exist_ok=True)
        path = socket_path(root)
        if not answers(path):
            if not os.path.exists(program):
                install(program)
            start_agent(root, program, path)
    signal.alarm(0)
    say(socket=path, shell=os.environ.get("SHELL", "sh"))
    if "channels" in order:
        channels = types.ModuleType("channels")
        exec(order["channels"], vars(channels))
        channels.serve(path, order["body_size"])


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        say(error=str(error), kind=getattr(error, "kind", None))
