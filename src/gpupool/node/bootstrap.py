"""The first thing that runs on a node: installs the node program and its libraries, and starts the agent.

It travels as text, and speaks JSON lines on its standard streams: `runner.nodes.connection` has their types. Over SSH,
it then carries the client's channels on them. Its syntax is old enough for an unfit Python to say so.
"""

import contextlib
import fcntl
import hashlib
import importlib.machinery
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
# The client may have to download a library first, and shares its line among all of a pool's nodes.
LIBRARY_SECONDS = 600
# The program's folder of links to its libraries. `gpupool.node.libraries` has this name too.
LINKS = "agent-libraries"
# Python's arguments, for a program that comes as the first line of the input, so that no login shell has to read it.
# Some programs that a login runs leave the streams non-blocking.
RUN_FROM_INPUT = [
    *("-I", "-S", "-c"),
    "import json, os, sys; os.set_blocking(0, True); os.set_blocking(1, True); "
    "exec(json.loads(sys.stdin.buffer.readline()))",
]


class NotInService(OSError):
    """An error that tells the client more than that the node is unfit: it is `retired`, or `not set up`."""

    def __init__(self, text: str, kind: str) -> None:
        super().__init__(text)
        self.kind = kind


def say(**fields: object) -> None:
    """Send the client one answer."""
    # In one write, so that nothing that the login prints can come between.
    sys.stdout.write("\ngpupool " + json.dumps(fields) + "\n")
    sys.stdout.flush()


def socket_folders() -> "list[str]":
    """Where the user's sockets may lie, the best place first."""
    parents = ["/tmp", "/var/tmp", os.environ.get("TMPDIR", ""), os.path.expanduser("~"), "/dev/shm"]
    paths = [os.path.join(parent, f"gpupool-{os.getuid()}") for parent in parents]
    return [path for path in paths if os.path.isabs(path) and len(os.fsencode(path)) <= MAX_FOLDER_BYTES]


def is_private(folder: str) -> bool:
    """Whether a folder is this user's, and closed to all others."""
    try:
        status = os.lstat(folder)
    except OSError:
        return False
    return status.st_uid == os.getuid() and not status.st_mode & 0o077


def short_folder() -> str:
    """The user's private, writable folder on this machine whose path is short enough to hold sockets."""
    for folder in socket_folders():
        with contextlib.suppress(OSError):
            os.mkdir(folder, 0o700)
        if is_private(folder) and os.access(folder, os.W_OK):
            return folder
    raise OSError("it has no folder for sockets. Make /tmp writable, or set TMPDIR there to a short path that is.")


def socket_path(root: str) -> str:
    """Where the agent of `root` listens, or is to. Not under the root, whose path may be too long for a socket."""
    name = hashlib.sha256(os.fsencode(f"{root} {os.stat(root).st_dev}")).hexdigest()[:16]
    # The best folder may have been another when the agent started.
    for folder in socket_folders():
        if is_private(folder) and answers(f"{folder}/{name}"):
            return f"{folder}/{name}"
    return f"{short_folder()}/{name}"


def answers(path: str) -> bool:
    """Whether something listens at this Unix socket."""
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(path) == 0


def wait_for_setup(root: str, wait_for_boot: bool) -> None:
    """Return once a cloud node's set-up script has written `ok`, and raise if it has not or wrote `failed`."""
    deadline = time.monotonic() + (3600 if wait_for_boot else 0)
    while not os.path.exists(root + "/setup"):
        if time.monotonic() > deadline:
            raise NotInService("its set-up has not finished. See /var/log/cloud-init-output.log there.", "not set up")
        say(waiting=True)
        time.sleep(0.5)
    with open(root + "/setup") as status:
        if status.read().strip() == "ok":
            return
    with open(root + "/setup.log", errors="replace") as log:
        raise NotInService("its set-up failed. The log ends:\n" + "".join(log.readlines()[-30:]), "not set up")


