"""The unused Ray cluster that nodes start after a Ray job, and the job that takes it."""

import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import gpupool as gp
from tests.support.pools import Machines
from tests.support.processes import alive, having, on_each, wait_for

RAYLET = "raylet/raylet"


def survey():
    """What an actor on each node sees, and a task that has a `runtime_env`."""
    import ray

    def look():
        import settings

        print("a worker of", os.environ["GPUPOOL_JOB_ID"])
        raylet = psutil.Process().parent()
        folders = {each.cwd() for each in raylet.children() if "RuntimeEnvAgent" in " ".join(each.cmdline())}
        return dict(os.environ, code=settings.VALUE, cwd=os.getcwd(), raylet=raylet.pid, agents_folders=folders)

    @ray.remote(num_gpus=1)
    class Looker:
        def look(self):
            return look()

    lookers = [Looker.remote() for _ in range(2)]
    task = ray.remote(runtime_env={"env_vars": {"SIZE": "small"}})(look).remote()
    actors = sorted(ray.get([looker.look.remote() for looker in lookers]), key=lambda seen: seen["GPUPOOL_NODE"])
    return SimpleNamespace(actors=actors, task=ray.get(task), driver=dict(os.environ))


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spare")
    made = Machines(folder / "machines", "local", gpus=1)
    (folder / "project").mkdir()
    with pytest.MonkeyPatch.context() as patch, made.runner():
        patch.chdir(folder / "project")
        patch.syspath_prepend(folder / "project")
        yield made
    made.close()


def count_gpus():
    import ray

    return ray.cluster_resources()["GPU"]


def spare_of(machines):
    """Its processes, once both nodes have a raylet. A job is run first if there is none."""
    if not all(map(machines.spare_ray, (0, 1))):
        gp.ray_launch(gpus=2)(count_gpus).distributed()
    wait_for(lambda: all(having(RAYLET, machines.spare_ray(index)) for index in (0, 1)), what="a spare cluster")
    return [*machines.spare_ray(0), *machines.spare_ray(1)]


def wait_until_gone(processes):
    wait_for(lambda: not any(alive(process.pid) for process in processes), what="the spare cluster to end")


def test_the_next_job_takes_the_spare_and_has_only_what_is_its_own(machines, monkeypatch):
    # One test checks it all: clusters are slow to start, and each xdist worker would set up a fixture again.
    def run(word, **env):
        Path("settings.py").write_text(f"VALUE = {word!r}")
        monkeypatch.setenv("PASSWORD", f"{word}-secret")
        job = gp.ray_launch(gpus=2, env={"WORD": word, **env}, secrets=["PASSWORD"])(survey).submit()
        return job, job.result()

    _, first = run("first", ONLY_FIRST="yes")
    spare = spare_of(machines)
    held = {value for variables in on_each(spare, psutil.Process.environ) for value in variables.values()}
    assert not held & {"first", "first-secret", first.driver["RAY_AUTH_TOKEN"]}
    sockets = [each for found in on_each(spare, psutil.Process.net_connections) for each in found]
    listening = {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == psutil.CONN_LISTEN}
    assert listening == {"127.0.0.1"}
    raylets = {process.pid: process.environ() for process in having(RAYLET, spare)}

    job, second = run("second")
    token = second.driver["RAY_AUTH_TOKEN"]
    assert {seen["raylet"] for seen in second.actors} == raylets.keys()
    assert {(each["RAY_AUTH_MODE"], each["RAY_AUTH_TOKEN"]) for each in raylets.values()} == {("token", token)}
    assert [seen["GPUPOOL_NODE"] for seen in second.actors] == ["main-0", "main-1"]
    assert second.task["SIZE"] == "small"
    for seen in [*second.actors, second.task]:
        assert (seen["WORD"], seen["PASSWORD"], seen["code"]) == ("second", "second-secret", "second")
        assert seen["GPUPOOL_JOB_ID"] == job.id and job.id in seen["GPUPOOL_OUTPUT_DIR"]
        assert seen["agents_folders"] == {seen["cwd"]} == {seen["PWD"]}
    assert second.driver.keys() == first.driver.keys() - {"ONLY_FIRST"}
    assert second.actors[1].keys() == first.actors[1].keys() - {"ONLY_FIRST"}
    assert job.logs().count(f"a worker of {job.id}") == 3
    assert not any(alive(pid) for pid in raylets)


def test_a_job_starts_its_own_cluster_if_one_node_has_lost_its_share(machines):
    spare = spare_of(machines)
    having(RAYLET, machines.spare_ray(1))[0].kill()
    assert gp.ray_launch(gpus=2)(count_gpus).distributed() == 2
    wait_until_gone(spare)


def test_it_makes_way_for_another_kind_of_job_and_ends_on_all_nodes(machines):
    spare = spare_of(machines)
    gp.function(int)()
    wait_until_gone(spare)


def test_it_leaves_nothing_when_its_agent_is_killed(project):
    machines = Machines(project.parent / "machines", "local", nodes=1, gpus=2)
    try:
        with machines.runner():
            gp.ray_launch(gpus=2)(count_gpus).distributed()
            (raylet,) = wait_for(lambda: having(RAYLET, machines.spare_ray(0)))
            spare, folder = machines.spare_ray(0), Path(raylet.cwd())
            machines.agent(0).kill()
            wait_until_gone(spare)
            assert not folder.exists()
    finally:
        machines.close()
