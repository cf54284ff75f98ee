"""A job's report, from real jobs. tests/quick/test_report_figures.py has its arithmetic."""

import html
import os
import re
import time
from pathlib import Path

import pytest

import gpupool as gp
from gpupool.runner.jobs.timeline import timeline_of
from tests.support.pools import Machines
from tests.support.processes import wait_for


@pytest.fixture(scope="module")
def retried(tmp_path_factory):
    """A job whose first attempt commits a checkpoint, works on for 3 s and fails. With its report."""

    def train(rate, note, hf_token):
        output = Path(os.environ["GPUPOOL_OUTPUT_DIR"])
        if (output / "<b>model.pt").exists():
            print("".join(f"step {step}\n" for step in range(100_000)), "\x1b[1m10%\r100% done\x1b[0m", sep="")
            return
        (output / "<b>model.pt").write_bytes(bytes(2500))
        gp.runtime.commit()
        time.sleep(3)
        raise ValueError(note)

    folder = tmp_path_factory.mktemp("report")
    machines = Machines(folder / "machines", "local", nodes=1, gpus=1)
    (folder / "project").mkdir()
    with pytest.MonkeyPatch.context() as patch, machines.runner():
        patch.chdir(folder / "project")
        job = gp.function(train, retries=1, retry_on_error=True).submit(0.1, "<script>alert(1)</script>", "hunter22")
        assert job.wait() == "succeeded"
        yield job, job.report().read_text()
    machines.close()


def test_the_timeline_has_each_attempt_with_its_end(retried):
    first, second = timeline_of(retried[0].record, time.time())
    assert first.outcome.startswith("rank 0 on node main-0 raised ValueError") and second.outcome == "succeeded"
    assert "raised ValueError" in retried[1]


def test_the_time_after_the_last_checkpoint_is_lost(retried):
    first, second = timeline_of(retried[0].record, time.time())
    assert first.lost >= 2.9 and first.running > 0 and first.preparing > 0 and second.lost == 0


def test_it_has_the_arguments_but_for_a_secret(retried):
    assert "rate=0.1, note='<script>alert(1)</script>', hf_token=***" in html.unescape(retried[1])


def test_it_has_the_end_of_a_long_log_as_a_terminal_shows_it(retried):
    assert "step 99999\n100% done</pre>" in retried[1] and "step 99900" not in retried[1]


def test_it_lists_the_output(retried):
    assert re.search("&lt;b&gt;model.pt</td>.*2.5 kB", retried[1])


def test_it_plots_the_hosts_readings(retried):
    assert len(re.findall('<path d="M', retried[1])) == 2 and "Host memory, of" in retried[1]


def test_it_keeps_text_as_text_and_loads_nothing(retried):
    assert not re.search("<script|<b>|https?://|src=", retried[1])


def test_a_notebook_gets_the_plots(retried):
    assert "CPU use" in retried[0]._repr_html_() and "<html" not in retried[0]._repr_html_()


def test_an_attempt_that_a_lost_head_cut_short_is_on_the_timeline(project, signals):
    machines = Machines(project.parent / "machines", "local", nodes=1, gpus=1)
    with machines.runner():
        job = gp.function(lambda: time.sleep(600 * (os.environ["GPUPOOL_ATTEMPT"] == "1")), retries=1).submit()
        wait_for(job.usage)
        machines.reboot(0)
        assert job.wait() == "succeeded"
    first, second = timeline_of(job.record, time.time())
    assert "was restarted" in first.outcome and second.outcome == "succeeded"
