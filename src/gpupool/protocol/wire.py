"""Carries messages between the client, the agents and a job's supervisor.

A frame is two lengths, a JSON object and a body of raw bytes, so no data can be taken for protocol.
A link carries one conversation at a time.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import json
import select
import socket
import struct
import threading
import typing
from collections.abc import Callable, Iterator
from typing import ClassVar, Generic, Protocol, TypeVar, overload

from gpupool.protocol.codec import decode, decode_one_of, to_json
from gpupool.protocol.failures import FailureKind, Refused
from gpupool.util.frozen import frozen

PROTOCOL = 3
"""A client follows, cancels and fetches the jobs of an agent that has this version or an earlier one."""
OUTPUT_PROTOCOL = 3
"""From this version on, an agent lists a job's output. An earlier one only sends its folder."""
LAUNCH_PROTOCOL = 8
"""A client and the nodes must also agree on this one to start a job."""

CHUNK = 1 << 20
BEAT_SECONDS = 2.0
SILENCE_SECONDS = 15.0

_LENGTHS = struct.Struct("!II")

R = TypeVar("R", covariant=True)
M = TypeVar("M")
N = TypeVar("N")


class Message:
    """The base of the dataclasses that travel on a link. A field called `body` holds raw bytes."""

    op: ClassVar[str | None] = None
    """Tells it from the other messages that may arrive at the same point of a conversation."""


class Rpc(Message, Generic[R]):
    """A message that opens a conversation with an agent. R is the agent's last message in it."""


@frozen()
class Empty(Message):
    """An acknowledgement, or the end of a sequence."""


@frozen()
class Refusal(Message):
    """What an agent sends in place of any message. The receiver raises it as Refused."""

    refused: str
    kind: FailureKind = FailureKind.SETUP


@functools.cache
def _answers_to(rpc: type) -> tuple[type[Message], ...]:
    """The classes that stand for R in a request's `Rpc[R]`."""
    (answer,) = typing.get_args(vars(rpc)["__orig_bases__"][0])
    return typing.get_args(answer) or (answer,)


class LinkLost(Exception):
    """A link's connection failed. It is no OSError, so that it is never mistaken for a fault of the disk."""


class Stream(Protocol):
    """The part of a socket that a link uses."""

    def sendall(self, data: bytes | memoryview, /) -> None: ...
    def recv_into(self, buffer: memoryview, /) -> int: ...
    def settimeout(self, seconds: float | None, /) -> None: ...
    def fileno(self) -> int: ...
    def close(self) -> None: ...


