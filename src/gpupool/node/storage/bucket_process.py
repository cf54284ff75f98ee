"""The process in which a bucket's requests are made, as its caller sees it.

obstore's threads do not survive a fork: a child that uses it hangs, and can crash its parent. It also takes over 10 MB,
and cannot be interrupted. So neither the user's program nor the agent loads it. They start this process when they
need a bucket, and end it when they have not for a while.
"""

from __future__ import annotations

import json
import logging
import os
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal, NamedTuple

from gpupool.node.storage.store import Denied, StoreError
from gpupool.util import forks
from gpupool.util.log import ignoring
from gpupool.util.proxy import exempt_loopback

log = logging.getLogger(__name__)

# Longer than the pause between two saves of a running job.
IDLE_SECONDS = 20
_START = "import sys; sys.path[:] = sys.argv[2:]; from gpupool.node.storage.object_store import main; main(sys.argv[1])"

AccessKeys = dict[str, str]
"""For S3: `AccessKeyId`, `SecretAccessKey` and perhaps `Token`. For Cloud Storage: `Token`. Or none."""
UNCHECKED = "unchecked "
Action = Literal["get", "read", "put", "list", "delete", "let_expire"]


def is_usable_key(key: str) -> bool:
    """Whether obstore takes a key: it is UTF-8 with no control character, and no part is empty, `.` or `..`."""
    # Surrogates stand for bytes that are not UTF-8.
    return not re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", key) and {"", ".", ".."}.isdisjoint(key.split("/"))


class BucketError(StoreError):
    """A bucket refused a request, or could not be reached."""


class BucketDenied(BucketError, Denied):
    """The bucket refuses these keys, or does not exist."""


class NoSuchObject(BucketError):
    """The bucket has no object of that key."""


class BucketObject(NamedTuple):
    """One entry of a listing."""

    key: str
    size: int
    modified: int
    """In nanoseconds."""
    version: str
    """Its ETag. Where the listing gives none, it is made from the other fields and starts with `UNCHECKED`."""


@dataclass(frozen=True)
class BucketEndpoint:
    """Where a bucket is, and how it is reached from here."""

    url: str
    scheme: str
    name: str
    region: str | None
    endpoint: str
    certificates: list[str]
    """Files of authorities to trust, beside the system's."""


@dataclass(frozen=True)
class BucketRequest:
    """The first message of a call. An upload's `UploadPiece`s follow it."""

    action: Action
    key: str
    """The whole key, or for `list` the start of the keys."""
    access: AccessKeys
    size: int = 0
    """Of an upload, or of what to `read`."""
    offset: int = 0
    content: bytes | None = None
    """All of a small upload. No piece follows it."""


@dataclass(frozen=True)
class UploadPiece:
    """The next bytes of an upload, with fresh keys, since it may outlast the first ones. An empty one commits it."""

    data: bytes
    access: AccessKeys


@dataclass(frozen=True)
class BucketReply:
    """The next part of an answer. None follows the last one, and a BucketError takes its place in a failure."""

    data: bytes = b""
    objects: tuple[BucketObject, ...] = ()
    version: str = ""
    """Of the object that was read or written."""


