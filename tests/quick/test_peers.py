"""How a node connects to many others at once."""

import contextlib
import select
import socket
from concurrent.futures import ThreadPoolExecutor

from gpupool.node.peers import HANDSHAKES_AT_ONCE, connect_peer, tls_context
from gpupool.util.keys import new_link_key
from tests.support.processes import wait_for


def greeted(streams):
    """The streams on which a handshake has begun."""
    return select.select(streams, [], [], 0)[0]


def test_handshakes_take_turns(tmp_path):
    (tmp_path / "link.pem").write_text(new_link_key())
    context = tls_context(tmp_path / "link.pem", server=False)
    count = HANDSHAKES_AT_ONCE + 1
    with ThreadPoolExecutor(count) as threads, contextlib.ExitStack() as sockets:
        listener = sockets.enter_context(socket.create_server(("127.0.0.1", 0), backlog=count))
        for _ in range(count):
            threads.submit(connect_peer, *listener.getsockname(), context)
        streams = [sockets.enter_context(listener.accept()[0]) for _ in range(count)]
        wait_for(lambda: len(greeted(streams)) >= HANDSHAKES_AT_ONCE)
        (waiting,) = set(streams) - set(greeted(streams))
        assert not select.select([waiting], [], [], 0.2)[0]
        greeted(streams)[0].close()
        wait_for(lambda: greeted([waiting]))
