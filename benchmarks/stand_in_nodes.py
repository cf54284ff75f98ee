"""Speaks for any number of workers, over real TLS, as often as they do, and runs no rank. It prints its port."""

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
from gpupool.protocol.records import GpuSample
from gpupool.protocol.transfer import BlobsWanted, receive_files
from gpupool.protocol.wire import BEAT_SECONDS, LAUNCH_PROTOCOL, Empty, Link, LinkLost
from gpupool.util.threads import in_background

USAGE = parts.Usage(50.0, [GpuSample(index, 99, 70 << 30, 80 << 30) for index in range(8)])
stopped = collections.defaultdict(threading.Event)


def run_part(link, order):
    link.send(parts.Claimed())
    link.send(BlobsWanted([]))
    with tempfile.TemporaryDirectory() as folder:
        receive_files(link, Path(folder))
    link.send(parts.Ready(port=0))
    link.send(parts.Done())
    while not stopped[order.token].wait(BEAT_SECONDS):
        link.send(USAGE)
        link.send(parts.Heartbeat(is_quiet=True, is_done=True))
        link.receive(Empty)
    link.send(parts.LastSave(parts.PartState(), was_quiet=True, ended_by_itself=True, wrote_after_stop=False))
    return parts.PartOver(kept=False)


def answer(link, request):
    match request:
        case rpc.Ping(idle_for=idle_for):
            return rpc.Pong(idle_for, leaving=None, launch_protocol=LAUNCH_PROTOCOL)
        case parts.RunPart():
            return run_part(link, request)
        case parts.OrderPart(token, parts.Stop()):
            stopped[token].set()
    return Empty()


def serve(stream, context):
    with contextlib.suppress(LinkLost, OSError):
        link = Link(accept_peer(stream, context))
        while True:
            link.send(answer(link, link.receive(rpc.Ping, parts.RunPart, parts.OrderPart)))


if __name__ == "__main__":
    # Real workers do not share one interpreter's lock.
    sys.setswitchinterval(1)
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    context = tls_context(Path(sys.argv[1]), server=True)
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    print(listener.getsockname()[1], flush=True)
    while True:
        in_background(serve, listener.accept()[0], context)
