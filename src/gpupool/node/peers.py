"""TLS between the nodes of a stack. Each side must hold the stack's link key."""

from __future__ import annotations

import socket
import ssl
import threading
from pathlib import Path

from gpupool.protocol.wire import SILENCE_SECONDS, Link, LinkLost

# A handshake takes some 5 ms of CPU, so thousands at once would all run out of time together. They take turns.
HANDSHAKES_AT_ONCE = 32
# How long the other end waits for a handshake, which includes the wait for a turn.
HANDSHAKE_SECONDS = 60

_handshake_turns = threading.Semaphore(HANDSHAKES_AT_ONCE)


def tls_context(key: Path, server: bool) -> ssl.SSLContext:
    """A context that trusts only the certificate in `key`, and proves itself with it."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(key)
    context.load_verify_locations(key)
    return context


def connect_peer(host: str, port: int, context: ssl.SSLContext) -> Link:
    """A link to another node's agent."""
    try:
        stream = socket.create_connection((host, port), timeout=SILENCE_SECONDS)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Only now, so that nodes that are gone hold up no other.
        with _handshake_turns:
            return Link(context.wrap_socket(stream))
    except OSError as error:
        raise LinkLost(str(error)) from None


def accept_peer(stream: socket.socket, context: ssl.SSLContext) -> ssl.SSLSocket:
    """Shake hands with a node that has connected."""
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    stream.settimeout(HANDSHAKE_SECONDS)
    secured = context.wrap_socket(stream, server_side=True)
    secured.settimeout(None)
    return secured
