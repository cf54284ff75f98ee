"""Data on the clouds: volumes and checkpoints on booted nodes, and buckets from nodes that have no role."""

import os
from pathlib import Path

import pytest

import gpupool as gp
from gpupool.stack.accounts import Accounts
from tests.emulators.gcp import USER_TOKEN
from tests.support.buckets import SCHEMES, create_bucket, object_store
from tests.support.checkpoints import kill_in_second_checkpoint
from tests.support.clouds import stack_of
from tests.support.commands import gpupool
from tests.support.fleet import Fleet
from tests.support.packages import write_files
from tests.support.pools import Machines
from tests.support.processes import wait_for


@gp.function(torch=False)
def texts(*folders):
    return {str(path): path.read_text() for each in folders for path in Path(each).rglob("*") if path.is_file()}


@pytest.fixture
def corpus(cloud):
    """The URL of a folder in a bucket of the user's own."""
    create_bucket(cloud, "lab-data")
    for key, content in {"val/a": b"1", "val/deep/b": b"2", "val/empty": b"", "validation/c": b"3"}.items():
        object_store(cloud, "lab-data").put(key, content)
    return f"{SCHEMES[cloud.name]}://lab-data/val"


CORPUS = {"in/a": "1", "in/deep/b": "2", "in/empty": ""}


@pytest.mark.long
def test_a_volume_outlives_its_stack_and_a_checkpoint_its_node(cloud, project, corpus):
    @gp.function(torch=False, data={"models": "volume:models"})
    def prepare():
        Path("models/tokenizer").write_text("made by a job")
        return gp.runtime.storage_path()

    create_bucket(cloud, "not-named")
    write_files(project.parent, {"labels/x": "from the laptop"})
    stack = stack_of(cloud, nodes=2, buckets=corpus, limits={"volumes": {"models": "auto"}})
    with Fleet(cloud, project.parent / "hosts"):
        with stack.up() as runner:
            first = prepare.submit()
            assert first.result() == f"{runner.inventory.storage[cloud.name].url}jobs/{first.id}/storage"
            bucket, _, prefix = first.result().partition("://")[2].partition("/")
            object_store(cloud, bucket).put(f"{prefix}/run/checkpoint", b"as Ray writes it")
            assert (first.fetch() / "storage/run/checkpoint").read_text() == "as Ray writes it"

            data = {"in": corpus, "labels": "../labels", "first": first}
            assert texts.options(data=data)(*data) == {
                **CORPUS,
                "labels/x": "from the laptop",
                "first/storage/run/checkpoint": "as Ray writes it",
            }
            with pytest.raises(gp.SpecError, match="not-named.*add it to the pool's `buckets`"):
                texts.options(data={"in": f"{SCHEMES[cloud.name]}://not-named/val"}).submit()
        assert "These volumes of lab are kept" in gpupool("down", "lab", "--yes").stderr

        with stack.up() as runner:
            assert texts.options(data={"in": "volume:models"})("in") == {"in/tokenizer": "made by a job"}
            job = kill_in_second_checkpoint(runner, lambda: cloud.terminate(runner.nodes[1].instance_id))
            wait_for(lambda: job.status() == "queued")
        assert stack.up().job(job.id).result() == [{"shard-0": "step 1", "shard-1": "step 1"}] * 2
        stack.destroy()
    gpupool("volume", "get", "lab", "models", "got")
    assert (project / "got/tokenizer").read_text() == "made by a job"
    gpupool("volume", "rm", "lab", "models", "--yes")
    assert sorted(cloud.leftovers()) == ["buckets/lab-data", "buckets/not-named"]


@pytest.fixture
def host(cloud, project):
    """A runner on an SSH host that knows where the cloud is, and has no keys to it."""
    endpoints = {name: os.environ[name] for name in ("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST") if name in os.environ}
    machines = Machines(project.parent / "machines", "ssh", nodes=1, variables=endpoints)
    with machines.runner() as runner:
        yield runner
    machines.close()


def test_a_host_reads_a_bucket_with_the_keys_that_the_job_passes_on(cloud, corpus, host, monkeypatch):
    monkeypatch.setenv("CLOUDSDK_AUTH_ACCESS_TOKEN", USER_TOKEN)
    names = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"] if cloud.name == "aws" else ["CLOUDSDK_AUTH_ACCESS_TOKEN"]
    assert texts.options(data={"in": corpus}, secrets=names)("in") == CORPUS


def test_a_host_gets_none_of_the_callers_keys_unasked(corpus, host):
    with pytest.raises(gp.SpecError, match=r"lab-data.*pass on keys that may read it, with secrets=\['"):
        texts.options(data={"in": corpus}).submit()


@pytest.fixture
def here(cloud, project):
    """A runner on a local pool."""
    machines = Machines(project.parent / "machines", "local", nodes=1)
    with gp.Runner(machines.inventory(), Accounts("", [])) as runner:
        yield runner


def test_a_local_pool_reads_a_bucket_with_the_callers_own_credentials(corpus, here):
    assert texts.options(data={"in": corpus})("in") == CORPUS


def test_one_object_is_a_file(corpus, here):
    assert gp.function(Path("a.bin").read_text, data={"a.bin": f"{corpus}/a"})() == "1"


def test_an_object_that_was_replaced_is_fetched_again(cloud, corpus, here):
    read = texts.options(data={"in": corpus})
    read("in")
    object_store(cloud, "lab-data").put("val/a", b"9")
    job = read.submit("in")
    assert job.result() == {**CORPUS, "in/a": "9"} and "has fetched 1 B" in job.logs()


def test_a_source_that_changes_while_it_is_fetched_is_listed_again(gcp, project):
    def replace_once(request):
        if request.action == "storage.objects.get":
            gcp.on_request = None
            gcp.storage.store("lab-data", "val/a", b"newer")

    create_bucket(gcp, "lab-data")
    gcp.storage.store("lab-data", "val/a", b"older")
    gcp.on_request = replace_once
    with gp.Runner(Machines(project.parent / "machines", "local", nodes=1).inventory(), Accounts("", [])):
        assert texts.options(data={"in": "gs://lab-data/val"})("in") == {"in/a": "newer"}


@pytest.mark.parametrize(("rest", "said"), [("lab-data/va", "nothing there"), ("lab-date/val", "Check its name")])
def test_a_prefix_or_a_bucket_that_does_not_exist_is_refused(cloud, corpus, here, rest, said):
    with pytest.raises(gp.SpecError, match=said):
        texts.options(data={"in": f"{SCHEMES[cloud.name]}://{rest}"}).submit()
