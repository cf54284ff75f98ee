"""What real agents save to a bucket, and what comes back from it. The nodes are local, so nothing has to boot."""

import json
import os
import time
from pathlib import Path

import pytest

import gpupool as gp
from gpupool.clouds.provider import account_for
from gpupool.protocol.inventory import Storage
from gpupool.runner.nodes import wheels
from tests.emulators.gcp import USER_TOKEN
from tests.support.pools import Machines
from tests.support.processes import wait_for
from tests.support.watchdogs import metadata_server

SAVE_OFTEN = "from gpupool.node.head import archive; archive.SYNC_SECONDS = archive.RETRY_SECONDS = 0.2"


class Credentials:
    def credentials(self, _cloud):
        return account_for("gcp").bucket_credentials()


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
    while not gate.exists():
        time.sleep(0.02)
    with open(output / "last.ckpt", "w") as file:
        print("epoch 2, ha", file=file, end="", flush=True)
        (output / "train.log").write_text("saving")
        time.sleep(600)


def stalled(nodes, signals, **options):
    """A job on the head that is in the middle of its second save, of which the bucket knows."""
    job = stall_in_second_save.options(**options).submit(signals / "go")
    wait_for(lambda: f"jobs/{job.id}/output/last.ckpt" in nodes.objects)
    (signals / "go").touch()
    wait_for(lambda: b"train.log" in nodes.objects.get(f"jobs/{job.id}/manifest.json", b""))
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


def test_what_a_worker_kept_outlives_it_in_the_bucket(nodes):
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
    wait_for(lambda: [*nodes.root(1).glob("parts/*/archived")])
    nodes.lose(1)
    assert (nodes.attach().job(job.id).fetch() / "shard-1.pt").read_text() == "weights"


def test_a_job_can_expire_only_once_it_is_fetched(nodes, gcp):
    with nodes.attach():
        kept, fetched = (gp.function(lambda: Path("model.pt").write_text("x")).submit() for _ in range(2))
        kept.wait(), fetched.result(), fetched.fetch()
    wait_for(lambda: ("gpupool-results", f"records/{fetched.id}") in gcp.storage.custom_times)
    assert {key for _, key in gcp.storage.custom_times} == {key for key in [*nodes.objects] if fetched.id in key}
    assert f"jobs/{kept.id}/output/model.pt" in nodes.objects
