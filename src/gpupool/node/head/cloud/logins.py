"""How a head brings its agent to a new node: over SSH, with the bootstrap that a client uses."""

from __future__ import annotations

import functools
import json
import os
import shlex
import socket
import subprocess
import tempfile
from pathlib import Path

from gpupool.node import bootstrap
from gpupool.node.cloud_config import NODE_ROOT, NODE_USER
from gpupool.node.job.plan import PROGRAM
from gpupool.node.retire import tombstone_of
from gpupool.protocol.codec import encode
from gpupool.protocol.nodes import NodeSettings
from gpupool.util.files import write_all, zip_files

CONNECT_SECONDS = 5
_SSH_OPTIONS = {
    "BatchMode": "yes",
    "LogLevel": "ERROR",
    "IdentitiesOnly": "yes",
    "StrictHostKeyChecking": "yes",
    "GlobalKnownHostsFile": "/dev/null",
    "HostKeyAlias": "node",
    "ConnectTimeout": "20",
    "ServerAliveInterval": "5",
    "ServerAliveCountMax": "4",
}


class NoLogin(Exception):
    """The node did not let the head in, or was not the one that it launched. It may still be booting."""


class BootFailed(Exception):
    """The node let the head in, and cannot run an agent. The text goes on from the node's name."""


def ensure_key(path: Path) -> tuple[str, str]:
    """The private and the public half of the SSH key in a file, which is made if it is missing."""
    if not path.exists():
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path], check=True)
    public = subprocess.run(["ssh-keygen", "-y", "-f", path], check=True, capture_output=True, text=True).stdout
    return path.read_text(), public.strip()


def new_host_key() -> tuple[str, str]:
    """A key for the nodes of one launch."""
    with tempfile.TemporaryDirectory() as folder:
        return ensure_key(Path(folder, "key"))


@functools.cache
def _zipped(folder: Path) -> bytes:
    """A folder's files, without bytecode and the program's links to its libraries."""
    paths = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    own = [path for path in paths if not {"__pycache__", bootstrap.LINKS} & set(path.parts)]
    return zip_files({str(path): (folder / path).read_bytes() for path in own})


def _libraries() -> dict[str, Path]:
    """The folders of the libraries that this agent has, by name. Each is called NAME-VERSION-ABI."""
    folders = {link.resolve().parent for link in Path(PROGRAM, bootstrap.LINKS).iterdir()}
    return {folder.name.split("-")[0]: folder for folder in folders}


def start_agent(settings: NodeSettings, host_key: str, login_key: Path) -> None:
    """Wait for a node's set-up, and start an agent with these settings there unless one runs."""
    try:
        socket.create_connection((settings.host, 22), CONNECT_SECONDS).close()
    except OSError as error:
        raise NoLogin(f"its port 22 does not answer: {error}") from None
    with tempfile.NamedTemporaryFile("w") as known_hosts, tempfile.TemporaryFile() as errors:
        print("node", host_key, file=known_hosts, flush=True)
        options = _SSH_OPTIONS | {"UserKnownHostsFile": known_hosts.name}
        command = ["ssh", "-F", "none", "-i", str(login_key), *(f"-o{name}={value}" for name, value in options.items())]
        command += [f"{NODE_USER}@{settings.host}", shlex.join(["python3", *bootstrap.RUN_FROM_INPUT])]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors) as ssh:
            try:
                if _bootstrap(ssh, settings):
                    return
            except BrokenPipeError:
                ssh.wait()
            finally:
                ssh.kill()
        errors.seek(0)
        said = errors.read().decode(errors="replace").strip().splitlines()
    raise NoLogin(said[-1] if said else "the connection closed")


def _bootstrap(ssh: subprocess.Popen[bytes], settings: NodeSettings) -> bool:
    """Send the bootstrap what it asks for. False if the connection closes before the agent listens."""
    assert ssh.stdin and ssh.stdout
    libraries = _libraries()
    order = {
        "root": NODE_ROOT,
        "tombstone": tombstone_of(NODE_ROOT, None),
        "program": os.path.basename(PROGRAM),
        "pins": {name: folder.name.split("-")[1] for name, folder in libraries.items()},
        "adds_libraries": False,
        "is_cloud_node": True,
        "is_on_cluster": False,
        "wait_for_boot": True,
        "channels": None,
        "settings": encode(settings),
    }
    send = functools.partial(write_all, ssh.stdin.fileno())
    send(f"{json.dumps(Path(bootstrap.__file__).read_text())}\n{json.dumps(order)}\n".encode())
    for line in ssh.stdout:
        answer = json.loads(line.removeprefix(b"gpupool ")) if line.startswith(b"gpupool {") else {}
        if "socket" in answer:
            return True
        if "error" in answer:
            raise BootFailed(f"is unfit: {answer['error'].strip()}")
        if "send_library" in answer and answer["python"] != bootstrap.describe_python():
            raise BootFailed("has another Python than its head. Set `image.ubuntu` to the release that it boots")
        if answer.keys() & {"send_program", "send_library"}:
            archive = _zipped(libraries[answer["send_library"]] if "send_library" in answer else Path(PROGRAM))
            send(b"%d\n%s" % (len(archive), archive))
    return False
