"""NVML's health readings, NCCL's counts of collectives, and `gpupool check`, on a real card."""

import os
import time

import pytest
import torch
import torch.distributed as dist

import gpupool as gp
from gpupool.doctor.check import judge
from gpupool.node import speeds
from gpupool.node.compat.torch import count_collectives
from gpupool.node.host.health import HARDWARE_FAULTS, GpuHealth
from gpupool.node.host.nvml_watch import Watch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU on this machine")
here = {"remote": False, "timeout": "3m"}
GPUS = torch.cuda.device_count()


@pytest.fixture(autouse=True)
def own_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp() / "health"
    folder.mkdir(exist_ok=True)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("GPUPOOL_HOME", str(folder / "home"))


def join():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    return torch.ones(4, device="cuda")


def test_a_sound_card_shows_no_fault():
    assert [each for each in Watch().symptoms() if each.name in HARDWARE_FAULTS] == []


def test_a_write_to_no_memory_is_heard_of_as_the_programs_fault(tmp_path):
    @gp.function(**here)
    def bad_write():
        class Nowhere:
            __cuda_array_interface__ = {"shape": (1 << 28,), "typestr": "<f4", "version": 3}

        own = torch.ones(1, device="cuda")
        Nowhere.__cuda_array_interface__ |= {"data": (own.data_ptr(), False), "strides": (1 << 12,)}
        torch.as_tensor(Nowhere(), device="cuda").fill_(1).sum().item()

    health, cards = GpuHealth(tmp_path), range(16)
    health.look(cards)
    with pytest.raises(gp.JobError, match="illegal memory access"):
        bad_write()
    health.look(cards)
    health.look([])
    assert health.faults == [] and any("a program's own fault" in note for note in health.notes(cards))


def test_nccls_collectives_are_counted():
    @gp.distributed(gpus=1, **here)
    def count():
        values = join()
        dist.all_reduce(values)
        before = count_collectives()
        for _ in range(5):
            dist.all_reduce(values)
        torch.cuda.synchronize()
        time.sleep(1)  # torch's watchdog notices that they have finished
        return before, count_collectives()

    ((before, after),) = count.distributed()
    assert after.begun == before.begun + 5 and after.finished > before.finished and not after.is_waiting


def test_a_rank_that_is_stuck_in_cuda_is_named_by_its_line():
    @gp.function(hang_timeout=20, **here)
    def spin():
        torch.cuda._sleep(10**13)
        torch.cuda.synchronize()

    with pytest.raises(gp.JobError, match=r"hung: .* at .*test_gpu_health.py:\d+ in spin"):
        spin()


@pytest.mark.skipif(GPUS < 2, reason="it takes two GPUs")
def test_a_rank_that_skips_an_nccl_collective_is_named():
    @gp.distributed(gpus=2, hang_timeout=20, **here)
    def skip():
        values = join()
        dist.all_reduce(values)
        if dist.get_rank() == 1:
            time.sleep(600)
        dist.all_reduce(values)
        values.tolist()

    with pytest.raises(gp.JobError, match="waited for rank 1, at"):
        skip.distributed()


def test_the_check_passes_over_nccl(tmp_path):
    @gp.distributed(gpus=GPUS, warm=False, **here)
    def check():
        folder = tmp_path / os.environ["RANK"]
        folder.mkdir()
        return speeds.measure("nccl", folder), (folder / "nccl").read_text()

    measured, nccl_log = check.distributed()[0]
    found = judge("here", ["here"], measured)
    (node,) = found.nodes
    assert found.problems == [] and node.flops > 1e12 and "NCCL INFO" in nccl_log
    assert GPUS == 1 or (node.transport and node.inside > 1e8)