def receive_folder(folder: str) -> None:
    """Unpack the zip file that the client sends after a line with its size. The folder appears whole or not at all."""
    import tempfile
    import zipfile

    size = int(sys.stdin.buffer.readline() or 0)
    archive = sys.stdin.buffer.read(size)
    if not size or len(archive) < size:
        raise OSError("the client left while it sent the program.")
    os.makedirs(os.path.dirname(folder), exist_ok=True)
    draft = tempfile.mkdtemp(dir=os.path.dirname(folder))
    zipfile.ZipFile(io.BytesIO(archive)).extractall(draft)
    os.rename(draft, folder)


def describe_python() -> "dict[str, object]":
    """What the client must know to choose wheels for this interpreter."""
    import platform

    if sys.platform == "darwin":
        system, version = "macos", platform.mac_ver()[0]
    else:
        library, version = platform.libc_ver()
        system = "manylinux" if library == "glibc" else "musllinux"
    return {
        "minor": sys.version_info[1],
        "abi_flags": sys.abiflags,
        "machine": platform.machine(),
        "system": system,
        "system_version": ".".join(version.split(".")[:2]),
    }


def library_folder(root: str, name: str, version: str) -> str:
    """Where a library lies: apart from the programs, so that a new program finds it there."""
    # Such as `cpython-312-x86_64-linux-gnu`: a host's Python may be upgraded.
    abi = importlib.machinery.EXTENSION_SUFFIXES[0].split(".")[1]
    return f"{root}/libraries/{name}-{version}-{abi}"


def link_library(root: str, program: str, name: str, version: str) -> None:
    """Give the program a library, which the client is asked for if the node lacks it."""
    folder = library_folder(root, name, version)
    if not os.path.exists(folder):
        limit_time(LIBRARY_SECONDS, f"{name} did not arrive in {LIBRARY_SECONDS} s. Check the connection to it.")
        say(send_library=name, python=describe_python())
        receive_folder(folder)
        limit_start()
    links = f"{program}/{LINKS}"
    os.makedirs(links, exist_ok=True)
    for entry in os.listdir(folder):
        # Relative, so that it also holds where the node's folder is seen under another path.
        ensure_link(f"{links}/{entry}", os.path.relpath(f"{folder}/{entry}", links))


def ensure_link(link: str, target: str) -> None:
    """Make a symbolic link, unless it is there: an agent must also start on a full disk."""
    if os.path.islink(link):
        if os.readlink(link) == target:
            return
        os.unlink(link)
    os.symlink(target, link)


def agent_command(program: str, module: str, *arguments: str) -> "list[str]":
    """The command that calls `main` in a module of the program, with nothing else on its path but its libraries."""
    code = f"import sys; sys.path[0] = sys.argv[1]; sys.path.append(sys.argv[1] + '/{LINKS}'); "
    code += f"from {module} import main; main(*sys.argv[2:])"
    return [sys.executable, "-E", "-S", "-c", code, program, *arguments]


def start_agent(root: str, program: str, path: str) -> None:
    """Start the agent, and wait until it listens at `path`. Its command line is all that a restart needs."""
    with open(root + "/agent.log", "ab") as log:
        command = agent_command(program, "gpupool.node.agent", root, path)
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


def ensure_agent(root: str, program: str, pins: "dict[str, str]", adds_libraries: bool) -> str:
    """Install what is missing and start an agent, unless one runs. Returns the path of its socket."""
    path = socket_path(root)
    is_running = answers(path)
    if is_running and not adds_libraries:
        return path
    if not os.path.exists(program):
        say(send_program=True)
        receive_folder(program)
    for name, version in pins.items():
        link_library(root, program, name, version)
    if not is_running:
        start_agent(root, program, path)
    return path