class BucketProcess:
    """Makes calls in the bucket's process, each on a socket of its own. Threads may share it."""

    def __init__(self, address: BucketEndpoint) -> None:
        self._address = address
        self._child: _Child | None = None
        self._lock = forks.Lock()
        forks.watch(self)

    def after_fork(self) -> None:
        """Leave the process to the parent. The next call starts another."""
        if self._child:
            self._child.control.close()
        self._child = None

    def call(self, request: BucketRequest, pieces: Iterable[UploadPiece] = ()) -> Iterator[BucketReply]:
        """Make a request, and yield its replies. If `pieces` raises, the upload is given up."""
        child, stream = self._open()
        try:
            with stream, Connection(os.dup(stream.fileno())) as connection:
                try:
                    yield from self._converse(connection, request, pieces)
                finally:
                    # Closing is not enough if this process has forked meanwhile.
                    with ignoring("ending a call to the bucket's process", OSError):
                        stream.shutdown(socket.SHUT_RDWR)
        finally:
            child.leave()

    def _open(self) -> tuple[_Child, socket.socket]:
        with self._lock:
            if self._child and self._child.enter():
                # A killed process closes its sockets before its exit shows. It has had no part of this request.
                with ignoring("reaching the bucket's process", OSError):
                    return self._child, self._child.connect()
            try:
                self._child = _Child(self._address)
                return self._child, self._child.connect()
            except OSError as error:
                raise BucketError(f"the process for {self._address.url} could not be started: {error}") from None

    def _converse(
        self, connection: Connection, request: BucketRequest, pieces: Iterable[UploadPiece]
    ) -> Iterator[BucketReply]:
        if _send(connection, request):
            for piece in pieces:
                if not _send(connection, piece):
                    break
        while True:
            try:
                reply: BucketReply | BucketError | None = connection.recv()
            except (EOFError, OSError):
                raise BucketError(f"the process for {self._address.url} ended in the middle of a request") from None
            if reply is None:
                return
            if isinstance(reply, BucketError):
                raise reply
            yield reply


def _send(connection: Connection, message: BucketRequest | UploadPiece) -> bool:
    """Whether the process still listens. If not, its reply says why."""
    try:
        connection.send(message)
    except ConnectionError:
        return False
    return True


class _Child:
    """One run of the process, which starts with a call under way. It ends when its `control` socket closes."""

    def __init__(self, address: BucketEndpoint) -> None:
        log.debug("Starting the process for %s", address.url)
        path = [*sys.path, str(Path(__file__).parents[3])]
        command = [sys.executable, "-S", "-c", _START, json.dumps(asdict(address)), *path]
        with forks.NO_FORK:
            self.control, theirs = _socket_pair()
            with theirs:
                # In its own session, so that Ctrl-C leaves it there for what the client does next.
                self._process = subprocess.Popen(
                    command,
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    env=_environment(),
                    start_new_session=True,
                )
        self._calls = 1
        self._last_used = time.monotonic()
        self._is_over = False
        self._lock = threading.Lock()
        threading.Thread(target=self._end_when_idle, daemon=True).start()

    def enter(self) -> bool:
        """Count a new call. False if the process has ended, and takes none."""
        with self._lock:
            if self._is_over or self._process.poll() is not None:
                return False
            self._calls += 1
            return True

    def leave(self) -> None:
        """Count a call as over."""
        with self._lock:
            self._calls -= 1
            self._last_used = time.monotonic()

    def connect(self) -> socket.socket:
        """A new socket to the process, for the call that has just entered."""
        try:
            ours, theirs = _socket_pair()
            with theirs:
                socket.send_fds(self.control, [b"."], [theirs.fileno()])
                # macOS can lose a descriptor that is closed before it has arrived.
                if not self.control.recv(1):
                    raise ConnectionError(f"it exited with status {self._process.wait()}")
        except BaseException:
            self.leave()
            raise
        return ours

    def _end_when_idle(self) -> None:
        while not self._is_over:
            time.sleep(IDLE_SECONDS / 10)
            with self._lock:
                self._is_over = not self._calls and time.monotonic() - self._last_used >= IDLE_SECONDS
        self.control.close()
        self._process.wait()


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    """Two joined sockets that block, whatever default timeout the user's program has set."""
    ours, theirs = socket.socketpair()
    ours.setblocking(True)
    theirs.setblocking(True)
    return ours, theirs


def _environment() -> dict[str, str]:
    """The process's variables: our proxies and certificates, and nothing by which obstore finds a login of its own."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "GOOGLE_"))}
    env["HOME"] = os.devnull
    exempt_loopback(env)
    return env
