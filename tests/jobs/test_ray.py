"""`ray.init` in a job, and the job's share of its nodes."""

import os

import psutil
import pytest

import gpupool as gp
from gpupool.util.hardware import cpu_count
from tests.support.pools import Machines


def drive():
    """One cluster serves all these tests, since starting it is slow."""
    import ray

    def refusal(**arguments):
        try:
            ray.init(**arguments)
        except Exception as error:
            return str(error)

    seen = {"refused": refusal(num_cpus=64, address="local")}
    if not ray.is_initialized():
        ray.init(namespace="mine", runtime_env={"env_vars": {"COLOUR": "red"}}, include_dashboard=False)
    colour = ray.remote(lambda: os.environ.get("COLOUR")).remote()
    seen["effect"] = ray.get_runtime_context().namespace, ray.get(colour)
    seen["late"] = refusal(namespace="other")
    seen["cpus"] = ray.cluster_resources()["CPU"]
    # `process_iter` passes over a process that ends while it is being read.
    listed = [process.info for process in psutil.process_iter(["ppid", "cmdline"])]
    seen["commands"] = [each["cmdline"] or [] for each in listed if each["ppid"] == os.getpid()]
    return seen


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    machines = Machines(folder / "machines", "local", nodes=1, gpus=2)
    (folder / "project").mkdir()
    with pytest.MonkeyPatch.context() as patch, machines.runner():
        patch.chdir(folder / "project")
        found = gp.ray_launch(gpus=1)(drive).distributed()
    machines.close()
    return found


def test_a_drivers_arguments_take_effect(seen):
    assert seen["effect"] == ("mine", "red")


def test_arguments_that_shape_a_cluster_are_refused_by_name(seen):
    assert "with address, num_cpus, which cannot take effect" in seen["refused"]


def test_arguments_that_come_too_late_are_refused_by_name(seen):
    assert "with namespace after it had begun to use Ray" in seen["late"]


def test_half_the_slots_have_half_the_cpus(seen):
    assert seen["cpus"] == max(round(cpu_count() / 2), 1)


def test_a_known_ray_starts_with_no_ray_start(seen):
    assert any("raylet/raylet" in " ".join(command) for command in seen["commands"])
