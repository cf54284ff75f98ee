"""`data=` on hosts that share no disk: each kind of source, volumes, the cache, and what is refused."""

import os
import time
from pathlib import Path

import pytest

import gpupool as gp
from gpupool.protocol.inventory import Volume
from tests.support.files import texts, until
from tests.support.packages import write_files
from tests.support.pools import Machines
from tests.support.processes import wait_for


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Two SSH hosts, with a volume that the first keeps and one on a disk that both have."""
    folder = tmp_path_factory.mktemp("lab")
    (common := folder / "common").mkdir()
    machines = Machines(folder / "machines", "ssh", show=[common])
    inventory = machines.inventory()
    inventory.volumes = {
        "models": Volume(url=".gpupool/volumes/lab/models", kept_on="ssh"),
        "common": Volume(url=str(common)),
        "absent": Volume(url="/no/such/disk"),
    }
    machines.attached, machines.common = gp.Runner(inventory), common
    machines.attached.wait_ready()
    yield machines
    machines.attached.close()
    machines.close()


@pytest.fixture
def runner(lab, project):
    with lab.attached:
        yield lab.attached


@pytest.fixture
def volume(request):
    """A folder of its own in the volume that the first host keeps."""
    return f"volume:models/{request.node.name}"


# This file calls `storage_path`, which would make every job from it share its folders.
on_both = gp.distributed(gpus=2, nodes=2, torch=False, shared=False)


def read_data():
    return texts("data")


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


read_on_both = on_both(read_data)
write_on_one = gp.function(write)


def test_a_local_folder_is_on_every_node(runner, project):
    write_files(project.parent, files := {"corpus/a.bin": "1", "corpus/deep/é b": "2", "corpus/empty": ""})
    found = read_on_both.options(data={"data": project.parent / "corpus"}).distributed()
    assert found == [{name.removeprefix("corpus/"): text for name, text in files.items()}] * 2


def test_a_local_file_is_a_file(runner, project):
    (project.parent / "weights.pt").write_text("w")
    read = gp.function(lambda: Path("models/start.pt").read_text(), data={"models/start.pt": "../weights.pt"})
    assert read() == "w"


def test_a_folder_of_the_project_that_is_data_is_not_also_sent_as_code(runner, project, monkeypatch):
    monkeypatch.setenv("GPUPOOL_SNAPSHOT_LIMIT", "16MB")
    write_files(project, {"data/large": "x" * (17 << 20)})
    assert gp.function(lambda: os.path.getsize("data/large"), data={"data": "./data"})() == 17 << 20


def test_data_does_not_come_home_as_output(runner, project):
    write_files(project.parent, {"corpus/a": "1"})
    job = gp.function(lambda: None, data={"in/data": "../corpus"}).submit()
    job.wait()
    assert os.listdir(job.fetch()) == []


def test_a_second_job_on_the_same_data_fetches_none(runner, project):
    write_files(project.parent, {"corpus/a": "what no other test has cached"})
    first, second = (read_on_both.options(data={"data": "../corpus"}).submit() for _ in range(2))
    assert first.result() == second.result()
    assert (first.logs() + second.logs()).count("has fetched") == 2


def test_after_an_edit_only_the_changed_file_is_fetched(runner, project):
    write_files(project.parent, {"corpus/large": "x" * 100_000, "corpus/small": "1", "corpus/gone": "."})
    read = read_on_both.options(data={"data": "../corpus"})
    read.distributed()
    write_files(project.parent, {"corpus/small": "22"})
    (project.parent / "corpus/gone").unlink()
    job = read.submit()
    assert job.result() == [{"large": "x" * 100_000, "small": "22"}] * 2
    assert job.logs().count("has fetched 2 B for data") == 2


def test_content_that_the_cache_has_under_another_source_is_not_fetched(runner, project):
    write_files(project.parent, {"one/a": "same content", "two/b": "same content"})
    read_on_both.options(data={"data": "../one"}).distributed()
    job = read_on_both.options(data={"data": "../two"}).submit()
    assert job.result() == [{"b": "same content"}] * 2 and "has fetched" not in job.logs()


def test_a_job_that_writes_over_its_input_does_not_change_the_next_jobs(runner, project):
    write_files(project.parent, {"corpus/a": "clean"})
    data = {"data": "../corpus"}
    on_both(write).options(data=data).distributed({"data/a": "dirty"})
    assert read_on_both.options(data=data).distributed() == [{"a": "clean"}] * 2


def test_a_file_that_a_job_adds_to_its_input_comes_home(runner, project):
    write_files(project.parent, {"corpus/a": "1"})
    job = write_on_one.options(data={"data": "../corpus"}).submit({"data/index": "made"})
    job.wait()
    assert texts(job.fetch()) == {"data/index": "made"}


def test_what_every_node_writes_to_a_volume_is_there_for_the_next_job(runner, volume):
    on_both(lambda: write({f"data/{os.environ['RANK']}": "x"})).options(data={"data": volume}).distributed()
    assert read_on_both.options(data={"data": volume}).distributed() == [{"0": "x", "1": "x"}] * 2


def test_a_node_does_not_fetch_what_it_has_written_to_a_volume(runner, volume):
    on_both(lambda: write({f"data/{os.environ['RANK']}": "12345"})).options(data={"data": volume}).distributed()
    job = read_on_both.options(data={"data": volume}).submit()
    job.wait()
    assert job.logs().count("has fetched 5 B") == 2


def test_two_jobs_at_once_that_write_different_files_both_keep_theirs(runner, volume, signals):
    @gp.function(data={"data": volume})
    def add(name, other):
        write({f"data/{name}": name})
        (signals / name).touch()
        until(signals / other)

    jobs = [add.submit("a", "b"), add.submit("b", "a")]
    assert [job.wait() for job in jobs] == ["succeeded"] * 2
    assert gp.function(read_data, data={"data": volume})() == {"a": "a", "b": "b"}


def test_a_file_that_a_job_deletes_leaves_the_volume(runner, volume):
    write_on_one.options(data={"data": volume})({"data/old/a": "1", "data/b": "2"})
    gp.function(os.remove, data={"data": volume})("data/old/a")
    assert read_on_both.options(data={"data": volume}).distributed() == [{"b": "2"}] * 2


def test_a_folder_can_take_the_name_of_a_volumes_file(runner, volume):
    write_on_one.options(data={"data": volume})({"data/model": "a file"})
    gp.function(lambda: (os.remove("data/model"), write({"data/model/shard": "x"})), data={"data": volume})()
    assert read_on_both.options(data={"data": volume}).distributed() == [{"model/shard": "x"}] * 2


def test_a_job_does_not_delete_what_another_has_written_since(runner, volume, signals):
    @gp.function(data={"data": volume})
    def remove_later():
        print("started", flush=True)
        until(signals / "go")
        os.remove("data/a")

    write_on_one.options(data={"data": volume})({"data/a": "first"})
    slow = remove_later.submit()
    wait_for(lambda: "started" in slow.logs())
    write_on_one.options(data={"data": volume})({"data/a": "second"})
    (signals / "go").touch()
    slow.result()
    assert gp.function(read_data, data={"data": volume})() == {"a": "second"}


def test_a_file_that_a_job_was_cut_off_in_leaves_the_volumes_own_whole(runner, volume):
    @gp.function(data={"data": volume})
    def stall():
        with open("data/model", "w") as file:
            print("ha", file=file, end="", flush=True)
            print("stalled", flush=True)
            time.sleep(600)

    write_on_one.options(data={"data": volume})({"data/model": "whole"})
    job = stall.submit()
    wait_for(lambda: "stalled" in job.logs())
    job.cancel()
    assert gp.function(read_data, data={"data": volume})() == {"model": "whole"}
    assert texts(job.fetch()) == {"not-in-volume/data/model.unfinished": "ha"}


def test_a_volume_has_a_running_jobs_files_once_they_are_committed(runner, volume):
    @gp.function(data={"data": volume})
    def train():
        write({"data/epoch-1": "w"})
        gp.runtime.commit()
        print("committed", flush=True)
        time.sleep(600)

    job = train.submit()
    wait_for(lambda: "committed" in job.logs())
    assert gp.function(read_data, data={"data": f"{volume}:ro"})() == {"epoch-1": "w"}
    job.cancel()


def test_what_a_volume_cannot_take_fails_the_job_and_comes_home(runner, volume, lab, signals):
    @gp.function(data={"data": volume})
    def collide():
        write({"data/result/a": "a day's work"})
        print("written", flush=True)
        until(signals / "go")

    job = collide.submit()
    wait_for(lambda: "written" in job.logs())
    write_files(lab.hosts[0].home / ".gpupool/volumes/lab", {f"{volume.removeprefix('volume:')}/result": "a file"})
    (signals / "go").touch()
    with pytest.raises(gp.JobError, match="could not write to volume:models.*in not-in-volume/data"):
        job.result()
    assert texts(job.fetch()) == {"not-in-volume/data/result/a": "a day's work"}


def test_a_volume_on_a_disk_that_all_hosts_have_is_used_as_it_is(runner, lab):
    on_both(lambda: write({f"data/{os.environ['RANK']}": "x"})).options(
        data={"data": "volume:common/run"}
    ).distributed()
    assert texts(lab.common / "run") == {"0": "x", "1": "x"}


def test_a_job_waits_for_the_one_whose_output_it_reads_and_holds_no_slot_meanwhile(runner, signals):
    @on_both
    def train():
        until(signals / "go")
        write({f"out/{os.environ['RANK']}": "shard"})

    first = train.submit()
    second = read_on_both.options(data={"data": f"job:{first.id}/out"}).submit()
    assert on_both(gp.runtime.get_node_rank).distributed() == [0, 1]
    assert second.status() == "queued"
    (signals / "go").touch()
    assert second.result() == [{"0": "shard", "1": "shard"}] * 2


def test_a_job_fails_without_starting_if_the_one_that_it_waits_for_does(runner, signals):
    first = gp.function(lambda: (until(signals / "go"), 1 / 0)).submit()
    second = read_on_both.options(data={"data": first}).submit()
    (signals / "go").touch()
    with pytest.raises(gp.JobError, match=f"cannot use job:{first.id} as data: that job has failed"):
        second.result()
    assert second.record.started is None


def test_a_path_that_a_jobs_output_lacks_fails_the_next_before_it_starts(runner):
    first = write_on_one.submit({"out/model": "w"})
    second = read_on_both.options(data={"data": f"job:{first.id}/output"}).submit()
    with pytest.raises(gp.JobError, match="there is nothing there. That job has out"):
        second.result()
    assert second.record.started is None


def test_a_job_that_waits_can_be_cancelled(runner, signals):
    first = gp.function(until).submit(signals / "go")
    second = read_on_both.options(data={"data": first}).submit()
    second.cancel()
    (signals / "go").touch()
    assert (first.wait(), second.status()) == ("succeeded", "cancelled")


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("./nowhere", "There is no file or folder .*nowhere"),
        ("volume:model", "has no volume 'model'. Did you mean"),
        ("volume:models/nowhere:ro", "there is nothing there. Check its name"),
        ("volume:absent", "has no folder /no/such/disk, which is volume:absent. Make or mount it"),
        ("job:0101-000000-00000000", "has no job .* `gpupool jobs` lists them"),
    ],
)
def test_a_source_that_is_missing_is_refused_and_no_job_is_made(runner, source, said):
    before = len(runner.jobs())
    with pytest.raises(gp.SpecError, match=said):
        read_on_both.options(data={"data": source}).submit()
    assert len(runner.jobs()) == before


def test_data_that_is_larger_than_the_disk_is_refused(runner, lab, volume):
    huge = lab.hosts[0].home / ".gpupool/volumes/lab" / volume.removeprefix("volume:") / "huge"
    huge.parent.mkdir(parents=True)
    with huge.open("wb") as sparse:
        sparse.truncate(8 << 40)
    with pytest.raises(gp.SpecError, match=r"has room for .* has 8\.8 TB\. Name a part of it"):
        read_on_both.options(data={"data": volume}).submit()
    huge.unlink()


def test_the_caches_of_hugging_face_and_torch_lie_in_the_nodes_cache(runner, lab):
    found = gp.function(lambda: [os.environ[name] for name in ("HF_HOME", "TORCH_HOME")])()
    assert all(Path(folder).is_relative_to(lab.root(0) / "cache") for folder in found)


def test_a_library_cache_that_the_user_has_placed_stays(runner):
    assert gp.function(lambda: os.environ.get("HF_HOME"), env={"XDG_CACHE_HOME": "/models"})() is None


def test_shared_nodes_see_one_working_folder_and_one_output_folder_at_the_same_paths(runner):
    @on_both
    def pass_on():
        output = Path(os.environ["GPUPOOL_OUTPUT_DIR"])
        own, other = os.environ["RANK"], str(1 - gp.runtime.get_global_rank())
        write({f"work-{own}": own, output / f"out-{own}": own})
        until(f"work-{other}"), until(output / f"out-{other}")
        return os.getcwd(), str(output)

    job = pass_on.options(shared=True).submit()
    first, second = job.result()
    assert first == second
    assert texts(job.fetch()) == {"work-0": "0", "work-1": "1", "out-0": "0", "out-1": "1"}


def test_shared_nodes_read_their_data_and_see_one_volume(runner, volume, project):
    @on_both
    def pass_on():
        if os.environ["RANK"] == "1":
            write({"models/draft": texts("data")["a"]})
            os.rename("models/draft", "models/copy")
        until("models/copy")
        return texts("data"), texts("models")

    write_files(project.parent, {"corpus/a": "1"})
    found = pass_on.options(shared=True, data={"data": "../corpus", "models": volume}).distributed()
    assert found == [({"a": "1"}, {"copy": "1"})] * 2
    assert gp.function(read_data, data={"data": volume})() == {"copy": "1"}


def test_every_node_can_write_to_the_storage_path_and_that_comes_home(runner):
    save = on_both(lambda: write({f"{gp.runtime.storage_path()}/{os.environ['RANK']}": "x"}))
    job = save.options(shared=None).submit()
    job.result()
    assert texts(job.fetch()) == {"storage/0": "x", "storage/1": "x"}


def test_the_storage_path_is_refused_where_the_nodes_would_each_have_their_own(runner):
    with pytest.raises(gp.JobError, match="share no folder and have no bucket. Submit it with shared=True"):
        on_both(gp.runtime.storage_path).distributed()


def test_data_works_with_no_stack_and_leaves_the_callers_folder_alone(project):
    write_files(project.parent, {"corpus/a": "1"})
    assert gp.function(read_data, data={"data": "../corpus"}, remote=False)() == {"a": "1"}
    assert not os.path.lexists("data")