def store_settings(root: str, settings: object) -> None:
    """Write a node's settings, whole or not at all. They hold the stack's link key."""
    with open(os.open(root + "/settings.draft", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as draft:
        json.dump(settings, draft)
    os.rename(root + "/settings.draft", root + "/settings.json")


def close_to_others(root: str) -> None:
    """Make the `.gpupool` above a node's folder private. Whoever could change or replace it could run code as us."""
    import grp
    import pwd
    import stat

    own = os.path.normpath(root + "/../../..")
    parent = os.path.dirname(own)
    os.makedirs(parent, mode=0o700, exist_ok=True)
    status = os.stat(parent)
    writers = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    with contextlib.suppress(KeyError):
        if grp.getgrgid(status.st_gid).gr_name == pwd.getpwuid(os.getuid()).pw_name:
            writers &= ~stat.S_IWGRP  # the group is the user's own
    if writers and not status.st_mode & stat.S_ISVTX:
        raise OSError(f"other users can write to {parent}. Run `chmod go-w` on it, or set the pool's `folder`.")
    with contextlib.suppress(FileExistsError):
        os.mkdir(own, 0o700)
    if {os.lstat(own).st_uid, os.stat(own).st_uid} != {os.getuid()}:
        raise OSError(f"{own} is another user's. Set the pool's `folder` to one of your own.")
    if os.stat(own).st_mode & 0o077:
        os.chmod(own, 0o700)


def refuse_if_retired(root: str, tombstone: str) -> None:
    """Keep a client that attached before `down` from starting an agent that no stack knows of."""
    if os.path.exists(os.path.join(os.path.expanduser("~"), tombstone)):
        # `down` may have been at work just as this process made the folders.
        with contextlib.suppress(OSError):
            if os.listdir(root) == ["start.lock"]:
                os.unlink(root + "/start.lock")
            os.rmdir(root)
            os.rmdir(os.path.dirname(root))
        raise NotInService("was removed by `down` or `up`.", "retired")


def limit_time(seconds: int, problem: str) -> None:
    """Raise OSError in whatever runs after this long. It replaces the earlier limit."""

    def give_up(*_: object) -> None:
        raise OSError(problem)

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)


def limit_start() -> None:
    """Limit the agent's start: a disk that hangs, or a client that vanishes, must not keep the lock for ever."""
    problem = f"its agent did not start in {START_SECONDS} s. Check its load and its disk, and see its agent.log."
    limit_time(START_SECONDS, problem)


def main() -> None:
    """Carry out the client's order."""
    order = json.loads(sys.stdin.buffer.readline())
    if sys.version_info < (3, 10):  # noqa: UP036
        raise OSError(f"its python3 is {sys.version.split()[0]}. Put 3.10 or newer on its PATH, or set `python`.")
    root = os.path.join(os.path.expanduser("~"), order["root"])
    # The client's limit for a login stops here.
    say(started=True)
    if order["is_cloud_node"]:
        wait_for_setup(root, order["wait_for_boot"])
        # NVIDIA's packages put nvcc on no PATH. Builds and jobs inherit this one.
        os.environ["PATH"] = os.environ.get("PATH", os.defpath) + ":/usr/local/cuda/bin"
    limit_start()
    if order["is_on_cluster"]:
        close_to_others(root)
    refuse_if_retired(root, order["tombstone"])
    os.makedirs(root, mode=0o700, exist_ok=True)
    with open(root + "/start.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        refuse_if_retired(root, order["tombstone"])
        # A head sends a node that it has launched its settings, since no client will.
        if order.get("settings") and not os.path.exists(root + "/settings.json"):
            store_settings(root, order["settings"])
        path = ensure_agent(root, root + "/programs/" + order["program"], order["pins"], order["adds_libraries"])
    signal.alarm(0)
    # Any are missing only under an agent of another release, which the client must not stop unless it has them.
    lacks = [name for name, version in order["pins"].items() if not os.path.exists(library_folder(root, name, version))]
    say(socket=path, shell=os.environ.get("SHELL", "sh"), lacks=lacks, python=describe_python() if lacks else None)
    if order["channels"]:
        channels = types.ModuleType("channels")
        exec(order["channels"], vars(channels))
        channels.serve(path, order["body_size"])


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        say(error=str(error), kind=getattr(error, "kind", None))
