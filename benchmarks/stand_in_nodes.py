"""Speaks for any number of workers, over real TLS, as often as they do, and runs no rank.

    python -m benchmarks.stand_in_nodes CERTIFICATE [PORT GATE]

It prints its port. With a port of its own it listens on every address, and its parts run until the file GATE is there.
"""

import collections
import contextlib
import resource
import socket
import sys
import tempfile
import threading
from pathlib import Path

from gpupool.node.peers import accept_peer, tls_context
from gpupool.protocol import parts, rpc
from gpupool.protocol.nodes import NodeFacts, SlotCounts
from gpupool.protocol.records import GpuSample
from gpupool.protocol.transfer import BlobsWanted, receive_files
from gpupool.protocol.wire import BEAT_SECONDS, LAUNCH_PROTOCOL, PROTOCOL, Empty, Link, LinkLost
from gpupool.util.threads import in_background

USAGE = parts.Usage(50.0, [GpuSample(index, 99, 70 << 30, 80 << 30) for index in range(8)])
REQUESTS = (rpc.Hello, rpc.Ping, rpc.GetRoom, rpc.SaveNow, parts.RunPart, parts.OrderPart)
stopped = collections.defaultdict(threading.Event)


def beat(link, is_done):
    link.send(USAGE)
    link.send(parts.Heartbeat(is_quiet=is_done, is_done=is_done))
    link.receive(Empty)


def run_part(link, order, gate):
    link.send(parts.Claimed())
    link.send(BlobsWanted([]))
    with tempfile.TemporaryDirectory() as folder:
        receive_files(link, Path(folder))
    link.send(parts.Ready(port=0))
    while gate and not gate.exists() and not stopped[order.token].wait(BEAT_SECONDS):
        beat(link, is_done=False)
    link.send(parts.Done())
    # A part that is alone waits for no order.
    while len(order.hosts) > 1 and not stopped[order.token].wait(BEAT_SECONDS):
        beat(link, is_done=True)
    link.send(parts.LastSave(parts.PartState(), was_quiet=True, ended_by_itself=True, wrote_after_stop=False))
    return parts.PartOver(kept=False)


def answer(link, request, gate):
    match request:
        case rpc.Hello(settings):
            sizes = {"cpus": 8, "slots": SlotCounts(8, 8), "real_gpus": 0, "devices": []}
            versions = {"protocol": PROTOCOL, "launch_protocol": LAUNCH_PROTOCOL}
            return NodeFacts(port=settings.port, leaving=None, **sizes, **versions)
        case rpc.GetRoom():
            return rpc.NodeRoom(cache_bytes=1 << 40, lacks=[], sharing_obstacle=None)
        case rpc.SaveNow():
            return rpc.YesOrNo(True)
        case rpc.Ping(idle_for=idle_for):
            return rpc.Pong(idle_for, leaving=None, launch_protocol=LAUNCH_PROTOCOL)
        case parts.RunPart():
            return run_part(link, request, gate)
        case parts.OrderPart(token, parts.Stop()):
            stopped[token].set()
    return Empty()


def serve(stream, context, gate):
    with contextlib.suppress(LinkLost, OSError):
        link = Link(accept_peer(stream, context))
        while True:
            link.send(answer(link, link.receive(*REQUESTS), gate))


if __name__ == "__main__":
    # Real workers do not share one interpreter's lock.
    sys.setswitchinterval(1)
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    context = tls_context(Path(sys.argv[1]), server=True)
    address, gate = (("", int(sys.argv[2])), Path(sys.argv[3])) if sys.argv[2:] else (("127.0.0.1", 0), None)
    listener = socket.create_server(address, backlog=4096)
    print(listener.getsockname()[1], flush=True)
    while True:
        in_background(serve, listener.accept()[0], context, gate)
