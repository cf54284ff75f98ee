"""A line with a delay, in front of a test's SSH host."""

import contextlib
import queue
import socket
import threading
import time

from tests.support.pools import trust


class SlowLine:
    """Moves `host` to a new port, on which each way takes half of `round_trip`. That may be changed at any time."""

    def __init__(self, host, round_trip=0.0):
        self.round_trip = round_trip
        self.connections = 0
        self._behind, self._listener = host.port, socket.create_server(("127.0.0.1", 0))
        self.port, self.host_key = self._listener.getsockname()[1], host.host_key
        host.address = f"root@127.0.0.1:{self.port}"
        trust(self)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                self.connections += 1
                threading.Thread(target=self._connect, args=[near], daemon=True).start()

    def _connect(self, near):
        time.sleep(self.round_trip)  # TCP's own handshake
        far = socket.create_connection(("127.0.0.1", self._behind))
        for source, sink in [(near, far), (far, near)]:
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            on_the_way = queue.SimpleQueue()
            threading.Thread(target=self._take, args=[source, on_the_way], daemon=True).start()
            threading.Thread(target=self._deliver, args=[on_the_way, sink], daemon=True).start()

    def _take(self, source, on_the_way):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                on_the_way.put((time.monotonic() + self.round_trip / 2, data))
        on_the_way.put(None)

    def _deliver(self, on_the_way, sink):
        with contextlib.suppress(OSError):
            while piece := on_the_way.get():
                time.sleep(max(piece[0] - time.monotonic(), 0))
                sink.sendall(piece[1])
            sink.shutdown(socket.SHUT_WR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
