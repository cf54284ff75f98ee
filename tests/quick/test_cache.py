"""A node's cache of data."""

import os
import time
from types import SimpleNamespace

import pytest

from gpupool.node.data import cache_folder as choosing
from gpupool.node.data.cache import Cache, NoRoom, SourceChanged
from gpupool.node.retire import retire
from gpupool.node.storage.bulk import Progress, Stopped
from gpupool.node.storage.folder_store import FolderStore
from tests.support.packages import write_files
from tests.support.values import node_settings


@pytest.fixture
def cache(tmp_path):
    (tmp_path / "cache").mkdir()
    made = Cache(tmp_path / "cache")
    made.configure(limit_gib=250 / 2**30, has_disk_to_itself=False)
    return made


@pytest.fixture
def borrow(cache, tmp_path):
    """Borrows a copy of the source of that name, and counts in `fetched` the bytes that this took."""

    def borrow(name, files=None, writable=False, progress=None):
        write_files(tmp_path / name, files or {})
        store, borrow.progress = FolderStore(tmp_path / name), progress or Progress()
        return cache.borrow(name, store, store.list(""), writable, borrow.progress)

    return borrow


def use(borrow, name, size=100):
    """Returns how many bytes had to be fetched."""
    with borrow(name, {"file": name[0] * size} if size else None):
        return borrow.progress.done


def test_past_the_limit_what_was_used_longest_ago_goes(borrow):
    for name, size in [("a", 100), ("b", 100), ("a", 0), ("c", 100)]:
        use(borrow, name, size)
        time.sleep(0.01)
    assert (use(borrow, "a", 0), use(borrow, "b", 0)) == (0, 100)


def test_data_in_use_stays_although_it_is_over_the_limit(borrow):
    with borrow("large", {"file": "x" * 1000}) as copy:
        use(borrow, "other")
        assert (copy.files / "file").stat().st_size == 1000
    assert not copy.path.exists()


def test_readers_share_one_copy_and_writers_do_not(borrow):
    with borrow("a", {"file": "1"}) as one, borrow("a") as other:
        assert one is other
    with borrow("a", writable=True) as one, borrow("a", writable=True) as other:
        (one.files / "file").write_text("2")
        assert (other.files / "file").read_text() == "1"


def test_a_source_that_changes_leaves_the_copy_of_a_running_job_as_it_is(borrow):
    with borrow("a", {"file": "1"}) as running, borrow("a", {"file": "22"}) as later:
        assert [(each.files / "file").read_text() for each in (running, later)] == ["1", "22"]


def test_a_fetch_that_was_stopped_goes_on_with_the_files_that_are_left(borrow, monkeypatch):
    monkeypatch.setattr(FolderStore, "batch", 1)
    monkeypatch.setattr(FolderStore, "at_once", 1)
    first = Progress(is_stopped=lambda: first.done >= 3)
    with pytest.raises(Stopped), borrow("a", {str(number): "x" for number in range(20)}, progress=first):
        pass
    assert 0 < use(borrow, "a", 0) == 20 - first.done


def test_the_next_agent_finds_what_the_cache_holds(borrow, cache, tmp_path):
    use(borrow, "a")
    store, progress = FolderStore(tmp_path / "a"), Progress()
    with Cache(cache.folder).borrow("a", store, store.list(""), False, progress):
        assert progress.done == 0


def test_a_file_that_changes_after_it_was_listed_is_refused(cache, tmp_path):
    write_files(tmp_path / "a", {"file": "1"})
    store = FolderStore(tmp_path / "a")
    listed = store.list("")
    write_files(tmp_path / "a", {"file": "22"})
    with pytest.raises(SourceChanged, match="file changed"), cache.borrow("a", store, listed, False, Progress()):
        pass


def test_data_that_the_disk_cannot_hold_is_refused_before_any_is_fetched(borrow, tmp_path):
    write_files(tmp_path / "a", {"file": ""})
    os.truncate(tmp_path / "a/file", 4 << 40)
    with pytest.raises(NoRoom, match="needs 4.4 TB more"), borrow("a"):
        pass


def test_the_libraries_downloads_count_towards_the_limit(borrow, cache):
    write_files(
        cache.libraries, {"huggingface/hub/models--old/blob": "x" * 200, "huggingface/hub/models--new/blob": "x" * 100}
    )
    os.utime(cache.libraries / "huggingface/hub/models--old/blob", (0, 0))
    use(borrow, "a")
    cache.trim()
    assert (os.listdir(cache.libraries / "huggingface/hub"), use(borrow, "a", 0)) == (["models--new"], 0)


def test_a_home_on_the_network_gets_its_cache_on_a_local_disk_until_the_node_is_removed(tmp_path, monkeypatch):
    root, local = tmp_path / "home/nodes/stack/node", tmp_path / "nvme"
    root.mkdir(parents=True), local.mkdir()
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4"), SimpleNamespace(mountpoint=str(root), fstype="nfs4")]
    monkeypatch.setattr(choosing.psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(choosing, "LOCAL_FOLDERS", [str(local)])
    assert choosing.cache_folder(root, node_settings()).parent == local
    retire(str(root))
    assert os.listdir(local) == []
