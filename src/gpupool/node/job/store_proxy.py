"""Keeps strangers out of torch's store, which has no authentication and whose values the ranks unpickle. Linux only.

The store listens on loopback, for packets that are signed with a key which only the proxy has. (It would not take a
Unix socket.) The proxy listens in its place on MASTER_ADDR. Each node's supervisor signs in there with the job's
token. When a connection comes, the proxy asks the supervisors at its address whether one of their own processes
opened it, and passes it on only then. So the ranks need no change.
"""

from __future__ import annotations

import collections
import hmac
import logging
import os
import socket
import struct
import threading
import time
from collections.abc import Callable
from functools import partial

from gpupool.node.channels import shut
from gpupool.node.job import connections
from gpupool.util import hardware
from gpupool.util.log import ignoring

log = logging.getLogger(__name__)

# The store must have the proxy's port, so it gets an address of its own.
STORE_ADDRESS = "127.103.112.1"
SIGN_IN_SECONDS = 10
CANNOT_SEAL = (
    "has a kernel that cannot sign packets, so other users there could run code through torch's store. "
    "If you trust them, set the pool's `trusted_network: true`"
)
_SIGN_IN = b"S"  # torch's own messages start with a small number
_PORT = struct.Struct("!H")
# From linux/tcp.h.
TCP_MD5SIG_EXT, TCP_MD5SIG_FLAG_PREFIX = 32, 1
_SIGNATURE_KEY = struct.Struct("=H126xBBHi80s")


def _in_background(work: Callable[[], None]) -> None:
    def run() -> None:
        with ignoring("serving a connection to the store", OSError):  # its end is the normal way out
            work()

    threading.Thread(target=run, daemon=True).start()


def _sign_packets(stream: socket.socket, key: bytes) -> None:
    """Have the kernel sign what this socket sends, and drop what any address sends it unsigned (RFC 2385)."""
    option = _SIGNATURE_KEY.pack(socket.AF_INET, TCP_MD5SIG_FLAG_PREFIX, 0, len(key), 0, key)
    stream.setsockopt(socket.IPPROTO_TCP, TCP_MD5SIG_EXT, option)


def _listen(hosts: list[str], port: int) -> list[socket.socket]:
    """Listen where this node's name leads, and where its peers arrive. A name may mean loopback, or a NAT."""
    addresses = [hardware.address_towards(hosts[-1])]
    with ignoring(f"looking up {hosts[0]}", socket.gaierror):
        addresses += hardware.addresses_of(hosts[0])
    listeners = []
    for address in dict.fromkeys(filter(None, addresses)):
        with ignoring(f"listening on {address}", OSError):
            listeners.append(hardware.listen(address, port))
    if not listeners:
        raise OSError(f"this node cannot listen on {hosts[0]}. Check the pool's `private_hosts`")
    return listeners


def _pump(source: socket.socket, sink: socket.socket) -> None:
    try:
        while data := source.recv(1 << 16):
            sink.sendall(data)
    finally:
        shut(source)
        shut(sink)


class StoreProxy:
    """The first node's proxy, which passes only the job's own connections on to the store."""

    def __init__(self, hosts: list[str], token: str, remark: Callable[[str], None]) -> None:
        self._token = token.encode()
        self._remark = remark
        with hardware.listen("") as probe:
            self.port: int = probe.getsockname()[1]  # free on every address
        self._listeners = _listen(hosts, self.port)
        self.store = socket.socket()
        """What torch's store is to listen on."""
        self._key: bytes | None = os.urandom(32)
        try:
            _sign_packets(self.store, self._key)
        except OSError as error:
            self._key = None
            remark(f"This kernel cannot sign packets ({error.strerror}), so other users here can reach the store.")
        self.store.bind((STORE_ADDRESS, self.port))
        self.store.listen(4096)
        self._supervisors: dict[tuple[str, str], list[socket.socket]] = collections.defaultdict(list)
        self._signed_in = threading.Condition()
        self._closed = False

    @property
    def is_sealed(self) -> bool:
        """Whether the store takes connections from the proxy alone."""
        return self._key is not None

    def start(self) -> None:
        """Take connections in the background."""
        for listener in self._listeners:
            _in_background(partial(self._accept, listener))

    def close(self) -> None:
        """Stop listening, and let the supervisors go."""
        self._closed = True
        # Without the lock, which a thread may hold while it waits for a node that is gone.
        supervisors = [stream for streams in list(self._supervisors.values()) for stream in streams]
        for stream in [*self._listeners, *supervisors]:
            shut(stream)
            stream.close()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            with ignoring("accepting a connection to the store", ConnectionAbortedError):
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
            elif first and self._is_from_the_job(route, port):
                stream.settimeout(None)
                self._relay(stream)
            elif first and not self._closed:
                log.warning("Refused a connection to torch's store from %s", address)
                self._remark(f"Refused a connection to torch's store from {address}, which the job had not opened.")

    def _sign_in(self, stream: socket.socket, route: tuple[str, str]) -> None:
        stream.settimeout(None)
        if hmac.compare_digest(stream.recv(1 + len(self._token), socket.MSG_WAITALL), _SIGN_IN + self._token):
            with self._signed_in:
                self._supervisors[route].append(stream.dup())
                self._signed_in.notify_all()

    def _is_from_the_job(self, route: tuple[str, str], port: int) -> bool:
        """Whether a supervisor on this route says that the connection from `port` is its job's."""
        deadline = time.monotonic() + SIGN_IN_SECONDS
        asked = 0

        def one_is_left_to_ask() -> bool:
            return len(supervisors) > asked

        with self._signed_in:
            supervisors = self._supervisors[route]
            # A rank may arrive before its supervisor has signed in.
            while self._signed_in.wait_for(one_is_left_to_ask, deadline - time.monotonic()):
                with ignoring("asking a supervisor about a connection", OSError):
                    supervisors[asked].sendall(_PORT.pack(port))
                    if supervisors[asked].recv(1) == b"y":
                        return True
                asked += 1
        return False

    def _relay(self, client: socket.socket) -> None:
        with socket.socket() as store:
            store.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._key:
                _sign_packets(store, self._key)
            store.connect((STORE_ADDRESS, self.port))
            _in_background(partial(_pump, store, client))
            _pump(client, store)


def answer_proxy(host: str, port: int, token: str) -> None:
    """Sign this node's supervisor in, and answer the proxy's questions in the background until it closes."""

    def answer(address: str) -> None:
        with socket.create_connection((address, port)) as proxy:
            proxy.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            proxy.sendall(_SIGN_IN + token.encode())
            own_address = proxy.getsockname()[0]
            while True:
                question = proxy.recv(_PORT.size, socket.MSG_WAITALL)
                if len(question) < _PORT.size:
                    return
                (source_port,) = _PORT.unpack(question)
                ours = connections.is_ours((own_address, source_port), (address, port))
                proxy.sendall(b"y" if ours else b"n")

    # A rank may take any of the name's addresses.
    for address in hardware.addresses_of(host):
        _in_background(partial(answer, address))
