"""The Runtime, in one process and on two ranks."""

import collections
import gc
import io
import pickle
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SubsetRandomSampler, TensorDataset

import gpupool as gp
from gpupool.node import values
from gpupool.pytorch import Runtime, resolve_accelerator, seed_everything
from tests.support.pools import Machines

Pair = collections.namedtuple("Pair", "x y")


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    machines = Machines(tmp_path_factory.mktemp("runtime"), "local", nodes=1)
    yield gp.distributed(gpus=2, stack=machines.runner())
    machines.close()


def loop(accelerator="cpu", precision="32-true"):
    seed_everything(1)
    with Runtime(accelerator, precision) as run:
        data = TensorDataset(torch.randn(64, 4), torch.randn(64, 1))
        model = run.module(network := torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in run.dataloader(DataLoader(data, batch_size=16 // run.world_size)):
            inputs, targets = run.to_device(batch)
            optimizer.zero_grad()
            with run.autocast():
                loss = torch.nn.functional.mse_loss(outputs := model(inputs), targets)
            run.backward(loss)
            run.step(optimizer, model.parameters(), clip_val=0.5)
        return network.state_dict(), run.mean(loss), outputs.dtype


def test_two_ranks_equal_one_process(two_ranks, project):
    for result in two_ranks(loop).distributed():
        torch.testing.assert_close(result[:2], loop()[:2])


@pytest.mark.parametrize("how", ["teardown", "torch's own call"])
def test_a_model_that_is_freed_after_its_group_does_not_hang(two_ranks, project, how):
    def brief():
        run = Runtime("cpu").setup()
        model = run.module(torch.nn.Linear(4, 1))
        for _ in range(3):
            model(torch.ones(4)).backward()
        run.teardown() if how == "teardown" else torch.distributed.destroy_process_group()
        del model
        gc.collect()
        # The hang needs bad luck, and its cause does not: freeing the model ended the group's threads.
        return "pt_gloo_runloop\n" in [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]

    # With torch=False nothing guards torch's own call, as under torchrun.
    assert two_ranks(brief).options(torch=how != "teardown", timeout=120).distributed() == [True, True]


def test_loaders_are_sharded_reshuffled_and_keep_their_settings(two_ranks, project):
    def look():
        torch.distributed.init_process_group("gloo")
        run = Runtime("cpu").setup()
        loader = run.dataloader(DataLoader(range(20), batch_size=3, shuffle=True, drop_last=True, collate_fn=tuple))
        own = DataLoader(range(20), sampler=DistributedSampler(range(20)))
        passed_through = run.dataloader(own) is own
        ordered = [int(each) for each in run.dataloader(DataLoader(range(6), shuffle=True), shuffle=False)]
        run.barrier(), run.teardown()
        return [sum(loader, ()) for _ in range(2)], ordered, passed_through, torch.distributed.is_initialized()

    first, second = two_ranks(look).distributed()
    assert len({*first[0][0], *second[0][0]}) == 18 and first[0][0] != first[0][1]
    assert (first[1:], second[1]) == (([0, 2, 4], True, True), [1, 3, 5])


@pytest.mark.parametrize("others", ["go on training", "finish"])
def test_mean_on_rank_zero_alone_is_an_error(two_ranks, project, others):
    def lonely():
        run = Runtime("cpu", mean_timeout=1).setup()
        model = run.module(torch.nn.Linear(1, 1))
        if run.is_global_zero:
            run.mean(1.0)
        elif others == "go on training":
            model(torch.ones(1)).backward()
            time.sleep(600)

    with pytest.raises(gp.JobError, match=r"Every rank has to call mean\(\), and rank 1 did not"):
        two_ranks(lonely).distributed()


def test_one_process(project):
    run = Runtime("cpu").setup()
    assert (run.world_size, run.global_rank, run.local_rank, run.node_rank, run.is_global_zero) == (1, 0, 0, 0, True)
    assert run.output_dir().samefile(project / "gpupool_runs" / "local") and run.mean(3) == 3
    assert loop(precision="bf16-mixed")[2] == torch.bfloat16
    run.device = torch.device("meta")
    moved = run.to_device({"a": [Pair(torch.ones(1), "text"), (torch.ones(1),)]})
    assert moved["a"][0].x.is_meta and moved["a"][0].y == "text" and moved["a"][1][0].is_meta
    for options in ({"sampler": SubsetRandomSampler([0])}, {"batch_sampler": BatchSampler(range(4), 2, False)}):
        with pytest.raises(ValueError, match="Give it a DistributedSampler"):
            run.dataloader(DataLoader(range(4), **options))
    for accelerator, precision in [("cpu", "16-mixed"), ("cpu", "64-true"), ("tpu", "32-true")]:
        with pytest.raises(ValueError, match="Use 32-true|Choose from"):
            Runtime(accelerator, precision)
    assert resolve_accelerator() == ("cuda" if torch.cuda.is_available() else "cpu")


def test_tensors_travel_whole():
    base = torch.arange(6.0)
    sent = [
        base,
        base[2:].view(2, 2).t(),
        torch.ones(5 << 20),
        torch.empty(0),
        torch.nn.Parameter(torch.ones(2).bfloat16()),
    ]
    values.dump([*sent, torch.eye(2).to_sparse()], file := io.BytesIO())
    *got, sparse = pickle.loads(file.getvalue())
    torch.testing.assert_close([*got, sparse.to_dense()], [*sent, torch.eye(2)])
    got[0].zero_()
    assert got[1].sum() == 0 and got[4].requires_grad


def test_tensors_of_every_dtype_travel():
    dtypes = [torch.bool, torch.int64, torch.bfloat16, torch.complex64, torch.uint16, torch.float8_e4m3fn, torch.bits8]
    base = torch.arange(32, dtype=torch.uint8) % 2
    sent = [base.view(dtype)[1:] for dtype in dtypes]
    got = pickle.loads(values.dumps(sent))
    for before, after in zip(sent, got, strict=True):
        assert after.dtype == before.dtype and after.view(torch.uint8).equal(before.view(torch.uint8))
    assert len({each.untyped_storage().data_ptr() for each in got}) == 1


def test_a_model_wrapped_in_ddp_comes_home_as_the_model_itself(two_ranks, project):
    def train():
        with Runtime("cpu") as run:
            model = run.module(network := torch.nn.Linear(4, 1))
            network.wrapper = [model]
            return model, model(torch.ones(4))

    for model, output in two_ranks(train).distributed():
        assert type(model) is torch.nn.Linear and model.wrapper == [model]
        torch.testing.assert_close(model(torch.ones(4)), output)


def test_auto_does_not_fall_to_the_cpu_in_a_job_that_was_given_gpus(monkeypatch):
    monkeypatch.setenv("GPUPOOL_JOB_ID", "a-job")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="was given GPUs, and torch .* cannot use them"):
        Runtime("auto")
