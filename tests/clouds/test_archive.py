"""What real agents save to a bucket, and what comes back from it. The nodes are local, so nothing has to boot."""

import json
import os
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

import gpupool as gp
from gpupool.clouds.provider import account_for
from gpupool.protocol.inventory import Storage
from gpupool.runner.nodes import wheels
from tests.emulators.gcp import USER_TOKEN
from tests.support.commands import run
from tests.support.files import until
from tests.support.pools import Machines, as_json
from tests.support.processes import wait_for
from tests.support.releases import unpack_package
from tests.support.watchdogs import metadata_server

SAVE_OFTEN = """
from gpupool.node.head import archive
from gpupool.node.host import part_saving
archive.SYNC_SECONDS = part_saving.SAVE_SECONDS = part_saving.RETRY_SECONDS = 0.2
"""


class Credentials:
    def credentials(self, _cloud):
        return account_for("gcp").bucket_credentials()


def from_the_bucket(inventory):
    """A runner of a stack whose nodes are gone."""
    return gp.Runner(replace(inventory, pools=[]), Credentials())


@pytest.fixture
def nodes(gcp, project, monkeypatch):
    """Two local nodes whose stack has a bucket. `attach` gives a new client, and `objects` is the bucket."""
    gcp.storage.create_bucket({"name": "gpupool-results"})
    for_a_bucket = wheels.pins("gs")
    monkeypatch.setattr(wheels, "pins", lambda _: for_a_bucket)
    machines = Machines(project.parent / "machines", "local", gpus=1)
    machines.runner().close()
    inventory = machines.inventory()
    inventory.storage = {"local": Storage(url="gs://gpupool-results/")}
    machines.attach = lambda: gp.Runner(inventory, Credentials())
    machines.objects = gcp.storage.objects["gpupool-results"]
    with metadata_server(lambda path: json.dumps({"access_token": USER_TOKEN})):
        for index in (0, 1):
            machines.start_agent(index, SAVE_OFTEN)
        machines.attach().wait_ready()
        yield machines
        machines.close()


@gp.function(gpus=1)
def stall_in_second_save(gate):
    output = Path(os.environ["GPUPOOL_OUTPUT_DIR"])
    if os.environ["GPUPOOL_ATTEMPT"] == "2":
        return (output / "last.ckpt").read_text(), (output / "last.ckpt").stat().st_mtime
    (output / "last.ckpt").write_text("epoch 1, whole")
    os.utime(output / "last.ckpt", (1234, 1234))
    gp.runtime.commit()
    print("committed", flush=True)
    while not gate.exists():
        time.sleep(0.02)
    with open(output / "last.ckpt", "w") as file:
        print("epoch 2, ha", file=file, end="", flush=True)
        (output / "train.log").write_text("saving")
        time.sleep(600)


def stalled(nodes, signals, **options):
    """A job on the head that is in the middle of its second save, of which the bucket knows."""
    job = stall_in_second_save.options(**options).submit(signals / "go")
    wait_for(lambda: "committed" in job.logs())
    (signals / "go").touch()
    wait_for(lambda: (job.fetch("while-running") / "train.log").exists())
    wait_for(lambda: b'"running"' in nodes.objects.get(f"records/{job.id}", b""))
    return job


def test_with_every_node_gone_fetch_gives_the_last_whole_checkpoint_and_says_how_old_it_is(nodes, signals, capfd):
    with nodes.attach():
        job = stalled(nodes, signals)
    nodes.lose(0), nodes.lose(1)
    assert (nodes.attach().job(job.id).fetch() / "last.ckpt").read_text() == "epoch 1, whole"
    said = capfd.readouterr().err
    assert "was last saved" in said and "last.ckpt is still being written" in said


def test_a_job_that_is_cancelled_in_the_middle_of_a_save_gets_the_whole_copy_back(nodes, signals):
    with nodes.attach():
        job = stalled(nodes, signals)
        job.cancel()
        home = job.fetch()
    assert [(home / name).read_text() for name in ("last.ckpt", "last.ckpt.unfinished")] == [
        "epoch 1, whole",
        "epoch 2, ha",
    ]


def test_a_retry_after_a_crash_in_the_middle_of_a_save_resumes_from_the_whole_copy(nodes, signals):
    with nodes.attach():
        job = stalled(nodes, signals, retries=1)
    nodes.start_agent(0, SAVE_OFTEN)
    assert nodes.attach().job(job.id).result() == ("epoch 1, whole", 1234)


def test_a_worker_whose_head_dies_saves_what_it_has(nodes):
    @gp.distributed(torch=False)
    def shard():
        if os.environ["RANK"] == "1":
            Path(os.environ["GPUPOOL_OUTPUT_DIR"], "shard-1.pt").write_text("weights")
            print("written", flush=True)
        time.sleep(600)

    with nodes.attach():
        job = shard.submit()
        wait_for(lambda: "written" in job.logs() and b"main-1" in nodes.objects.get(f"records/{job.id}", b""))
    nodes.lose(0)
    wait_for(lambda: not [*nodes.root(1).glob("parts/*")])
    nodes.lose(1)
    assert (nodes.attach().job(job.id).fetch() / "shard-1.pt").read_text() == "weights"


def test_what_a_node_kept_in_a_crash_outlives_it_in_the_bucket(nodes):
    @gp.function
    def train():
        Path("model.pt").write_text("weights")
        print("written", flush=True)
        time.sleep(600)

    nodes.start_agent(0)
    with nodes.attach():
        job = train.submit()
        wait_for(lambda: "written" in job.logs())
    nodes.start_agent(0)
    wait_for(lambda: [*nodes.root(0).glob("parts/*/archived")] and [*nodes.root(0).glob("jobs/*/archived")])
    nodes.lose(0), nodes.lose(1)
    assert (nodes.attach().job(job.id).fetch() / "model.pt").read_text() == "weights"


