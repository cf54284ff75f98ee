"""The least of an agent that shares folders: a real `Server` and `SharedFolders`, which obey lines of JSON."""

import contextlib
import json
import queue
import sys
import threading
import types
from pathlib import Path

from gpupool.node.host.sharing import SharedFolders, folders, membership
from gpupool.node.server import Server, listen_locally
from gpupool.protocol.failures import Refused
from gpupool.protocol.wire import connect_socket
from gpupool.util.log import log_only_to_stream
from gpupool.util.threads import in_background


class Agent:
    def __init__(self, root, key):
        root.mkdir(exist_ok=True)
        self.folders = SharedFolders(root)
        self.server = Server(root, str(root / "socket"), self.folders.answer)
        peers = {"has_peers": True, "is_on_cluster": False, "host": "127.0.0.1", "link_key": key.read_text()}
        self.server.listen_to_peers(types.SimpleNamespace(**peers, scaling=None, port=None))
        in_background(self.server.accept, listen_locally(self.server.socket_path))
        self.offered = contextlib.ExitStack()
        self.joined = contextlib.ExitStack()
        self.stopped = threading.Event()
        self.lines = []

    def port(self):
        return self.server.port

    def said(self):
        return self.lines

    def obstacle(self, may_install):
        return self.folders.obstacle(may_install)

    def hurry(self, beat, silence):
        for module in folders, membership:
            module.BEAT_SECONDS, module.SILENCE_SECONDS = beat, silence

    def offer(self, token, folder, nodes):
        Path(folder).mkdir(exist_ok=True)
        self.offered.enter_context(self.folders.offer(token, Path(folder), nodes))

    def join(self, token, port, mount_point, may_install):
        def connect():
            if port == self.server.port:
                return connect_socket(self.server.socket_path)
            return self.server.connect_peer("127.0.0.1", port)

        options = {"may_install": may_install, "is_stopped": self.stopped.is_set, "say": self.lines.append}
        return str(self.joined.enter_context(self.folders.join(token, connect, Path(mount_point), **options)))

    def leave(self):
        with self.offered:
            self.joined.close()


def obey(agent, orders):
    while True:
        name, *arguments = orders.get()
        try:
            answer = {"value": getattr(agent, name)(*arguments)}
        except Refused as refusal:
            answer = {"refused": str(refusal), "kind": refusal.kind}
        except Exception as error:
            answer = {"fault": repr(error)}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    log_only_to_stream(sys.stderr)
    agent, orders = Agent(*map(Path, sys.argv[1:])), queue.Queue()
    in_background(obey, agent, orders)
    for order in map(json.loads, sys.stdin):
        if order == ["stop"]:
            agent.stopped.set()
        else:
            orders.put(order)
