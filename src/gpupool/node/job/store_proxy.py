"""Keeps strangers out of torch's store, which has no authentication and whose values the ranks unpickle. Linux only.

The store listens on a Unix socket in the job's private folder, and the proxy in its place on MASTER_ADDR. Each
node's supervisor signs in there with the job's token. When a connection comes, the proxy asks the supervisors at its
address whether one of their own processes opened it, and passes it on only then. So the ranks need no change.
"""

from __future__ import annotations

import collections
import contextlib
import hmac
import os
import socket
import struct
import threading
import time
from collections.abc import Callable
from functools import partial

from gpupool.node import hardware
from gpupool.node.job import connections

SIGN_IN_SECONDS = 10
_SIGN_IN = b"S"  # torch's own messages start with a small number
_PORT = struct.Struct("!H")


def _in_background(work: Callable[[], None]) -> None:
    def run() -> None:
        with contextlib.suppress(OSError):  # a connection's end is the normal way out
            work()

    threading.Thread(target=run, daemon=True).start()


def _shut(stream: socket.socket) -> None:
    """Unlike closing, this wakes a thread that waits on it."""
    with contextlib.suppress(OSError):
        stream.shutdown(socket.SHUT_RDWR)


def _listen(hosts: list[str]) -> list[socket.socket]:
    """On one port: where this node's name leads, and where its peers arrive. A name may mean loopback, or a NAT."""
    addresses = [hardware.address_towards(hosts[-1])]
    with contextlib.suppress(socket.gaierror):
        addresses += hardware.addresses_of(hosts[0])
    listeners: list[socket.socket] = []
    for address in dict.fromkeys(filter(None, addresses)):
        with contextlib.suppress(OSError):
            listeners.append(hardware.listen(address, listeners[0].getsockname()[1] if listeners else 0))
    if not listeners:
        raise OSError(f"this node cannot listen on {hosts[0]}. Check the pool's `private_hosts`")
    if {0, ord("/")}.isdisjoint(_PORT.pack(listeners[0].getsockname()[1])):
        return listeners
    for listener in listeners:
        listener.close()  # this port cannot be a file's name
    return _listen(hosts)


def _store_socket(folder: str, port: int) -> tuple[socket.socket, bytes]:
    """A Unix socket and its path. torch checks the port of a socket that it is handed, and in a Unix socket's
    address that field is the first two bytes of the name. So the name is the port.
    """
    name, store, before = _PORT.pack(port), socket.socket(socket.AF_UNIX), os.getcwd()
    os.chdir(folder)
    try:
        store.bind(name)
    finally:
        os.chdir(before)
    store.listen(4096)
    return store, os.path.join(os.fsencode(folder), name)


def _pump(source: socket.socket, sink: socket.socket) -> None:
    try:
        while data := source.recv(1 << 16):
            sink.sendall(data)
    finally:
        _shut(source)
        _shut(sink)


class StoreProxy:
    """The first node's side."""

    def __init__(self, hosts: list[str], token: str, folder: str, on_refusal: Callable[[str], None]) -> None:
        self._token, self._on_refusal = token.encode(), on_refusal
        self._listeners = _listen(hosts)
        self.port: int = self._listeners[0].getsockname()[1]
        self.store, self._store_path = _store_socket(folder, self.port)
        self._supervisors: dict[tuple[str, str], list[socket.socket]] = collections.defaultdict(list)
        self._signed_in = threading.Condition()
        self._closed = False

    def start(self) -> None:
        for listener in self._listeners:
            _in_background(partial(self._accept, listener))

    def close(self) -> None:
        self._closed = True
        with self._signed_in:
            supervisors = [stream for streams in self._supervisors.values() for stream in streams]
        for stream in [*self._listeners, *supervisors]:
            _shut(stream)
            stream.close()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            with contextlib.suppress(ConnectionAbortedError):
                stream, _ = listener.accept()
                _in_background(partial(self._serve, stream))

    def _serve(self, stream: socket.socket) -> None:
        with stream:
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            address, port = stream.getpeername()[:2]
            route = address, stream.getsockname()[0]
            stream.settimeout(SIGN_IN_SECONDS * 6)
            first = stream.recv(1, socket.MSG_PEEK)
            if first == _SIGN_IN:
                self._sign_in(stream, route)
            elif first and self._is_vouched_for(route, port):
                stream.settimeout(None)
                self._relay(stream)
            elif first and not self._closed:
                self._on_refusal(address)

    def _sign_in(self, stream: socket.socket, route: tuple[str, str]) -> None:
        stream.settimeout(None)
        if hmac.compare_digest(stream.recv(1 + len(self._token), socket.MSG_WAITALL), _SIGN_IN + self._token):
            with self._signed_in:
                self._supervisors[route].append(stream.dup())
                self._signed_in.notify_all()

    def _is_vouched_for(self, route: tuple[str, str], port: int) -> bool:
        """A rank may arrive before its supervisor has signed in."""
        deadline, asked = time.monotonic() + SIGN_IN_SECONDS, 0
        with self._signed_in:
            supervisors = self._supervisors[route]
            while self._signed_in.wait_for(lambda: len(supervisors) > asked, deadline - time.monotonic()):  # noqa: B023
                with contextlib.suppress(OSError):
                    supervisors[asked].sendall(_PORT.pack(port))
                    if supervisors[asked].recv(1) == b"y":
                        return True
                asked += 1
        return False

    def _relay(self, client: socket.socket) -> None:
        with socket.socket(socket.AF_UNIX) as store:
            store.connect(self._store_path)
            _in_background(partial(_pump, store, client))
            _pump(client, store)


def vouch(host: str, port: int, token: str) -> None:
    """Every node's side: answer the proxy's questions in the background, until it closes."""

    def answer(address: str) -> None:
        with socket.create_connection((address, port)) as proxy:
            proxy.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            proxy.sendall(_SIGN_IN + token.encode())
            own_address = proxy.getsockname()[0]
            while len(question := proxy.recv(_PORT.size, socket.MSG_WAITALL)) == _PORT.size:
                ours = connections.is_ours((own_address, _PORT.unpack(question)[0]), (address, port))
                proxy.sendall(b"y" if ours else b"n")

    # A rank may take any of the name's addresses.
    for address in hardware.addresses_of(host):
        _in_background(partial(answer, address))
