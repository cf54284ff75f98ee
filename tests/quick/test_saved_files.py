"""What nodes save to a store, and what a retry or a fetch makes of it."""

import itertools
import os

import pytest

from gpupool.errors import GpuPoolError
from gpupool.node.head.states import States
from gpupool.node.storage import pieces
from gpupool.node.storage.bulk import Progress
from gpupool.node.storage.download import DAMAGED, copy_listing
from gpupool.node.storage.folder_store import FolderStore
from gpupool.node.storage.manifests import latest_manifests, read_manifests
from gpupool.node.storage.merging import output_of, state_for
from gpupool.node.storage.saver import LocalState, Saver
from gpupool.node.storage.upload import CHANGED, local_files
from gpupool.protocol.stored import PIECE_BYTES, Listing
from gpupool.protocol.tree import scan
from tests.support.files import texts
from tests.support.packages import write_files

_serial = itertools.count()


class CountingStore(FolderStore):
    """Counts the bytes of the pieces that it is sent and asked for, and breaks down once it has had `most`."""

    batch = at_once = 1
    sent = read = 0
    most = float("inf")

    def put(self, objects):
        size = sum(len(each.file.getvalue()) for each in objects if "/pieces/" in each.key)
        if self.sent + size > self.most:
            raise OSError("the line is down")
        self.sent += size
        return super().put(objects)

    def get(self, spans):
        self.read += sum(span.size for span in spans if "/pieces/" in span.key)
        return super().get(spans)


@pytest.fixture
def store(tmp_path):
    return CountingStore(tmp_path / "store")


class Node:
    """One part of an attempt, which starts from the manifests `resume_from`."""

    def __init__(self, store, rank=0, attempt=1, resume_from=()):
        self.root = store.root.with_name(f"node-{next(_serial)}")
        self.output = self.root / "output"
        self.output.mkdir(parents=True)
        self.saver = Saver(store, attempt, rank, f"node-{rank}")
        if resume_from:
            state = state_for(read_manifests(store, resume_from), rank)
            copy_listing(store, state, self.root, Progress())
            self.saver.start_from(state, self.look())

    def look(self):
        tree = scan(self.root, ["output", "work"])
        return LocalState(local_files(self.root, tree), Listing({}, tree.folders, tree.links))

    def save(self, files=None):
        write_files(self.output, files or {})
        self.saver.save(self.look(), Progress())
        return self

    def offer(self):
        return self.saver.offer().manifest


def fetched(store, succeeded=False):
    home = store.root.with_name(f"home-{next(_serial)}")
    assert copy_listing(store, output_of(latest_manifests(store).values(), succeeded), home, Progress()) == {}
    return texts(home)


def test_a_part_with_no_files_stores_nothing(store):
    Node(store).save()
    assert not store.root.exists()


def test_a_renamed_file_is_not_sent_again(store):
    node = Node(store).save({"tmp/model": "12345"})
    (node.output / "tmp").rename(node.output / "final")
    node.save()
    assert (store.sent, fetched(store, succeeded=True)) == (5, {"final/model": "12345"})


def test_a_log_sends_only_what_it_has_gained(store):
    Node(store).save({"a.log": "first\n"}).save({"a.log": "first\nsecond\n"})
    assert (store.sent, fetched(store)) == (13, {"a.log": "first\nsecond\n"})


def test_a_log_that_is_written_anew_and_longer_is_not_taken_to_have_grown(store):
    Node(store).save({"metrics.csv": "a\n1\n"}).save({"metrics.csv": "a,b\n1,\n2,3\n"})
    assert fetched(store) == {"metrics.csv": "a,b\n1,\n2,3\n"}


def test_a_logs_short_pieces_are_joined_and_the_store_drops_them(store):
    node, text = Node(store), ""
    for line in range(3 * pieces.MOST_SHORT_PIECES):
        text += f"{line}\n"
        node.save({"a.log": text}).saver.prune(kept=1)
    assert len(store.list("saved/pieces").files) <= pieces.MOST_SHORT_PIECES + 1
    assert fetched(store) == {"a.log": text}


def test_an_upload_that_broke_off_goes_on_where_it_was(store):
    content = "a" * PIECE_BYTES + "b" * PIECE_BYTES + "c"
    node, store.most = Node(store), PIECE_BYTES
    with pytest.raises(OSError, match="line is down"):
        node.save({"model": content})
    assert latest_manifests(store) == {}
    store.most = float("inf")
    node.save()
    assert (store.sent, fetched(store) == {"model": content}) == (len(content), True)


def test_a_file_that_changes_before_it_is_read_keeps_its_last_version(store):
    node = Node(store).save({"model": "whole"})
    write_files(node.output, {"model": "the next"})
    listed = node.look()
    write_files(node.output, {"model": "to"})
    assert node.saver.save(listed, Progress()) == {"output/model": CHANGED}
    assert latest_manifests(store).popitem()[1].listing.files["output/model"].size == len("whole")


def test_a_damaged_piece_is_named_and_leaves_no_file(store, tmp_path):
    Node(store).save({"model": "weights"})
    next(store.root.glob("saved/pieces/*/*")).write_text("weighty")
    listing = output_of(latest_manifests(store).values(), succeeded=True)
    assert copy_listing(store, listing, tmp_path / "home", Progress()) == {"model": DAMAGED}
    assert os.listdir(tmp_path / "home") == []