def test_a_job_can_expire_only_once_it_is_fetched(nodes, gcp):
    with nodes.attach():
        kept, fetched = (gp.function(lambda: Path("model.pt").write_text("x")).submit() for _ in range(2))
        kept.wait(), fetched.result(), fetched.fetch()
    wait_for(lambda: ("gpupool-results", f"records/{fetched.id}") in gcp.storage.custom_times)
    assert {key for _, key in gcp.storage.custom_times} == {key for key in [*nodes.objects] if fetched.id in key}
    assert [key for key in [*nodes.objects] if key.startswith(f"jobs/{kept.id}/saved/pieces/")]


def test_output_goes_from_each_node_to_the_bucket_and_none_through_the_head(nodes):
    @gp.distributed(torch=False)
    def shard():
        Path(f"shard-{os.environ['RANK']}.pt").write_text(f"weights of rank {os.environ['RANK']}")

    with nodes.attach():
        job = shard.submit()
        job.wait()
        on_head = [path.read_bytes() for path in (nodes.root(0) / "jobs").rglob("*") if path.is_file()]
        assert not any(b"weights of rank 1" in content for content in on_head)
        assert sorted(path.read_text() for path in job.fetch().iterdir()) == ["weights of rank 0", "weights of rank 1"]


def test_a_client_with_no_credentials_fetches_through_the_head(nodes):
    with nodes.attach() as runner:
        job = gp.function(lambda: Path("model.pt").write_text("weights")).submit()
        job.wait()
    with gp.Runner(runner.inventory) as runner:
        assert (runner.job(job.id).fetch() / "model.pt").read_text() == "weights"


def test_a_log_that_grows_is_not_sent_again(nodes, gcp, signals):
    @gp.function
    def chatter():
        with open("train.log", "w") as log:
            for text in ("x" * 500_000, "one line more"):
                print(text, flush=True)
                print(text, file=log, flush=True)
                until(signals / text[0])

    def holding(text):
        return [key for key, content in [*nodes.objects.items()] if text in content and "/pieces/" in key]

    sizes = []
    with nodes.attach():
        job = chatter.submit()
        wait_for(lambda: sum(nodes.objects.get(key, b"").count(b"x") for key in holding(b"xxx")) >= 1_000_000)
        gcp.on_request = lambda request: sizes.append(len(request.content or b""))
        (signals / "x").touch()
        wait_for(lambda: len(holding(b"one line more")) == 2)
        assert max(sizes) < 10_000
    assert from_the_bucket(nodes.attach().inventory).job(job.id).logs() == "x" * 500_000 + "\none line more\n"


def test_a_job_reads_the_output_of_one_whose_nodes_are_gone(nodes):
    with nodes.attach():
        first = gp.function(lambda: Path("model.pt").write_text("weights")).submit()
        first.wait()
    wait_for((nodes.root(0) / "jobs" / first.id / "archived").exists)
    for folder in [nodes.root(0) / "jobs" / first.id, *nodes.root(1).glob("copies/*")]:
        run("rm", "-r", folder)
    with nodes.attach():
        assert gp.function(Path("in/model.pt").read_text, data={"in": first})() == "weights"


def test_a_node_keeps_its_files_while_the_bucket_is_down_and_the_job_succeeds(nodes, gcp):
    gcp.fail("bucket")
    with nodes.attach():
        job = gp.function(lambda: Path("model.pt").write_text("weights")).submit()
        assert job.wait() == "succeeded" and "It keeps them" in job.logs()
        assert [(path.name, path.read_text()) for path in job.fetch().iterdir()] == [("model.pt", "weights")]


OLD_CLIENT = """
import os, pathlib, sys
import gpupool as gp
from gpupool.inventory import Inventory

@gp.distributed(gpus=2, torch=False)
def train():
    rank = gp.runtime.get_global_rank()
    (folder := pathlib.Path(os.environ["GPUPOOL_OUTPUT_DIR"], "step 9")).mkdir(exist_ok=True)
    (folder / f"{rank}.bin").write_bytes(bytes([rank]) * (9 << 20))
    print("saved")
    return rank

with gp.Runner(Inventory.model_validate_json(sys.argv[1])) as runner:
    runner.wait_ready()
    job = train.submit()
    job.wait()
print(job.id)
"""


def test_a_job_that_the_first_release_saved_to_a_bucket_comes_home_whole(gcp, project):
    gcp.storage.create_bucket({"name": "gpupool-results"})
    (project / "submit.py").write_text(OLD_CLIENT)
    with metadata_server(lambda path: json.dumps({"access_token": USER_TOKEN, "expires_in": 3600})):
        endpoints = {name: os.environ[name] for name in ("STORAGE_EMULATOR_HOST", "GCE_METADATA_HOST")}
        machines = Machines(project.parent / "machines", "ssh", gpus=1, variables=endpoints)
        inventory = machines.inventory()
        inventory.storage = {"ssh": Storage(url="gs://gpupool-results/")}
        env = {**os.environ, "PYTHONPATH": str(unpack_package("57815ad", project.parent / "release"))}
        job = run(sys.executable, "submit.py", as_json(inventory), env=env).stdout.strip()
        wait_for(lambda: b"succeeded" in gcp.storage.objects["gpupool-results"].get(f"records/{job}", b""))
        machines.close()
    found = from_the_bucket(inventory).job(job)
    fetched = {path.name: path.read_bytes() for path in (found.fetch() / "step 9").iterdir()}
    assert fetched == {"0.bin": bytes(9 << 20), "1.bin": b"\1" * (9 << 20)}
    assert (found.result(), found.logs().count("saved")) == ([0, 1], 2)
