"""The links that a head keeps to a node."""

import contextlib
import socket
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gpupool.node.head import members
from gpupool.protocol.nodes import MemberInfo, SlotCounts
from gpupool.protocol.rpc import Cancel, Ping, Pong
from gpupool.protocol.wire import LAUNCH_PROTOCOL, Link, LinkLost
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
                ops.append(link.receive(Ping, Cancel).op)
                link.send(Pong(idle_for=0, leaving=None, launch_protocol=LAUNCH_PROTOCOL))
        self.closed.append(ops)


@pytest.fixture
def node():
    return Node()


@pytest.fixture
def member(node):
    info = MemberInfo(name="main-1", id="", host="", port=1, slots=SlotCounts(1, 1), real_gpus=0, usd_per_hour=0)
    info = replace(info, launch_protocol=LAUNCH_PROTOCOL)
    member = members.Member(info, node.connect, "main-0", on_change=lambda _: None, events=None)
    yield member
    member.is_removed = True
    member.lose("the test is over")


def test_a_job_never_takes_the_link_of_the_pings(node, member):
    member.ping(LIFETIME)
    member.links.ask(Cancel("job"))
    member.ping(LIFETIME)
    assert node.asked == [["ping", "ping"], ["cancel"]]


def test_a_quiet_link_is_closed_before_a_firewall_forgets_it(node, member, monkeypatch):
    monkeypatch.setattr(members, "IDLE_LINK_SECONDS", 0)
    member.links.ask(Cancel("job"))
    threading.Thread(target=member.watch, args=[LIFETIME, lambda: 1], daemon=True).start()
    assert wait_for(lambda: node.closed) == [["cancel"]]


def test_no_link_to_a_lost_node_is_used_again(node, member):
    for _ in range(2):
        member.ping(LIFETIME)
        member.links.ask(Cancel("job"))
        member.lose("it fell silent")
    assert node.asked == [["ping"], ["cancel"]] * 2
