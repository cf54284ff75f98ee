"""Helpers for your own PyTorch training loop. They work the same in a plain process, under torchrun and in a job."""

from __future__ import annotations

import contextlib
import copy
import os
import random
import time
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from gpupool import runtime
from gpupool.errors import GpuPoolError
from gpupool.node.compat import torch as torch_compat
from gpupool.node.job import gloo

__all__ = ["Runtime", "resolve_accelerator", "seed_everything"]

Accelerator = Literal["auto", "cuda", "gpu", "mps", "cpu"]
Precision = Literal["32-true", "bf16-mixed", "16-mixed"]
Batch = TypeVar("Batch")
Item = TypeVar("Item")

PRECISIONS = {"32-true": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_RUNS_ON = {"32-true": ("cpu", "cuda", "mps"), "bf16-mixed": ("cpu", "cuda"), "16-mixed": ("cuda",)}
_LOADER_SETTINGS = (
    *("batch_size", "num_workers", "collate_fn", "pin_memory", "drop_last", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "generator", "prefetch_factor", "persistent_workers", "pin_memory_device", "in_order"),
)


class UsageError(GpuPoolError, ValueError, RuntimeError):
    """The Runtime was given, or asked for, something that cannot work."""


def _why_no_cuda() -> str:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        return str(error).strip().rstrip(".")
    return "it finds no device"


def resolve_accelerator(accelerator: Accelerator = "auto") -> Accelerator:
    """Choose the kind of device to run on.

    Args:
        accelerator: `cuda` (or `gpu`), `mps`, `cpu`, or `auto` for the first of these that is available. `auto` takes
            `mps` only in a single process.

    Returns:
        `cuda`, `mps` or `cpu`.

    Raises:
        UsageError: The accelerator is unknown or not available, or torch cannot use the GPUs that the job was given.
    """
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if accelerator == "auto":
        if "GPUPOOL_JOB_ID" in os.environ and os.environ.get("CUDA_VISIBLE_DEVICES") and not available["cuda"]:
            raise UsageError(
                f"This job was given GPUs, and torch {torch.__version__} cannot use them: {_why_no_cuda()}. "
                "Install a build of torch that suits the driver, or pass accelerator='cpu'."
            )
        if available["cuda"]:
            return "cuda"
        # Gloo cannot reduce tensors on MPS.
        if available["mps"] and runtime.get_world_size() == 1:
            return "mps"
        return "cpu"
    name: Accelerator = "cuda" if accelerator == "gpu" else accelerator
    if name not in available:
        raise UsageError(f"{accelerator!r} is not an accelerator. Choose from: auto, {', '.join(available)}.")
    if not available[name]:
        raise UsageError(f"{name.upper()} is not available here. Use accelerator='auto'.")
    return name


def seed_everything(seed: int) -> int:
    """Seed the generators of Python, torch and, if it is installed, NumPy.

    Args:
        seed: The seed. Ranks that are given the same one draw the same numbers.

    Returns:
        The seed.
    """
    random.seed(seed)
    torch.manual_seed(seed)
    try:
        import numpy
    except ImportError:  # there is no NumPy to seed
        return seed
    numpy.random.seed(seed % 2**32)
    return seed


class _AdvancingSampler(DistributedSampler):
    """A sampler that shuffles anew on each pass, as the one that it replaces did. `set_epoch` still works."""

    def __iter__(self) -> Iterator[int]:
        indices = super().__iter__()
        self.set_epoch(self.epoch + 1)
        yield from indices


def _shuffles(loader: DataLoader[Any]) -> bool:
    """Whether a loader shuffles. One whose sampling is not torch's default is refused, since it cannot be sharded."""
    sampler = loader.sampler
    is_random = type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(loader.dataset)
    own_batches = loader.batch_sampler is not None and (
        loader.batch_size is None or type(loader.batch_sampler) is not BatchSampler
    )
    if own_batches or not (is_random or type(sampler) is SequentialSampler):
        name = type(loader.batch_sampler if own_batches else sampler).__name__
        raise UsageError(
            f"A loader with a {name} cannot be sharded for you. Give it a DistributedSampler, "
            "or shard it yourself by global_rank and world_size and use it as it is."
        )
    return is_random


class Runtime:
    """The device, process group and precision of a training loop that you write yourself.

    It returns ordinary torch objects. Use it in a `with` block, or call `setup()` and `teardown()`.

    Args:
        accelerator: `auto`, `cuda` (or `gpu`), `mps` or `cpu`. In a job that was given GPUs, `auto` fails if torch
            cannot use them.
        precision: `32-true`; `bf16-mixed`, which needs a CPU or an A100-class card; or `16-mixed`, which needs CUDA.
        mean_timeout: The seconds that `mean()` waits for the other ranks.

    Attributes:
        accelerator: `cuda`, `mps` or `cpu`.
        device: This rank's device.
        local_rank: This process's number on its node.
        node_rank: Its node's number in the job.

    Raises:
        UsageError: The accelerator or the precision is unknown, or cannot work here.

    Example:
        with Runtime(precision="bf16-mixed") as run:
            model = run.module(model)
            for batch in run.dataloader(loader):
                inputs, targets = run.to_device(batch)
                optimizer.zero_grad()
                with run.autocast():
                    loss = criterion(model(inputs), targets)
                run.backward(loss)
                run.step(optimizer)
    """

    def __init__(
        self, accelerator: Accelerator = "auto", precision: Precision = "32-true", mean_timeout: float = 120
    ) -> None:
        if precision not in PRECISIONS:
            raise UsageError(f"{precision!r} is not a precision. Choose from: {', '.join(PRECISIONS)}.")
        self.accelerator = resolve_accelerator(accelerator)
        self.precision = precision
        self.mean_timeout = mean_timeout
        if self.accelerator not in _RUNS_ON[precision]:
            raise UsageError(
                f"{precision} works on {' and '.join(_RUNS_ON[precision])}, not {self.accelerator}. Use 32-true."
            )
        self.local_rank = runtime.get_local_rank()
        self.node_rank = runtime.get_node_rank()
        on_cuda = self.accelerator == "cuda"
        self.device = torch.device("cuda", self.local_rank) if on_cuda else torch.device(self.accelerator)
        # torch's own test counts emulation as support.
        if precision == "bf16-mixed" and on_cuda and torch.cuda.get_device_capability(self.device)[0] < 8:
            raise UsageError(f"The {torch.cuda.get_device_name(self.device)} has no bf16. Use 16-mixed.")
        self._scaler = torch.amp.GradScaler("cuda", enabled=precision == "16-mixed")
        self._joined = False

    @property
    def world_size(self) -> int:
        """The number of processes on all nodes."""
        return dist.get_world_size() if dist.is_initialized() else runtime.get_world_size()

    @property
    def global_rank(self) -> int:
        """This process's number among them, from 0."""
        return dist.get_rank() if dist.is_initialized() else runtime.get_global_rank()

    @property
    def is_global_zero(self) -> bool:
        """Whether this is rank 0, the one that usually logs and saves."""
        return self.global_rank == 0

    def setup(self) -> Runtime:
        """Select this rank's GPU, and join a process group if there are several processes and no group yet.

        Returns:
            This runtime.
        """
        if self.accelerator == "cuda":
            torch.cuda.set_device(self.device)
        if self.world_size > 1 and not dist.is_initialized():
            dist.init_process_group("nccl" if self.accelerator == "cuda" else "gloo")
            self._joined = True
        return self

    def teardown(self) -> None:
        """Leave the process group that `setup()` joined. One that you made yourself stays."""
        if self._joined and dist.is_initialized():
            gloo.destroy_process_group()
        self._joined = False

    def __enter__(self) -> Runtime:
        return self.setup()

    def __exit__(self, *_: object) -> None:
        self.teardown()

    def _is_distributed(self) -> bool:
        if self.world_size > 1 and not dist.is_initialized():
            raise UsageError("There are several processes and no process group. Call setup() first.")
        return self.world_size > 1

    def module(self, model: torch.nn.Module) -> torch.nn.Module:
        """Move a model to this rank's device and, with several processes, wrap it in DistributedDataParallel.

        Args:
            model: The model. One that is wrapped already is only moved.

        Returns:
            The model to train.
        """
        model = model.to(self.device)
        if not self._is_distributed() or isinstance(model, torch.nn.parallel.DistributedDataParallel):
            return model
        return torch.nn.parallel.DistributedDataParallel(model, [self.device] if self.accelerator == "cuda" else None)

    def dataloader(self, loader: DataLoader[Item], shuffle: bool | None = None) -> DataLoader[Item]:
        """Give a loader for this rank's share of the data. One that shuffles does so anew on each pass.

        Args:
            loader: A loader with torch's default sampler, or with a DistributedSampler, which is returned as it is.
            shuffle: Whether to shuffle. Default: as the loader does.

        Returns:
            A loader with the same settings. Its batch size is that of each rank.

        Raises:
            UsageError: The loader has another sampler. One process refuses it too, so that you find out early.
        """
        sampler = loader.sampler
        if isinstance(getattr(loader.batch_sampler, "sampler", sampler), DistributedSampler):
            return loader
        is_random = _shuffles(loader)
        shuffle = is_random if shuffle is None else shuffle
        settings = {name: getattr(loader, name) for name in _LOADER_SETTINGS if hasattr(loader, name)}
        if not self._is_distributed():
            return loader if shuffle == is_random else DataLoader(loader.dataset, shuffle=shuffle, **settings)
        # Every rank must shuffle alike, so the first seed to arrive holds for all.
        own = (loader.generator.initial_seed() if loader.generator else torch.initial_seed()) % 2**31
        seed = self._store().compare_set("seed", "", str(own))
        share = _AdvancingSampler(loader.dataset, shuffle=shuffle, seed=int(seed))
        return DataLoader(loader.dataset, sampler=share, **settings)

    def to_device(self, batch: Batch) -> Batch:
        """Move a batch's tensors to this rank's device.

        Args:
            batch: A tensor, or mappings, lists and tuples that hold tensors at any depth. Other values stay.

        Returns:
            A batch of the same shape.
        """
        return self._moved(batch)

    def _moved(self, batch: Any) -> Any:
        if isinstance(batch, torch.Tensor):
            return batch.to(self.device, non_blocking=self.accelerator == "cuda")
        if isinstance(batch, MutableMapping):
            moved = copy.copy(batch)
            moved.update({key: self._moved(value) for key, value in batch.items()})
            return moved
        if isinstance(batch, Mapping):
            return {key: self._moved(value) for key, value in batch.items()}
        if isinstance(batch, list | tuple):
            items = [self._moved(item) for item in batch]
            return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
        return batch

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        """A context in which the forward pass runs at this runtime's precision."""
        dtype = PRECISIONS[self.precision]
        return torch.autocast(self.accelerator, dtype) if dtype else contextlib.nullcontext()

    def backward(self, loss: torch.Tensor) -> None:
        """Compute the gradients. With `16-mixed` the loss is scaled first, so follow this with `step()`.

        Args:
            loss: The loss, as a tensor of one element.
        """
        self._scaler.scale(loss).backward()

    def step(
        self,
        optimizer: torch.optim.Optimizer,
        params: Iterable[torch.Tensor] | None = None,
        clip_val: float | None = None,
    ) -> None:
        """Take an optimizer's step, with the gradients unscaled and, if asked, clipped.

        Args:
            optimizer: The optimizer to step. Its gradients are not zeroed.
            params: The parameters whose gradients are clipped. Default: all of the optimizer's.
            clip_val: The largest norm that the gradients may have together. Default: no clipping.
        """
        if clip_val is not None:
            self._scaler.unscale_(optimizer)
            every = (each for group in optimizer.param_groups for each in group["params"])
            torch.nn.utils.clip_grad_norm_(every if params is None else params, clip_val)
        self._scaler.step(optimizer)
        self._scaler.update()

    def barrier(self) -> None:
        """Wait until every rank has called this."""
        if self._is_distributed():
            dist.barrier()

    def output_dir(self, default: str | os.PathLike[str] = "gpupool_runs/local") -> Path:
        """Give the folder for checkpoints and other files, and create it if need be.

        Args:
            default: The folder to use outside a job.

        Returns:
            In a job, the folder whose files come back with the job. Else `default`.
        """
        folder = Path(os.environ.get("GPUPOOL_OUTPUT_DIR") or default)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def mean(self, number: float | torch.Tensor) -> float:
        """Average a number over all ranks. Every rank has to call it.

        Args:
            number: This rank's value: a number, or a tensor of one element.

        Returns:
            The average, on every rank.

        Raises:
            UsageError: Some rank did not call it within `mean_timeout`.
        """
        value = float(number.detach() if isinstance(number, torch.Tensor) else number)
        return sum(self._gather(value)) / self.world_size if self._is_distributed() else value

    def _store(self) -> dist.Store:
        return dist.PrefixStore("gpupool", torch_compat.default_store())

    def _gather(self, value: float) -> list[float]:
        """Get every rank's value, through the store: a collective that one rank calls alone would pair with DDP's."""
        store = self._store()
        turn = store.add(f"turn/{self.global_rank}", 1)
        keys = [f"mean/{turn}/{rank}" for rank in range(self.world_size)]
        store.set(keys[self.global_rank], repr(value))
        # All have read the turn before last, or they could not have written the last.
        store.delete_key(f"mean/{turn - 2}/{self.global_rank}")
        began = time.monotonic()
        while not store.check(keys):
            waited = time.monotonic() - began
            if waited > self.mean_timeout:
                absent = ", ".join(str(rank) for rank, key in enumerate(keys) if not store.check([key]))
                raise UsageError(
                    f"Every rank has to call mean(), and rank {absent} did not "
                    f"within {self.mean_timeout:g}s. Call it outside `if is_global_zero`, or raise mean_timeout."
                )
            time.sleep(min(waited / 10, 0.05))
        return [float(store.get(key)) for key in keys]
