"""The process in which a bucket's requests are made, as its caller sees it.

obstore's threads do not survive a fork: a child that uses it hangs, and can crash its parent. It also takes over 10 MB,
and cannot be interrupted. So neither the user's program nor the agent loads it. They start this process when they
need a bucket, and end it when they have not for a while.
"""

from __future__ import annotations

import json
import logging
import os
import pickle
import re
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Generic, Literal, NamedTuple, TypeVar

from gpupool.node.storage.store import Denied, StoreError
from gpupool.util import forks
from gpupool.util.log import ignoring
from gpupool.util.proxy import exempt_loopback

log = logging.getLogger(__name__)

T = TypeVar("T")

# Longer than the pause between two saves of a running job.
IDLE_SECONDS = 20
_START = "import sys; sys.path[:] = sys.argv[2:]; from gpupool.node.storage.object_store import main; main(sys.argv[1])"
_SIZES = struct.Struct("!II")
# With these glibc uses one request's buffers for the next. Fresh pages cost more than the copying does.
_ONE_HEAP = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}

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
    """The first message of a call. A small upload is its body, and a larger one follows it as `UploadPiece`s."""

    action: Action
    key: str
    """The whole key, or for `list` the start of the keys."""
    access: AccessKeys
    size: int = 0
    """Of an upload, or of what to `read`."""
    offset: int = 0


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


class Channel(Generic[T]):
    """One end of a call's socket, at which messages of type T arrive.

    An object's bytes follow their message as its body, since pickling would copy them several times.
    """

    def __init__(self, stream: socket.socket) -> None:
        self._stream = stream

    def send(self, message: object, body: bytes | memoryview = b"") -> None:
        """Send a message and its body."""
        pickled = pickle.dumps(message)
        self._stream.sendall(_SIZES.pack(len(pickled), len(body)) + pickled)
        if body:
            self._stream.sendall(body)

    def receive(self) -> tuple[T, bytes]:
        """The next message and its body. Raises EOFError if the other end has left."""
        message_size, body_size = _SIZES.unpack(self._read(_SIZES.size))
        return pickle.loads(self._read(message_size)), self._read(body_size)

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            # Only a signal or the socket's end cuts this short.
            if not (more := self._stream.recv(size - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += more
        return data


class BucketProcess:
    """Makes calls in the bucket's process, each with a socket to itself. Threads may share it."""

    def __init__(self, address: BucketEndpoint) -> None:
        self._address = address
        self._child: _Child | None = None
        self._lock = forks.Lock()
        forks.watch(self)

    def after_fork(self) -> None:
        """Leave the process to the parent. The next call starts another."""
        if self._child:
            self._child.close()
        self._child = None

    def call(
        self, request: BucketRequest, pieces: Iterable[UploadPiece] = (), body: bytes = b""
    ) -> Iterator[BucketReply]:
        """Make a request, and yield its replies. If `pieces` raises, the upload is given up."""
        child, stream = self._reopen() or self._open()
        try:
            yield from self._converse(Channel(stream), request, body, pieces)
        except BaseException:
            # Closing is not enough if this process has forked meanwhile.
            with stream, ignoring("ending a call to the bucket's process", OSError):
                stream.shutdown(socket.SHUT_RDWR)
            raise
        else:
            child.spare_sockets.append(stream)
        finally:
            child.leave()

    def _reopen(self) -> tuple[_Child, socket.socket] | None:
        """The socket of a call that is over, if its other end answers. A new one costs the process a thread."""
        child = self._child
        if not child or not (stream := child.take_spare_socket()):
            return None
        with ignoring("reaching the bucket's process", OSError):
            stream.sendall(b".")
            if stream.recv(1) and child.enter():
                return child, stream
        stream.close()
        return None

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
        self,
        channel: Channel[BucketReply | BucketError | None],
        request: BucketRequest,
        body: bytes,
        pieces: Iterable[UploadPiece],
    ) -> Iterator[BucketReply]:
        if _send(channel, request, body):
            for piece in pieces:
                if not _send(channel, piece.access, piece.data):
                    break
        while True:
            try:
                reply, data = channel.receive()
            except (EOFError, OSError):
                raise BucketError(f"the process for {self._address.url} ended in the middle of a request") from None
            if reply is None:
                return
            if isinstance(reply, BucketError):
                raise reply
            yield replace(reply, data=data)


def _send(channel: Channel[T], message: BucketRequest | AccessKeys, body: bytes) -> bool:
    """Whether the process still listens. If not, its reply says why."""
    try:
        channel.send(message, body)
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
        self.spare_sockets: list[socket.socket] = []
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

    def take_spare_socket(self) -> socket.socket | None:
        """One that no call is using."""
        with self._lock:
            return self.spare_sockets.pop() if self.spare_sockets else None

    def close(self) -> None:
        """Close this process's sockets to it."""
        for stream in [self.control, *self.spare_sockets]:
            stream.close()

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
        self.close()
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
    return env | _ONE_HEAP
