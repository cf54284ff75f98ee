"""A server that every rank reports to, so that the checks know what ran without asking gpupool."""

import contextlib
import json
import socketserver
import threading
from dataclasses import dataclass


@dataclass
class Rank:
    """One process of one attempt."""

    job: str
    attempt: int
    node: str
    rank: int
    epochs: int = 0
    finished: bool = False
    """Its result is whole on its node's disk."""
    alive: bool = True


class Witness(socketserver.ThreadingTCPServer):
    """Keeps a `Rank` for each connection. Long jobs go on until `released` is set."""

    daemon_threads = True

    def __init__(self, host):
        super().__init__((host, 0), _Handler)
        self.ranks = []
        self.released = False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def alive(self):
        return [rank for rank in self.ranks if rank.alive]


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        rank = None
        with contextlib.suppress(ConnectionError):
            for line in self.rfile:
                message = json.loads(line)
                if message == "saved":
                    rank.epochs += 1
                elif message == "finished":
                    rank.finished = True
                else:
                    rank = Rank(**message)
                    self.server.ranks.append(rank)
                self.wfile.write(json.dumps(self.server.released).encode() + b"\n")
        if rank:
            rank.alive = False
