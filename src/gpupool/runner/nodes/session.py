"""A Python program that runs on a node, over SSH or on this machine, and talks on its standard streams."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from gpupool.node.bootstrap import RUN_FROM_INPUT
from gpupool.protocol.inventory import Node, Pool
from gpupool.runner.nodes.ssh import explain, quote, ssh_command
from gpupool.util import forks
from gpupool.util.log import ignoring
from gpupool.util.proxy import exempt_loopback
from gpupool.util.shell import setup_script

log = logging.getLogger(__name__)

Answer = dict[str, Any]
"""A JSON object from the program. Its keys are that program's own, so whoever sent the program gives it a type."""

LOGIN_SECONDS = 60
TRIES = 3
_LONGEST_ANSWER = 1 << 20
_PIECE = 1 << 18

# On a cluster, Python and the scheduler's commands may come from modules, which only a login shell can load.
_IN_BASH = ["bash", "-l", "-c", 'IFS= read -r -d "" script && eval "$script"']

# A local agent outlives its client and serves others, so it inherits the machine's settings and no secrets.
_INHERITED = re.compile(
    r"(PATH|HOME|USER|LOGNAME|SHELL|LANG|TZ|TMPDIR|LD_LIBRARY_PATH|HF_HOME|TORCH_HOME|DOCKER_HOST|DO_NOT_TRACK)$"
    r"|SLURM_CONF|(LC|XDG|CUDA|SSL_CERT|CONTAINERS|SBATCH)_|\w+_CA_BUNDLE$|(?i:(https?|no)_proxy$)"
)


class NoAnswer(Exception):
    """The program did not start, has ended or has fallen silent. The text has the cause and the remedy."""

    def __init__(self, text: str, dropped: bool = False) -> None:
        super().__init__(text)
        self.dropped = dropped
        """The connection was accepted and then closed, as a busy sshd does to some. Another try may get in."""


class NodeSession:
    """Runs `code` on a node. It answers with lines of `gpupool ` and a JSON object, among whatever a login prints."""

    def __init__(self, pool: Pool, node: Node, code: str, client_key: str = "") -> None:
        self._unread = b""
        self._answered = False
        self._keys = tempfile.TemporaryDirectory(prefix="gp-") if node.host_key else None
        in_bash = pool.kind.is_cluster
        if node.host:
            keys = (client_key, Path(self._keys.name)) if self._keys else None
            command = ssh_command(pool, node, " ".join(map(quote, _IN_BASH)) if in_bash else _python_line(pool), keys)
            env = None
        else:
            command = _IN_BASH if in_bash else [sys.executable, *RUN_FROM_INPUT]
            env = {name: value for name, value in os.environ.items() if _INHERITED.match(name)}
            exempt_loopback(env)
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        with forks.NO_FORK:
            # A socket and not pipes, because waits on it can have a limit.
            self.stream, theirs = socket.socketpair()
            forks.watch(self)
            with theirs:
                # In its own session, so that Ctrl-C leaves it there to cancel the job through.
                end = theirs.fileno()
                self._process = subprocess.Popen(
                    command, stdin=end, stdout=end, stderr=self._errors, env=env, start_new_session=True
                )
            self._end = weakref.finalize(self, _end, self._process, self.stream, self._errors)
        if in_bash:
            python = _python_line(pool) if node.host else shlex.join([sys.executable, *RUN_FROM_INPUT])
            self.send(f"{setup_script(pool.setup)}exec {python}\0".encode())
        self.send_line(code)

    def close(self) -> None:
        """End the program, and remove the keys that ssh was given."""
        self._remove_keys()
        self._end()

    def _remove_keys(self) -> None:
        if self._keys:
            self._keys.cleanup()

    def after_fork(self) -> None:
        """Leave the program to the parent."""
        self._end.detach()
        self.stream.close()

    def send_line(self, value: object) -> None:
        """Send a value as one line of JSON."""
        self.send(json.dumps(value).encode() + b"\n")

    def send(self, data: bytes) -> None:
        """Write to the program's input."""
        self.stream.settimeout(LOGIN_SECONDS)
        # `receive` says why it failed.
        with ignoring("writing to a node", OSError):
            # The limit is for each piece, so a slow line may take as long as it needs.
            for start in range(0, len(data), _PIECE):
                self.stream.sendall(data[start : start + _PIECE])

    def receive(self, seconds: float | None = None) -> Answer:
        """The program's next answer, within `seconds` or else the time that a login may take."""
        seconds = seconds or LOGIN_SECONDS
        deadline = time.monotonic() + seconds
        while True:
            line, newline, rest = self._unread.partition(b"\n")
            if not newline:
                self._unread = line[-_LONGEST_ANSWER:] + self._read(deadline, seconds)
                continue
            self._unread = rest
            if line.startswith(b"gpupool {"):
                with ignoring("reading a line that only looks like an answer", ValueError):
                    answer: Answer = json.loads(line.removeprefix(b"gpupool "))
                    self._answered = True
                    self._remove_keys()
                    return answer

    def _read(self, deadline: float, seconds: float) -> bytes:
        while (left := deadline - time.monotonic()) > 0:
            self.stream.settimeout(min(left, 1))
            try:
                data = self.stream.recv(1 << 16)
            except TimeoutError:
                # What ssh started, such as a proxy, can hold the stream open after ssh has ended.
                if self._process.poll() is None:
                    continue
                data = b""
            except OSError as error:
                log.debug("A node's session broke off: %s", error)
                data = b""
            if not data:
                raise self._why_ended()
            return data
        raise NoAnswer(
            f"it gave no answer in {seconds:g} s. Check that `ssh` runs a command there, "
            "and that neither its login files nor its home folder hang."
        )

    def _why_ended(self) -> NoAnswer:
        with ignoring("waiting for ssh to exit", subprocess.TimeoutExpired):
            self._process.wait(5)
        self._errors.seek(0)
        said = self._errors.read().decode(errors="replace")
        cut = re.search(r"Connection (closed|reset)|closed by remote host|\A\s*\Z", said)
        return NoAnswer(explain(said), dropped=self._answered or bool(cut))


def run_session(
    pool: Pool, node: Node, code: str, order: object, waits: Sequence[float | None] = (None,), client_key: str = ""
) -> Answer:
    """Run `code` on a node, send it `order`, and return its last answer. A dropped connection starts it again.

    `waits` has the seconds that each of its answers may take. None is the time that a login may take.
    """
    tries_left = TRIES
    while True:
        tries_left -= 1
        try:
            with contextlib.closing(NodeSession(pool, node, code, client_key)) as session:
                session.send_line(order)
                answers = [session.receive(seconds) for seconds in waits]
                return answers[-1]
        except NoAnswer as error:
            if not (error.dropped and tries_left):
                raise
            log.info("Node %s dropped the connection, so it is tried again: %s", node.name, error)


def _python_line(pool: Pool) -> str:
    python = pool.python or "python3"
    program = f'"$HOME"/{quote(python[2:])}' if python.startswith("~/") else quote(python)
    return " ".join([program, *map(quote, RUN_FROM_INPUT)])


def _end(process: subprocess.Popen[bytes], stream: socket.socket, errors: IO[bytes]) -> None:
    # Closing alone would not wake a thread that reads it.
    with ignoring("shutting down a session", OSError):
        stream.shutdown(socket.SHUT_RDWR)
    process.terminate()
    try:
        process.wait(5)
    except subprocess.TimeoutExpired:
        log.debug("A session's process ignored SIGTERM, and is killed")
        process.kill()
    stream.close()
    errors.close()
