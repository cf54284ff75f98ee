"""What a node stores and shows of a job: on the disk before it is acknowledged, with no secret, and as plain text."""

import contextlib
import os
import time
from pathlib import Path
from urllib.parse import quote

import pytest

import gpupool as gp
from gpupool.cli.common import print_table
from gpupool.util.files import listing
from gpupool.util.terminal import printable
from tests.support.pools import Machines
from tests.support.processes import wait_for

SECRET = "hf_Zq8/w+Lk3'9x"


@pytest.fixture
def one(project):
    machines = Machines(project.parent / "machines", "local", nodes=1)
    yield machines
    machines.close()


def test_a_secret_is_masked_wherever_a_job_puts_it(pool, project, monkeypatch):
    @gp.distributed(gpus=2, nodes=2, torch=False, secrets=["TOKEN"])
    def leak():
        token = os.environ["TOKEN"]
        if os.environ["RANK"] == "0":
            time.sleep(600)
        print("using", token, {"token": token})
        raise RuntimeError(f"401 for https://hub/?token={quote(token, safe='')}", token)

    monkeypatch.setenv("TOKEN", SECRET)
    job = leak.submit()
    error = pytest.raises(gp.JobError, job.result).value
    assert "401 for https://hub/?token=***" in str(error) and error.__cause__.args[1] == "*" * len(SECRET)
    assert f"using {'*' * len(SECRET)}" in job.logs()
    job.report(), job.rescue()
    for folder in (project, pool.machines.root(0) / "jobs" / job.id):
        assert [name for name in listing(folder) if b"Zq8" in (folder / name).read_bytes()] == []


@pytest.mark.parametrize(
    ("name", "shown"), [("\x1b]0;title\x07.py", r"\x1b]0;title\x07.py"), (os.fsdecode(b"caf\xe9.py"), r"caf\xe9.py")]
)
def test_a_jobs_name_stays_text(one, project, capfd, name, shown):
    (project / name).write_text("raise ValueError(__file__)")
    with one.runner() as runner:
        job = runner.launch(name, gpus=1, torch=False)
        error = pytest.raises(gp.JobError, job.attend).value
        print_table(["NAME"], [[job.record.name]])
        texts = [*capfd.readouterr(), str(error), repr(job), job.report().read_text(), job._repr_html_()]
    assert all(shown in text and printable(text, keep="\n") == text for text in texts)


def test_a_corrupt_record_is_an_error_that_names_its_file_and_is_kept(one):
    with one.runner() as runner:
        broken, sound = (gp.function(abs).submit(-number) for number in (1, 2))
        broken.wait(), sound.wait()
        (record := one.root(0) / "jobs" / broken.id / "record.json").write_text('{"format": 1, "i')
        one.reboot(0)
        for look in (runner.jobs, lambda: runner.job(broken.id)):
            with pytest.raises(gp.CouldNotLook, match=f"{record} is corrupt"):
                look()
        assert runner.job(sound.id).result() == 2
    assert record.read_text() == '{"format": 1, "i'


def test_a_jobs_end_is_recorded_on_a_disk_that_is_full_to_the_last_byte(one, signals):
    (root := one.root(0)).mkdir()
    one.run_on(0, "mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", root)
    try:
        with one.runner() as runner:
            job = runner.launch("sh", ["-c", f"echo up; until [ -e {signals}/go ]; do sleep .1; done"], gpus=1)
            wait_for(lambda: "up" in job.logs() and (root / "reserve").exists())
            with contextlib.suppress(OSError), open(root / "filler", "wb", buffering=0) as filler:
                while filler.write(bytes(4096)):
                    pass
            (signals / "go").touch()
            ended = job.wait()
            one.reboot(0)
            assert runner.job(job.id).status() == ended
    finally:
        one.close()
        one.run_on(0, "umount", "--lazy", root)


RECORD_SYNCS = """
import os
fsync, replace, trace = os.fsync, os.replace, open("trace", "a", buffering=1)
os.fsync = lambda file: (fsync(file), trace.write(f"synced {os.fstat(file).st_ino}\\n"))
os.replace = lambda old, new: (trace.write(f"renaming {os.stat(old).st_ino} {new}\\n"), replace(old, new))
"""


def test_what_is_acknowledged_has_been_synced_to_the_disk(one, signals):
    one.runner().close()
    one.start_agent(0, RECORD_SYNCS)

    def unsynced(*paths):
        trace = (one.root(0) / "trace").read_text().splitlines()
        for index, line in enumerate(trace):
            assert not line.endswith("record.json") or f"synced {line.split()[1]}" in trace[:index]
        return [path for path in paths if f"synced {path.stat().st_ino}" not in trace]

    @gp.function
    def save():
        while not (signals / "go").exists():
            time.sleep(0.02)
        Path("model.pt").write_text("weights")

    with one.runner():
        job = save.submit()
        folder, snapshot = one.root(0) / "jobs" / job.id, one.root(0) / "blobs" / job.record.snapshot
        assert not unsynced(folder.parent, folder, folder / "request.json", folder / "call", snapshot)
        (signals / "go").touch()
        job.wait()
        assert not unsynced(*(folder / name for name in ("record.json", "results/0", "output", "output/model.pt")))


@pytest.mark.parametrize(
    "method", ["attempt.Attempt.run", "attempt.Attempt._earliest", "runs.price_of", "queue._conclude", "head.ended"]
)
def test_a_fault_of_the_heads_own_fails_the_job_is_logged_and_frees_the_pool(one, method):
    owner, _, name = method.rpartition(".")
    patch = f"""
from gpupool.node.head import attempt, head, queue, runs
sound = {owner}.{name}
def once(*arguments):
    {owner}.{name} = sound
    raise ZeroDivisionError("a bug")
{owner}.{name} = once
"""
    one.runner().close()
    one.start_agent(0, patch)
    with one.runner():
        with pytest.raises(gp.JobError, match="(?s)met a fault in gpupool.*ZeroDivisionError: a bug"):
            gp.function(gpus=2)(int)("not a number")
        assert gp.function(gpus=2)(abs)(-1) == 1
    assert "ZeroDivisionError: a bug" in (one.root(0) / "agent.log").read_text()


def test_retries_none_means_no_retry(one):
    with one.runner(), pytest.raises(gp.JobError, match="raised ValueError"):
        gp.function(retries=None, retry_on_error=True)(int)("not a number")