class Link:
    """Sends and receives messages on one stream. Several threads may send."""

    def __init__(self, stream: Stream, read_ahead: int = 1 << 13) -> None:
        """Reading ahead takes a short message in one system call. It must be 0 for a stream that is polled."""
        self.stream = stream
        self._read_ahead = read_ahead
        self._ahead = memoryview(b"")
        self._sending = threading.Lock()
        self.sent_ahead: collections.deque[Message] = collections.deque()
        """The requests that have gone out before their conversations, in order."""

    def send_ahead(self, *requests: Message) -> None:
        """Send the requests of the next conversations now, so that each has its answer a round trip sooner."""
        for request in requests:
            self._send(request)
        self.sent_ahead += requests

    def send(self, message: Message) -> None:
        """Send one message, unless it was sent ahead."""
        if self.sent_ahead and self.sent_ahead[0] == message:
            self.sent_ahead.popleft()
        else:
            self._send(message)

    def _send(self, message: Message) -> None:
        header = to_json(message)
        body = getattr(message, "body", b"")
        with self._sending:
            self.write(_LENGTHS.pack(len(header), len(body)) + header + body)

    @overload
    def receive(self, kind: type[M], /) -> M: ...
    @overload
    def receive(self, kind: type[M], other: type[N], /) -> M | N: ...
    @overload
    def receive(self, *kinds: type[Message]) -> Message: ...
    def receive(self, *kinds: type[object]) -> object:
        """The next message, which must be of one of these kinds. Raises Refused if it is a refusal."""
        header_size, body_size = _LENGTHS.unpack(self._read(_LENGTHS.size))
        frame = self._read(header_size + body_size)
        data = json.loads(frame[:header_size].decode())
        if "refused" in data:
            refusal = decode(Refusal, data)
            raise Refused(refusal.refused, refusal.kind)
        message = decode_one_of(kinds, data)
        if body_size:
            return dataclasses.replace(message, body=bytes(frame[header_size:]))  # type: ignore[type-var]
        return message

    def ask(self, rpc: Rpc[M]) -> M:
        """Send a request that has one answer, and wait for that."""
        self.send(rpc)
        return typing.cast(M, self.receive(*_answers_to(type(rpc))))  # type: ignore[arg-type]

    def write(self, data: bytes | memoryview) -> None:
        """Send bytes that an earlier message has announced."""
        try:
            self.stream.sendall(data)
        except OSError as error:
            raise LinkLost(str(error)) from None

    def read_into(self, view: memoryview) -> int:
        """Receive at least one byte, and return how many."""
        if not self._ahead and len(view) < self._read_ahead:
            buffer = memoryview(bytearray(self._read_ahead))
            self._ahead = buffer[: self._take(buffer)]
        if not self._ahead:
            return self._take(view)
        size = min(len(view), len(self._ahead))
        view[:size] = self._ahead[:size]
        self._ahead = self._ahead[size:]
        return size

    def _take(self, view: memoryview) -> int:
        try:
            size = self.stream.recv_into(view)
        except OSError as error:
            raise LinkLost(str(error)) from None
        if not size:
            raise LinkLost("the connection closed")
        return size

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        view = memoryview(data)
        while view:
            view = view[self.read_into(view) :]
        return data

    def has_hung_up(self) -> bool:
        """Whether the other end has closed a link that is between two conversations, where nothing else arrives."""
        return self.is_readable()

    def is_readable(self) -> bool:
        """Whether something has arrived, or the other end has closed the link."""
        poller = select.poll()
        poller.register(self.stream, select.POLLIN)
        return bool(poller.poll(0))

    def close(self) -> None:
        """Close the stream."""
        self.stream.close()


class LinkPool:
    """Links to one agent, kept open between conversations."""

    def __init__(self, connect: Callable[[], Link]) -> None:
        self._connect = connect
        self._idle: list[Link] = []
        self._reserved: dict[bytes, Link] = {}
        """The links on which a request was sent ahead, by that request."""

    @contextlib.contextmanager
    def conversation(self, opening: Message | None = None) -> Iterator[Link]:
        """Lend a link: the one on which `opening` was sent ahead, or else any.

        One whose conversation fails is closed, since it may be in the middle of a message.
        """
        link = self._take_reserved(opening) or self._take()
        try:
            yield link
        except BaseException as error:
            link.close()
            if isinstance(error, LinkLost):
                self.close()
            raise
        if link.sent_ahead:
            self._reserved[to_json(link.sent_ahead[0])] = link
        else:
            self._idle.append(link)

    def _take_reserved(self, request: Message | None) -> Link | None:
        return self._reserved.pop(to_json(request), None) if request and self._reserved else None

    def is_answered(self, request: Message) -> bool:
        """Whether the answer to a request that was sent ahead has begun to arrive."""
        link = self._reserved.get(to_json(request))
        return bool(link and link.is_readable())

    def abandon(self, request: Message) -> None:
        """Give up a request if it was sent ahead, with those after it on its link."""
        if link := self._take_reserved(request):
            link.close()

    def _take(self) -> Link:
        while True:
            try:
                link = self._idle.pop()
            except IndexError:
                return self._connect()
            # A link to an agent that has since been replaced says nothing about the node.
            if not link.has_hung_up():
                return link
            link.close()

    def ask(self, rpc: Rpc[M]) -> M:
        """Like `Link.ask`, on any free link."""
        with self.conversation() as link:
            return link.ask(rpc)

    def close(self) -> None:
        """Close the links that are not lent."""
        links = [*self._idle, *self._reserved.copy().values()]
        self._idle, self._reserved = [], {}
        for link in links:
            link.close()


def connect_socket(path: str, timeout: float | None = None) -> Link:
    """A link to the agent that listens on a Unix socket of this machine."""
    stream = socket.socket(socket.AF_UNIX)
    try:
        stream.connect(path)
    except OSError as error:
        stream.close()
        raise LinkLost(str(error)) from None
    stream.settimeout(timeout)
    return Link(stream)
