"""A few seeds of the chaos test, and the parts of it that could hide a fault. `make bench ROWS=chaos` runs 200."""

import os
import subprocess
import sys
import time

import pytest

from tests.chaos import plan, train
from tests.chaos.pools import Clock
from tests.chaos.seeds import Seeds

# Between them: every fault, a killed `down`, and commands that race one. The last two are on a cloud.
SEEDS = [4, 16, 26, 49, 68]


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    return Seeds(tmp_path_factory.mktemp("chaos"))


@pytest.mark.long
@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_is_lost_or_left_running(seeds, seed):
    outcome = seeds.run(seed)
    if outcome.violations:
        pytest.fail(outcome.report(), pytrace=False)
    assert outcome.files, outcome.report()


def test_a_file_that_is_cut_short_or_mixes_two_epochs_is_not_whole(tmp_path):
    first, second = (train.file_content({"epoch": epoch}) for epoch in (1, 2))
    path = tmp_path / "last.ckpt"
    for content, header in [(first, {"epoch": 1}), (b"", None), (first[:-1], None), (second[:99] + first[99:], None)]:
        path.write_bytes(content)
        assert train.read_header(path) == header


@pytest.mark.parametrize("seconds", [plan.JUMP_SECONDS, -plan.JUMP_SECONDS])
def test_a_clock_jump_moves_the_wall_clock_and_new_file_times_only(seeds, tmp_path, seconds):
    code = (
        "import os, time\n"
        "open('new', 'w'), open('set', 'w'), os.utime('set', (1e9, 1e9))\n"
        "print(time.time(), time.monotonic(), *(os.stat(name).st_mtime for name in ('old', 'new', 'set')))"
    )
    clock = Clock(tmp_path / "clock", seeds.folder / "clock.so")
    (tmp_path / "old").touch()
    clock.jump(seconds)
    env = {**os.environ, "LD_PRELOAD": str(clock.library)}
    shown = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=env, text=True)
    expected = [time.time() + seconds, time.monotonic(), time.time(), time.time() + seconds, 1e9]
    assert [*map(float, shown.split())] == pytest.approx(expected, abs=600)
