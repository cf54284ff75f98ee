"""Requests that go out before their conversations."""

import socket

import pytest

from gpupool.protocol.rpc import Cancel, JobIds
from gpupool.protocol.wire import Link, LinkLost, LinkPool


@pytest.fixture
def agent():
    """A pool of links, and the other end of each link that it has made."""
    far_ends = []

    def connect():
        near, far = socket.socketpair()
        far.settimeout(5)
        far_ends.append(Link(far))
        return Link(near)

    links = LinkPool(connect)
    with links.conversation() as link:
        link.send_ahead(Cancel("first"), Cancel("second"))
    yield links, far_ends
    links.close()


def test_they_arrive_at_once_and_in_order(agent):
    _, (far,) = agent
    assert [far.receive(Cancel), far.receive(Cancel)] == [Cancel("first"), Cancel("second")]


def test_their_conversations_do_not_send_them_again(agent):
    links, (far,) = agent
    for name in ("first", "second"):
        far.send(JobIds([far.receive(Cancel).job]))
        with links.conversation(Cancel(name)) as link:
            link.send(Cancel(name))
            assert link.receive(JobIds).jobs == [name]
    links.close()
    with pytest.raises(LinkLost):
        far.receive(Cancel)


@pytest.mark.parametrize("opening", [None, Cancel("second"), Cancel("other")])
def test_no_other_conversation_gets_their_link(agent, opening):
    links, far_ends = agent
    with links.conversation(opening):
        assert len(far_ends) == 2


def test_abandoning_them_closes_their_link(agent):
    links, (far,) = agent
    links.abandon(Cancel("first"))
    far.receive(Cancel), far.receive(Cancel)
    with pytest.raises(LinkLost, match="closed"):
        far.receive(Cancel)
