"""What comes home from the folder that a job ran in."""

import json
import sys

import pytest

from gpupool.node.files import listing
from gpupool.node.store import Store
from gpupool.node.workdirs import Workdirs
from tests.support.commands import run
from tests.support.packages import write_files


@pytest.mark.parametrize("place", [".venv", "tools/any name", "."])
def test_no_virtual_environment_comes_home(tmp_path, place):
    store, output = Store(tmp_path), tmp_path / "job" / "output"
    (store.blobs / "empty").write_text(json.dumps({}))
    with Workdirs(tmp_path, store).borrow("empty", "a", "project", output, print) as code:
        run(sys.executable, "-m", "venv", "--without-pip", code / "project" / place)
        write_files(code / "project", {"model.pt": "", "tools/log": "", "env/conda-meta/history": "", "env/lib/a": ""})
    assert listing(output).keys() == {"model.pt", "tools/log"}
