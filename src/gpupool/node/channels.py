"""Many connections over the input and output of one SSH command, which is all that every sshd allows.

The client runs one end and the bootstrap the other. It travels as text, so it imports nothing of gpupool.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import itertools
import json
import os
import queue
import socket
import struct
import threading
import time
from collections.abc import Callable

# A process that the login left running may print into the same stream. So a frame starts with a mark, and its header
# and its body each end with a seal. Text between two frames is skipped, and text inside one moves a seal.
_MARK = b"\xf5gpool\xc1\xfe"
_SEAL = b"\xf8\xc0seal\xfd\xf7"
_HEADER = struct.Struct("!8sIBI8s")  # the mark, the channel's number, the frame's kind, the body's size, the seal
OPEN, DATA, CREDIT, END, STOP = range(5)

LARGE_BODY = 1 << 18
SMALL_BODY = 4096 - _HEADER.size - len(_SEAL)
"""A pipe takes a frame of this size whole, so nothing else can be printed into it."""
WINDOW = 1 << 22
"""What a channel may send before the other end has passed it on. So a slow reader holds up no other channel."""
CONNECT_SECONDS = 30

Target = list[str]
"""What a channel leads to. Only the `dial` function of the other end reads it."""


def _in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, daemon=True).start()


def shut(stream: socket.socket, how: int = socket.SHUT_RDWR) -> None:
    """Shut a socket down, which wakes the threads that wait on it."""
    with contextlib.suppress(OSError):
        stream.shutdown(how)


def connect(host: str, port: int) -> socket.socket:
    """A TCP connection with no time limit on its reads, and no delay on its writes."""
    stream = socket.create_connection((host, port), CONNECT_SECONDS)
    stream.settimeout(None)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return stream


class Channel:
    """Joins a socket at this end to one at the other. Each direction has a thread, and ends by itself."""

    def __init__(self, send: Callable[[int, bytes], None], body_size: int) -> None:
        self.stream: socket.socket | None = None
        self._send = send
        self._body_size = body_size
        self._arrived: queue.SimpleQueue[memoryview | None] = queue.SimpleQueue()
        self._credit = WINDOW
        self._stopped = False
        self._changed = threading.Condition()

    def take(self, kind: int, body: memoryview) -> None:
        """Handle a frame from the other end. This never waits."""
        if kind in (DATA, END):
            self._arrived.put(body if kind == DATA else None)
            return
        with self._changed:
            self._credit += int.from_bytes(body, "big")
            self._stopped = self._stopped or kind == STOP
            self._changed.notify()
        if kind == STOP and self.stream:
            shut(self.stream, socket.SHUT_RD)

    def run(self, dial: Callable[[], socket.socket]) -> None:
        """Get this end's socket from `dial`, and carry data both ways until both directions have ended."""
        try:
            stream = dial()
        except OSError:
            self._send(STOP, b"")
            self._send(END, b"")
            return
        self.stream = stream
        with stream:
            delivering = threading.Thread(target=self._deliver, args=[stream], daemon=True)
            delivering.start()
            self._forward(stream)
            delivering.join()

    def _forward(self, stream: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while self._may_send():
                data = stream.recv(self._body_size)
                if not data:
                    break
                with self._changed:
                    self._credit -= len(data)
                self._send(DATA, data)
        self._send(END, b"")

    def _may_send(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._credit > 0 or self._stopped)
            return not self._stopped

    def _deliver(self, stream: socket.socket) -> None:
        delivered = 0
        try:
            while (data := self._arrived.get()) is not None:
                stream.sendall(data)
                delivered += len(data)
                if delivered >= WINDOW // 4:
                    self._send(CREDIT, delivered.to_bytes(4, "big"))
                    delivered = 0
        except OSError:
            self._send(STOP, b"")
        shut(stream, socket.SHUT_WR)


class Channels:
    """One end of the stream, with all its channels. `dial` connects those that the other end opens."""

    def __init__(
        self,
        read_into: Callable[[memoryview], int | None],
        write: Callable[[bytes], object],
        dial: Callable[[Target], socket.socket],
        is_client: bool,
        body_size: int = LARGE_BODY,
    ) -> None:
        self.ended = False
        self.garbled = False
        """It ended because something else was printed into a frame."""
        self._read_into = read_into
        self._write = write
        self._dial = dial
        self._body_size = body_size
        # Either end opens channels, so the client's have odd numbers and the node's even ones.
        self._numbers = itertools.count(1 if is_client else 2, 2)
        self._channels: dict[int, Channel] = {}
        self._listeners: list[socket.socket] = []
        self._writing = threading.Lock()

    @property
    def count(self) -> int:
        """How many channels are open."""
        return len(self._channels)

    def open(self, target: Target, stream: socket.socket) -> None:
        """Join `stream` to `target` at the other end. If that cannot be reached, the stream is closed."""
        number = next(self._numbers)

        def announce() -> socket.socket:
            self._send(number, OPEN, json.dumps(target).encode())
            return stream

        self._start(number, announce)

    def listen(self, port: int, target: Target) -> int:
        """Lead a port on this end's loopback to `target`, until the stream ends. For 0, returns a free one."""
        listener = socket.create_server(("127.0.0.1", port))
        self._listeners.append(listener)

        def accept() -> None:
            with listener:
                while not self.ended:
                    try:
                        stream = listener.accept()[0]
                        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        self.open(target, stream)
                    except OSError:
                        time.sleep(0.1)  # perhaps there are too many open files just now

        port = listener.getsockname()[1]
        _in_background(accept)
        return port

    def run(self) -> None:
        """Read frames until the stream ends, and then end every channel."""
        try:
            with contextlib.suppress(OSError, EOFError):
                while not self.garbled:
                    self._take_frame()
        finally:
            self.end()

    def end(self) -> None:
        """Close the listeners, and end every channel."""
        self.ended = True
        for listener in self._listeners:
            shut(listener)
            listener.close()
        for channel in list(self._channels.values()):
            self._end_channel(channel)

    def after_fork(self) -> None:
        """Close the child's copies of the sockets. Shutting them down would end the parent's too."""
        for stream in [*self._listeners, *(channel.stream for channel in self._channels.values())]:
            if stream:
                stream.close()

    def _end_channel(self, channel: Channel) -> None:
        channel.take(STOP, memoryview(b""))
        channel.take(END, memoryview(b""))

    def _start(self, number: int, dial: Callable[[], socket.socket]) -> None:
        channel = Channel(functools.partial(self._send, number), self._body_size)
        self._channels[number] = channel
        if self.ended:
            self._end_channel(channel)

        def run() -> None:
            channel.run(dial)
            del self._channels[number]

        _in_background(run)

    def _send(self, number: int, kind: int, body: bytes) -> None:
        # `run` notices that the stream has ended.
        with self._writing, contextlib.suppress(OSError):
            self._write(b"".join([_HEADER.pack(_MARK, number, kind, len(body), _SEAL), body, _SEAL]))

    def _take_frame(self) -> None:
        header = self._read(_HEADER.size)
        while not header.startswith(_MARK) and not header.endswith(_SEAL):
            header = header[1:] + self._read(1)
        mark, number, kind, size, seal = _HEADER.unpack(header)
        if mark != _MARK or seal != _SEAL or size > LARGE_BODY:
            self.garbled = True
            return
        rest = self._read(size + len(_SEAL))
        if not rest.endswith(_SEAL):
            self.garbled = True
            return
        body = memoryview(rest)[:size]
        if kind == OPEN:
            self._start(number, functools.partial(self._dial, json.loads(bytes(body))))
        elif channel := self._channels.get(number):
            channel.take(kind, body)

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        view = memoryview(data)
        while view:
            count = self._read_into(view)
            if not count:
                raise EOFError
            view = view[count:]
        return data


def serve(agent_socket: str, body_size: int) -> None:
    """Be the node's end, on the standard streams, until the client leaves.

    A target is `agent`; or `port`, a host and a port; or `listen`, a port, and the client's target that it leads to.
    """

    def dial(target: Target) -> socket.socket:
        if target[0] == "port":
            return connect(target[1], int(target[2]))
        if target[0] == "listen":
            port = channels.listen(int(target[1]), target[2:])
            stream, answer = socket.socketpair()
            with answer:
                answer.sendall(str(port).encode())
            return stream
        stream = socket.socket(socket.AF_UNIX)
        stream.connect(agent_socket)
        return stream

    def write(frame: bytes) -> None:
        rest = memoryview(frame)
        while rest:
            rest = rest[os.write(1, rest) :]

    # With Linux's usual 64 KiB, this process and sshd would wake each other several times for each frame.
    for pipe in (0, 1):
        with contextlib.suppress(AttributeError, OSError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 2 * LARGE_BODY)
    channels = Channels(lambda view: os.readv(0, [view]), write, dial, is_client=False, body_size=body_size)
    channels.run()