def test_a_second_fetch_reads_only_what_is_not_here_yet(store, tmp_path):
    node = Node(store).save({"old": "12345"})
    for _ in range(2):
        copy_listing(store, output_of(latest_manifests(store).values(), False), tmp_path / "home", Progress())
        node.save({"new": "678"})
    assert store.read == 8


def test_a_deleted_checkpoint_comes_home_until_a_state_without_it_is_committed(store):
    node = Node(store).save({"step-1": "whole"})
    (node.output / "step-1").unlink()
    node.save({"step-2": "one of its files"}).saver.prune(kept=1)
    assert fetched(store).keys() == {"step-1", "step-2"}
    node.saver.forget_deleted(node.saver.manifest.deleted)
    assert fetched(store).keys() == {"step-2"}


def test_a_file_that_only_one_of_its_writers_has_deleted_stays(store):
    Node(store, 0).save({"both": "x"})
    other = Node(store, 1).save({"both": "x", "own": "y"})
    (other.output / "both").unlink(), (other.output / "own").unlink()
    other.save()
    assert fetched(store, succeeded=True) == {"both": "x"}


def test_a_file_makes_way_for_another_nodes_folder_of_its_name(store):
    Node(store, 0).save({"out": "a file"}), Node(store, 1).save({"out/shard": "x"})
    assert fetched(store) == {"out.from-file": "a file", "out/shard": "x"}


def test_a_retry_gets_all_nodes_files_and_of_one_name_that_of_its_own_rank(store):
    state = [Node(store, rank).save({"rng": str(rank), f"shard-{rank}": "x"}).offer() for rank in range(2)]
    assert texts(Node(store, 1, 2, state).output) == {"rng": "1", "shard-0": "x", "shard-1": "x"}


def test_what_a_retry_writes_over_on_one_node_counts_before_the_other_nodes_stale_copies(store):
    state = [Node(store, 0).save({"last": "old"}).offer()]
    Node(store, 0, 2, state).save(), Node(store, 1, 2, state).save({"last": "new"})
    assert fetched(store) == {"last": "new"}


def test_what_no_retry_got_comes_home_under_another_name(store):
    first = Node(store).save({"step-1/model": "1"})
    state = [first.offer()]
    first.save({"step-2/model": "half a checkpoint"})
    Node(store, 0, 2, state).save({"step-3/model": "3"})
    assert fetched(store, succeeded=True).keys() == {"step-1/model", "step-2/model.from-attempt-1", "step-3/model"}


def test_a_manifest_of_a_newer_format_is_refused(store):
    path = store.root / Node(store).save({"a": "1"}).offer()
    path.write_text(path.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(GpuPoolError, match="has format 2.*Upgrade gpupool"):
        latest_manifests(store)


def commit(states, node, files):
    states.add([node.save(files).saver.offer()])
    node.saver.keep([key for state in states.kept for key in state.manifests])
    node.saver.prune(kept=1)


def retry_of(store, attempt):
    states = States(store, attempt)
    states.load()
    return states, Node(store, 0, attempt, states.kept[-1].manifests)


def test_the_store_holds_three_versions_of_a_checkpoint_that_is_written_over(store):
    states, node = States(store, 1), Node(store)
    for step in range(6):
        commit(states, node, {"last": str(step)})
    assert sorted(path.read_text() for path in store.root.glob("saved/pieces/*/*")) == ["3", "4", "5"]


def test_a_log_that_grows_pushes_no_checkpoint_out(store):
    states, node = States(store, 1), Node(store)
    commit(states, node, {"last": "1"})
    for lines in range(1, 6):
        commit(states, node, {"last": "2", "a.log": "x" * lines})
    assert [texts(Node(store, 0, 2, state.manifests).output) for state in states.kept] == [
        {"last": "1"},
        {"last": "2", "a.log": "xxxxx"},
    ]


def test_a_retry_that_only_wrote_its_settings_before_it_failed_still_goes_back(store):
    states, node = States(store, 1), Node(store)
    for text in ("whole" * 100, "torn" * 100):
        commit(states, node, {"last": text})
    states, node = retry_of(store, 2)
    for run in range(4):
        commit(states, node, {f"settings-{run}": "lr"})
    assert states.fall_back(node.saver.offer().written_bytes)
    assert texts(retry_of(store, 3)[1].output) == {"last": "whole" * 100}


def test_a_retry_that_has_committed_a_checkpoint_of_its_own_never_goes_back(store):
    states, node = States(store, 1), Node(store)
    for step in "12":
        commit(states, node, {"last": step})
    states, node = retry_of(store, 2)
    commit(states, node, {"last": "3"})
    assert states.fall_back(written_bytes=0) is None


def test_the_only_state_is_never_dropped(store):
    commit(States(store, 1), Node(store), {"last": "a day's work"})
    assert retry_of(store, 2)[0].fall_back(0) is None


def test_pruning_earlier_attempts_keeps_what_a_later_state_has_inherited(store):
    states, node = States(store, 1), Node(store)
    commit(states, node, {"tokenizer": "from the first", "last": "1"})
    for attempt in (2, 3, 4, 5):
        states, node = retry_of(store, attempt)
        states.prune(before_attempt=attempt)
        commit(states, node, {"last": str(attempt) * 20})
    assert texts(retry_of(store, 6)[1].output) == {"tokenizer": "from the first", "last": "5" * 20}
    assert "1" not in [path.read_text() for path in store.root.glob("saved/pieces/*/*")]
