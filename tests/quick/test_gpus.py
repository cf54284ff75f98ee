"""Which GPUs a node has, and when it is unfit."""

import os

import pytest

import gpupool as gp
from gpupool.catalog.kinds import kind_of
from gpupool.node.host.gpus import GpuSurvey, share_of, survey
from gpupool.node.host.nvml import Card
from tests.support.values import node_settings


def node_on(cloud, gpus, **more):
    kind = kind_of(cloud)
    return node_settings(is_cloud_node=kind.on_cloud, is_local=kind.is_local, gpus=gpus, machine_gpus=gpus, **more)


def showing(count):
    return GpuSurvey([Card(n, f"GPU-{n}abc-{n}", "Card", 580, 9.0, 0, 80 << 30, 0) for n in range(count)])


@pytest.fixture(autouse=True)
def all_cards_visible(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("spelling", "devices"),
    [
        ("2, 0", [2, 0]),
        ("GPU-1abc-1", [1]),
        ("GPU-3a,GPU-0", [3, 0]),
        ("MIG-5c89852c-d268", ["MIG-5c89852c-d268"]),
        ("MIG-GPU-1abc-1/7/0", ["MIG-GPU-1abc-1/7/0"]),
        ("0,2,-1,1", [0, 2]),
        ("1,9,2", [1]),
        ("GPU-", []),
        ("", []),
    ],
)
def test_cudas_spellings_of_visible_devices(monkeypatch, spelling, devices):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", spelling)
    assert showing(4).devices() == devices


@pytest.mark.parametrize(
    ("cloud", "wanted", "seen", "had", "unfit"),
    [
        ("aws", 8, showing(7), 7, "shows 7 of its 8 GPUs"),
        ("gcp", 1, GpuSurvey(), 0, "shows 0 of its 1 GPUs"),
        ("aws", 8, GpuSurvey(fault="NVML says: GPU is lost"), 8, "NVML says: GPU is lost"),
        ("ssh", 8, showing(7), 8, "shows 7 of its 8 GPUs"),
        ("ssh", None, showing(7), 8, "shows 7 of its 8 GPUs"),
        ("ssh", None, GpuSurvey(fault="NVML says: Driver Not Loaded"), 0, "Driver Not Loaded"),
    ],
)
def test_a_node_that_lacks_cards_it_should_have_is_unfit(cloud, wanted, seen, had, unfit):
    assert unfit in share_of(node_on(cloud, wanted), seen, had).unfit


@pytest.mark.parametrize(
    ("cloud", "wanted", "seen", "had"),
    [
        ("local", 8, showing(7), 8),
        ("local", 2, GpuSurvey(fault="broken"), 2),
        ("ssh", 8, showing(2), 2),
        ("ssh", 0, GpuSurvey(fault="broken"), 2),
    ],
)
def test_cpu_ranks_stay_where_they_are_offered(cloud, wanted, seen, had):
    share = share_of(node_on(cloud, wanted), seen, had)
    assert (share.devices, share.unfit) == ([], None)


def test_a_name_in_devices_that_the_host_lacks_is_an_error():
    assert "has no GPU 7" in share_of(node_on("ssh", 1, devices=["7"]), showing(4), 4).unfit


@pytest.mark.parametrize("devices", ["2,3", [2, 3], ["2", "3"]])
def test_devices_sets_the_number_of_gpus(devices):
    pool = gp.PoolSpec(cloud="ssh", hosts="box", devices=devices)
    assert (pool.devices, pool.gpus_per_node) == (["2", "3"], 2)


def test_too_few_devices_are_refused():
    with pytest.raises(gp.SpecError, match="devices: lists 2, and the pool needs 4"):
        gp.PoolSpec(nodes=2, gpus_per_node=2, devices=[0, 1])


class TestWithOnlyTheCommand:
    @pytest.fixture
    def nvidia_smi(self, tmp_path, monkeypatch):
        def write(script):
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / "nvidia-smi").chmod(0o755)

        # A file that is no library hides the real one, on a machine that has it.
        (tmp_path / "libnvidia-ml.so.1").write_text("x" * 100)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        return write

    def test_a_driver_that_gives_no_capability_still_shows_its_cards(self, nvidia_smi):
        nvidia_smi('case "$1" in *compute_cap*) exit 2;; esac; echo "0, GPU-a, Tesla V100, 470.82.01, 0, [N/A]"')
        assert survey().cards == [Card(0, "GPU-a", "Tesla V100", 470, None, 0, 0, 0)]

    def test_its_failure_is_given_in_its_own_words(self, nvidia_smi):
        nvidia_smi("echo 'Unable to determine the device handle for GPU3: Unknown Error'; exit 15")
        assert survey().fault == "nvidia-smi says: Unable to determine the device handle for GPU3: Unknown Error"
