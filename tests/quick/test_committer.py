"""When the files of a job's nodes together make a state."""

import queue
from types import SimpleNamespace

import pytest

from gpupool.node.head import committer
from gpupool.node.head.committer import Committer, is_clean_end
from gpupool.node.head.states import States
from gpupool.node.storage import finished
from gpupool.node.storage.finished import FileWatch
from gpupool.node.storage.folder_store import FolderStore
from gpupool.protocol.failures import Failure, FailureKind
from gpupool.protocol.parts import Committed, Heartbeat, LastSave, PartState
from gpupool.protocol.request import JobKind
from gpupool.protocol.tree import scan

QUIET, BUSY = Heartbeat(is_quiet=True, has_news=True), Heartbeat(has_news=True)


class Head:
    """A committer of two nodes, with the orders that it gives."""

    def __init__(self, folder, kind=JobKind.DISTRIBUTED):
        self.orders, self.remarks = queue.Queue(), []
        request = SimpleNamespace(kind=kind, retries=1, shared=False)
        job = SimpleNamespace(id="job", request=request, remark_once=self.remarks.append)
        self.states = States(FolderStore(folder), 1)
        self.committer = Committer(job, ["a", "b"], self.states, lambda _, order: self.orders.put(order))

    def hear(self, first, second):
        """Returns the order to commit, if it gives one."""
        self.committer.on_heartbeat("b", second)
        self.committer.on_heartbeat("a", first)
        return None if self.orders.empty() else [self.orders.get(), self.orders.get()][0]

    def answer(self, node, state=True):
        self.committer.on_committed(node, Committed(1, PartState(f"m/{node}/1") if state else None, "is busy"))


@pytest.fixture
def head(tmp_path):
    return Head(tmp_path)


def test_a_state_is_committed_once_every_node_is_quiet_and_has_saved(head):
    assert head.hear(QUIET, BUSY) is None
    assert head.hear(QUIET, QUIET).number == 1
    head.answer("a"), head.answer("b")
    assert head.orders.get(timeout=30).problem is None
    assert head.states.kept[0].manifests == ["m/a/1", "m/b/1"]


@pytest.mark.parametrize("is_lost", [False, True])
def test_no_state_is_committed_if_a_node_declines_or_is_lost(head, is_lost):
    head.hear(QUIET, QUIET)
    head.answer("a")
    head.committer.on_part_over("b") if is_lost else head.answer("b", state=False)
    assert head.orders.get(timeout=30).problem.startswith("node b") and head.states.kept == []


def test_a_call_to_commit_waits_for_every_rank_that_is_still_running(head):
    assert head.hear(Heartbeat(calls=1), Heartbeat()) is None
    assert head.hear(Heartbeat(calls=1), Heartbeat(is_done=True)).is_called_for


def test_in_a_ray_job_one_call_is_enough(tmp_path):
    assert Head(tmp_path, JobKind.RAY).hear(Heartbeat(calls=1), Heartbeat()).is_called_for


def test_a_job_that_never_pauses_is_committed_in_the_end_and_told_so(head, monkeypatch):
    monkeypatch.setattr(committer, "LONGEST_WAIT_SECONDS", 0)
    assert head.hear(BUSY, BUSY).even_if_busy and "gp.runtime.commit()" in head.remarks[0]


def left(was_quiet=False, by_itself=False, after_stop=False):
    return LastSave(PartState(), was_quiet, by_itself, after_stop)


STILL, KILLED, RAISED = left(was_quiet=True), left(), left(by_itself=True)
ANSWERED = left(by_itself=True, after_stop=True)
ERROR, NOTICE = Failure(FailureKind.RAISED, "", exit_code=1), Failure(FailureKind.PREEMPTED, "")
OUT_OF_MEMORY, LOST = Failure(FailureKind.DIED, "", exit_code=137), Failure(FailureKind.NODE, "")


@pytest.mark.parametrize(
    ("saves", "failure", "lost_one_wrote", "shared", "is_state"),
    [
        pytest.param([RAISED, RAISED], None, False, False, True, id="all returned"),
        pytest.param([STILL, STILL], OUT_OF_MEMORY, False, False, True, id="killed long after a checkpoint"),
        pytest.param([RAISED, STILL], ERROR, False, False, True, id="one saved and raised"),
        pytest.param([ANSWERED, ANSWERED], NOTICE, False, False, True, id="all saved at SIGTERM"),
        pytest.param([ANSWERED, None], LOST, False, False, True, id="the only writer saved at SIGTERM"),
        pytest.param([ANSWERED, KILLED], NOTICE, False, False, False, id="one was killed while it saved"),
        pytest.param([RAISED, STILL], OUT_OF_MEMORY, False, False, False, id="one died before its shard"),
        pytest.param([ANSWERED, None], LOST, True, False, False, id="a writer was lost"),
        pytest.param([RAISED, None], LOST, False, False, False, id="a node was lost in the first checkpoint"),
        pytest.param([ANSWERED, STILL], NOTICE, False, True, False, id="one was killed in a shared folder"),
    ],
)
def test_which_ends_leave_a_state(saves, failure, lost_one_wrote, shared, is_state):
    assert is_clean_end(saves, [True, lost_one_wrote], failure, shared) is is_state


@pytest.fixture
def is_quiet_after(tmp_path, monkeypatch):
    """Looks at the folder now and so many seconds later, and says whether it has then been quiet for five."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(finished, "time", SimpleNamespace(monotonic=lambda: clock.now))
    watch = FileWatch(tmp_path, lambda: scan(tmp_path))

    def look(seconds):
        watch.look()
        clock.now += seconds
        watch.look()
        return watch.is_quiet(5)

    return look


def test_a_folder_is_quiet_some_seconds_after_its_last_change(tmp_path, is_quiet_after):
    (tmp_path / "model.pt").write_text("w")
    assert (is_quiet_after(4), is_quiet_after(2)) == (False, True)


def test_a_log_does_not_disturb_the_quiet(tmp_path, is_quiet_after):
    (tmp_path / "train.log").write_text("step")
    assert is_quiet_after(0)


def test_a_half_written_file_disturbs_it_until_it_has_stalled_for_long(tmp_path, is_quiet_after):
    with open(tmp_path / "model.pt", "wb", buffering=0) as file:
        file.write(b"half")
        assert (is_quiet_after(30), is_quiet_after(finished.STALLED_SECONDS)) == (False, True)
