"""The links that a head keeps to a node."""

import contextlib
import socket
import threading
from types import SimpleNamespace

import pytest

from gpupool.node import members
from gpupool.node.job.plan import LAUNCH_PROTOCOL
from gpupool.node.wire import Link, LinkLost
from tests.support.processes import wait_for

LIFETIME = SimpleNamespace(idle_for=0, renew=lambda _: None)


class Node:
    """Answers every request as it would a ping, and records what was asked on each link."""

    def __init__(self):
        self.asked, self.closed = [], []

    def connect(self):
        ours, theirs = socket.socketpair()
        self.asked.append(ops := [])
        threading.Thread(target=self._serve, args=[Link(theirs), ops], daemon=True).start()
        return Link(ours)

    def _serve(self, link, ops):
        with contextlib.closing(link), contextlib.suppress(LinkLost):
            while True:
                ops.append(link.receive()["op"])
                link.send(idle_for=0, leaving=None, unfit=None, launch_protocol=LAUNCH_PROTOCOL)
        self.closed.append(ops)


@pytest.fixture
def node():
    return Node()


@pytest.fixture
def member(node):
    member = members.Member({"name": "main-1", "host": "main-1"}, node.connect, "main-0")
    yield member
    member.enlisted = False
    member.lose("the test is over")


def test_a_job_never_takes_the_link_of_the_pings(node, member):
    member.ping(LIFETIME)
    member.links.ask("run_part")
    member.ping(LIFETIME)
    assert node.asked == [["ping", "ping"], ["run_part"]]


def test_a_quiet_link_is_closed_before_a_firewall_forgets_it(node, member, monkeypatch):
    monkeypatch.setattr(members, "IDLE_LINK_SECONDS", 0)
    member.links.ask("run_part")
    threading.Thread(target=member.watch, args=[LIFETIME, lambda: None], daemon=True).start()
    assert wait_for(lambda: node.closed) == [["run_part"]]


def test_no_link_to_a_lost_node_is_used_again(node, member):
    for _ in range(2):
        member.ping(LIFETIME)
        member.links.ask("run_part")
        member.lose("it fell silent")
    assert node.asked == [["ping"], ["run_part"]] * 2
