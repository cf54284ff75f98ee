"""Many connections over one stream, with both ends in this process."""

import os
import queue
import socket
import threading

import pytest

from gpupool.node.channels import WINDOW, Channels


class Ends:
    """A client's end and a node's. `damage` may change each frame that the node writes."""

    def __init__(self, damage=lambda frame: frame):
        self.dialled = queue.Queue()
        self.near, far = socket.socketpair()
        self.client = Channels(self.near.recv_into, self.near.sendall, None, is_client=True)
        node = Channels(far.recv_into, lambda frame: far.sendall(damage(frame)), self._dial, is_client=False)
        for end in (self.client, node):
            threading.Thread(target=end.run, daemon=True).start()

    def _dial(self, target):
        if target == ["nowhere"]:
            raise ConnectionRefusedError
        outer, inner = socket.socketpair()
        self.dialled.put(outer)
        return inner

    def connect(self, target="somewhere"):
        outer, inner = socket.socketpair()
        self.client.open([target], inner)
        return outer

    def pair(self):
        return self.connect(), self.dialled.get()


def send_and_close(stream, data):
    with stream:
        stream.sendall(data)


def test_a_channel_that_nobody_reads_holds_up_no_other_and_loses_nothing():
    ends, data = Ends(), os.urandom(3 * WINDOW)
    slow, source = ends.pair()
    sender = threading.Thread(target=send_and_close, args=[source, data])
    sender.start()
    sender.join(0.5)
    quick, other = ends.pair()
    other.sendall(b"past it")
    assert quick.recv(100) == b"past it" and sender.is_alive()
    assert slow.makefile("rb").read() == data


def test_an_answer_can_follow_the_end_of_the_question():
    here, there = Ends().pair()
    here.sendall(b"question")
    here.shutdown(socket.SHUT_WR)
    assert there.makefile("rb").read() == b"question"
    send_and_close(there, b"answer")
    assert here.makefile("rb").read() == b"answer"


def test_a_sender_learns_that_its_reader_has_left():
    here, there = Ends().pair()
    here.close()
    with pytest.raises(ConnectionError):
        there.sendall(bytes(3 * WINDOW))


def test_a_target_that_cannot_be_reached_closes_its_channel():
    assert Ends().connect("nowhere").recv(1) == b""


def test_every_channel_ends_with_the_stream():
    ends = Ends()
    here, there = ends.pair()
    ends.near.shutdown(socket.SHUT_RDWR)
    assert (here.recv(1), there.recv(1), ends.connect().recv(1)) == (b"", b"", b"")


def test_text_between_frames_is_skipped():
    here, there = Ends(lambda frame: b"You have mail.\n" + frame).pair()
    send_and_close(there, b"whole")
    assert here.makefile("rb").read() == b"whole"


@pytest.mark.parametrize("place", [3, 10, 16, 21, 50, 130])
def test_text_inside_a_frame_is_never_taken_for_data(place):
    ends = Ends(lambda frame: frame[:place] + b"You have mail.\n" + frame[place:])
    here, there = ends.pair()
    send_and_close(there, bytes(100))
    assert here.makefile("rb").read() == b"" and ends.client.garbled
