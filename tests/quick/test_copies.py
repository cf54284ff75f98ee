"""Copying a folder that a job is changing, at moments that a test with real ranks cannot choose."""

import functools
import os
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpupool.errors import GpuPoolError
from gpupool.protocol.transfer import FileHeader, FileTrailer, receive_files, send_listed
from gpupool.protocol.tree import apply_layout
from gpupool.protocol.wire import Empty, Link
from gpupool.util.files import listing
from tests.support.packages import write_files
from tests.support.processes import wait_for


def test_a_file_arrives_although_its_folder_is_removed_meanwhile(tmp_path):
    (tmp_path / "checkpoint").mkdir()
    sender, receiver = map(Link, socket.socketpair())
    with ThreadPoolExecutor() as threads, sender.stream:
        receiving = threads.submit(receive_files, receiver, tmp_path)
        sender.send(FileHeader("checkpoint/shard", size=2, mode=0o644))
        sender.write(b"a")
        wait_for(lambda: any(path.is_file() for path in tmp_path.rglob("*")))
        shutil.rmtree(tmp_path / "checkpoint")
        sender.write(b"b")
        sender.send(FileTrailer(whole=True))
        sender.send(Empty())
        receiving.result()
    assert (tmp_path / "checkpoint" / "shard").read_bytes() == b"ab"


def copy_over_a_link(source, target, meanwhile=lambda: None):
    """Returns what the sender says is missing."""
    sender, receiver = map(Link, socket.socketpair())
    with ThreadPoolExecutor() as threads, sender.stream, receiver.stream:
        sending = threads.submit(send_listed, sender, source, listing(source))
        # The sender now waits in the middle of its first file, if that is large.
        receiver.stream.recv(1, socket.MSG_PEEK)
        meanwhile()
        receive_files(receiver, target)
        return sending.result()


def test_a_file_that_is_written_to_during_its_copy_leaves_the_earlier_copy(tmp_path):
    write_files(tmp_path, {"job/last.ckpt": "2" * (8 << 20), "copy/last.ckpt": "1"})

    def start_the_next_save():
        with open(tmp_path / "job/last.ckpt", "r+") as file:
            file.write("3")

    os.utime(tmp_path / "job/last.ckpt", (1, 1))
    missing = copy_over_a_link(tmp_path / "job", tmp_path / "copy", start_the_next_save)
    assert missing == {"last.ckpt": "changed while it was copied"}
    assert os.listdir(tmp_path / "copy") == ["last.ckpt"] and (tmp_path / "copy/last.ckpt").read_text() == "1"


def test_a_file_that_a_rename_replaces_during_its_copy_still_arrives(tmp_path):
    write_files(tmp_path, {"job/last.ckpt": "2" * (8 << 20), "next": "3"})
    replace = functools.partial(os.replace, tmp_path / "next", tmp_path / "job/last.ckpt")
    assert copy_over_a_link(tmp_path / "job", tmp_path / "copy", replace) == {}
    assert (tmp_path / "copy/last.ckpt").read_text() == "2" * (8 << 20)


@pytest.mark.parametrize("links", [{"a": ".."}, {"a": "/tmp"}, {"a": ".", "a/b": ".."}, {"a": "b/.."}])
def test_no_link_that_a_node_sends_leads_out_of_the_copy(tmp_path, links):
    with pytest.raises(GpuPoolError, match="points outside"):
        apply_layout(tmp_path, {"folders": {}, "links": links})
