"""The folder that a job runs in, and what comes home from it."""

import json
import shutil
import sys

import pytest

from gpupool.node.host.workdirs import Workdirs
from gpupool.node.storage.snapshots import SnapshotStore
from gpupool.util.files import listing
from tests.support.commands import run
from tests.support.packages import write_files


@pytest.mark.parametrize("place", [".venv", "tools/any name", "."])
def test_no_virtual_environment_comes_home(tmp_path, place):
    store, output = SnapshotStore(tmp_path), tmp_path / "job" / "output"
    (store.blobs / "empty").write_text(json.dumps({}))
    with Workdirs(tmp_path, store).borrow("empty", "a", "project", output, print) as work:
        run(sys.executable, "-m", "venv", "--without-pip", work.path / "project" / place)
        write_files(
            work.path / "project", {"model.pt": "", "tools/log": "", "env/conda-meta/history": "", "env/lib/a": ""}
        )
    assert listing(output).keys() == {"model.pt", "tools/log"}


@pytest.fixture
def borrow(tmp_path):
    """Lends the one working folder, with `main.py` holding a text and `data/table` never edited."""
    store = SnapshotStore(tmp_path)
    workdirs = Workdirs(tmp_path, store)

    def borrow(text):
        manifest = {"project/main.py": text, "project/data/table": "rows"}
        write_files(store.blobs, {text: text, "rows": "rows", f"with-{text}": json.dumps(manifest)})
        return workdirs.borrow(f"with-{text}", "a", "project", tmp_path / "output", print)

    return borrow


def test_after_an_edit_a_file_written_in_another_folder_comes_home(tmp_path, borrow):
    with borrow("first"):
        pass
    with borrow("second") as work:
        (work.path / "project/data/copy").write_text((work.path / "project/main.py").read_text())
    assert (tmp_path / "output/data/copy").read_text() == "second"


def test_a_folder_that_a_job_removed_is_back_after_an_edit(borrow):
    with borrow("first") as work:
        shutil.rmtree(work.path / "project/data")
    with borrow("second") as work:
        assert (work.path / "project/data/table").read_text() == "rows"
