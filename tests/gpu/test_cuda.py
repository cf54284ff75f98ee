"""Every test that needs a GPU. They need no engine, root, Ray or package index, and use no fixture from above."""

import os
import sys
import time

import pynvml
import pytest
import torch

import gpupool as gp
from gpupool.node.host.gpus import survey
from gpupool.pytorch import Runtime, seed_everything

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU on this machine")
here = {"remote": False, "timeout": "2m"}
GIB = 1 << 30


@pytest.fixture(scope="module", autouse=True)
def own_folder(tmp_path_factory):
    """One for all, so that they share one agent and its warm process."""
    folder = tmp_path_factory.mktemp("gpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("GPUPOOL_HOME", str(folder / "home"))
        yield


def wait_until(condition, job):
    while not (value := condition()):
        assert job.status() in ("queued", "running"), job.logs()
        time.sleep(0.1)
    return value


def memory_in_use(index):
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(index)).used


@pytest.fixture
def busy_job():
    """Holds 4 GiB of one card, and computes on it until it is cancelled."""

    @gp.function(**here)
    def work():
        held, square = torch.ones(GIB, device="cuda"), torch.randn(4096, 4096, device="cuda")
        print("holding", held.numel(), "on", os.environ["CUDA_VISIBLE_DEVICES"])
        while True:
            (square @ square).sum().item()

    job = work.submit()
    log = wait_until(lambda: "holding" in (log := job.logs()) and log.endswith("\n") and log, job)
    yield job, int(log.split("holding")[1].split()[2])
    job.cancel()


def test_nvml_shows_the_cards_that_torch_does():
    seen = survey()
    cards = [card for card in seen.cards if card.index in seen.devices()]
    expected = [float("{}.{}".format(*torch.cuda.get_device_capability(n))) for n in range(torch.cuda.device_count())]
    assert (seen.fault, sorted(card.capability for card in cards)) == (None, sorted(expected))


def test_cuda_works_after_the_warm_fork_job_after_job():
    @gp.distributed(gpus=1, **here)
    def product():
        was_warm = "torch._dynamo" in sys.modules
        return was_warm, (torch.ones(8, 8, device="cuda") @ torch.ones(8, device="cuda")).sum().item()

    assert [product.distributed() for _ in range(2)] == [[(True, 64)]] * 2


def test_forked_jobs_draw_different_numbers_on_the_gpu():
    draw = gp.distributed(gpus=1, **here)(lambda: torch.rand(4, device="cuda").tolist())
    assert draw.distributed() != draw.distributed()


def test_nccl_reduces_over_every_gpu():
    @gp.distributed(**here)
    def reduce():
        torch.cuda.set_device(gp.runtime.get_local_rank())
        torch.distributed.init_process_group("nccl")
        torch.distributed.all_reduce(total := torch.ones(1, device="cuda"))
        torch.distributed.destroy_process_group()
        return int(total)

    assert reduce.distributed() == [torch.cuda.device_count()] * torch.cuda.device_count()


@pytest.mark.parametrize("gpus", [0, 1])
def test_a_job_sees_as_many_cards_as_it_has_slots(gpus):
    assert gp.function(gpus=gpus, **here)(lambda: torch.cuda.device_count())() == gpus


def test_a_job_waits_for_a_slot_that_another_holds(busy_job):
    job, _ = busy_job
    whole_pool = gp.distributed(**here)(lambda: 1).submit()
    assert whole_pool.status() == "queued"
    job.cancel()
    assert whole_pool.wait() == "succeeded"


def test_a_jobs_use_and_memory_are_read(busy_job):
    job, index = busy_job

    def busy_readings():
        readings = [card for sample in job.usage() for card in sample.gpus]
        return [card for card in readings if card.use > 50 and card.memory >= 4 * GIB]

    assert wait_until(busy_readings, job)[0]["index"] == index


def test_a_card_at_work_counts_as_in_use(busy_job):
    job, index = busy_job
    assert wait_until(lambda: index in survey().in_use(), job)


def test_memory_is_free_once_cancel_returns(busy_job):
    job, index = busy_job
    during = memory_in_use(index)
    job.cancel()
    assert during - memory_in_use(index) >= 4 * GIB


@pytest.mark.parametrize("size", [6, 8 << 20])
def test_a_tensor_on_the_gpu_comes_home_on_the_cpu(size):
    result = gp.function(**here)(lambda: torch.arange(size, device="cuda")[1:])()
    torch.testing.assert_close(result, torch.arange(size)[1:])


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-3), ("16-mixed", 5e-2)])
def test_the_runtime_trains_on_the_gpu_as_on_the_cpu(precision, tolerance):
    def train(accelerator, precision):
        seed_everything(1)
        inputs, targets = torch.randn(64, 4), torch.randn(64, 1) / 10
        with Runtime(accelerator, precision) as run:
            model = run.module(network := torch.nn.Linear(4, 1))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(50):
                optimizer.zero_grad()
                with run.autocast():
                    loss = torch.nn.functional.mse_loss(model(run.to_device(inputs)), run.to_device(targets))
                run.backward(loss)
                run.step(optimizer, clip_val=0.5)
            return run.device.type, network.state_dict()

    device, weights = gp.distributed(**here)(train).distributed("auto", precision)[0]
    assert device == "cuda"
    torch.testing.assert_close(weights, train("cpu", "32-true")[1], atol=tolerance, rtol=0)
