"""The first thing that runs on a node: installs the node program and starts its agent.

It travels as the text of `python -c`, and speaks JSON lines on its standard streams. Its syntax is
old enough for an unfit Python to say so.
"""

import fcntl
import hashlib
import io
import json
import os
import socket
import subprocess
import sys
import time

# The path of a socket has at most 104 bytes.
MAX_FOLDER_BYTES = 80


def say(**fields: object) -> None:
    print("\ngpupool " + json.dumps(fields), flush=True)


def short_folder() -> str:
    """The user's private, writable folder on this machine whose path is short enough to hold sockets."""
    parents = ["/tmp", "/var/tmp", os.environ.get("TMPDIR", ""), os.path.expanduser("~"), "/dev/shm"]
    for parent in parents:
        folder = os.path.join(parent, f"gpupool-{os.getuid()}")
        if os.path.isabs(folder) and len(os.fsencode(folder)) <= MAX_FOLDER_BYTES and make_private(folder):
            return folder
    raise OSError("it has no folder for sockets. Make /tmp writable, or set TMPDIR there to a short path that is.")


def make_private(folder: str) -> bool:
    """Make the folder if it is missing. Returns whether it is the user's alone, and can be written."""
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        status = os.lstat(folder)
    except OSError:
        return False
    return status.st_uid == os.getuid() and not status.st_mode & 0o077 and os.access(folder, os.W_OK)


def socket_path(root: str) -> str:
    """Where the agent of `root` listens. Not under the root, whose path may be too long for a socket."""
    place = os.stat(root)
    return f"{short_folder()}/{hashlib.sha256(os.fsencode(f'{root} {place.st_dev}')).hexdigest()[:16]}"


def answers(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(path) == 0


def wait_for_setup(root: str, patient: bool) -> None:
    """A cloud node's set-up script writes `ok` or `failed` here."""
    deadline = time.monotonic() + 3600 * patient
    while not os.path.exists(root + "/setup"):
        if time.monotonic() > deadline:
            raise OSError("its set-up has not finished. See /var/log/cloud-init-output.log there.")
        time.sleep(0.5)
    with open(root + "/setup") as status:
        if status.read().strip() != "ok":
            with open(root + "/setup.log", errors="replace") as log:
                raise OSError("its set-up failed. The log ends:\n" + "".join(log.readlines()[-30:]))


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
    while not answers(path):
        if agent.poll() is not None:
            with open(root + "/agent.log", errors="replace") as text:
                raise OSError("its agent did not start:\n" + text.read()[-2000:])
        time.sleep(0.005)


def main() -> None:
    order = json.loads(sys.stdin.buffer.readline())
    if sys.version_info < (3, 10):  # noqa: UP036
        raise OSError(f"its python3 is {sys.version.split()[0]}. Put 3.10 or newer on its PATH, or set `python`.")
    root = os.path.join(os.path.expanduser("~"), order["root"])
    if order["boots"]:
        wait_for_setup(root, order["patient"])
        # NVIDIA's packages put nvcc on no PATH. Builds and jobs inherit this one.
        os.environ["PATH"] = os.environ.get("PATH", os.defpath) + ":/usr/local/cuda/bin"
    os.makedirs(root, mode=0o700, exist_ok=True)
    os.makedirs(root + "/programs", exist_ok=True)
    program, path = root + "/programs/" + order["program"], socket_path(root)
    with open(root + "/start.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not answers(path):
            if not os.path.exists(program):
                install(program)
            start_agent(root, program, path)
    say(socket=path)
    # Over SSH, this holds the connection for as long as the client lives.
    sys.stdin.buffer.read()


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        say(error=str(error))
