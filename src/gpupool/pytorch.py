"""For people who keep their own training loop. It runs the same in a plain process, under torchrun and in a job."""

from __future__ import annotations

import contextlib
import copy
import os
import random
import time
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from gpupool import runtime
from gpupool.errors import GpuPoolError
from gpupool.node.job import gloo

__all__ = ["Runtime", "resolve_accelerator", "seed_everything"]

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


def resolve_accelerator(accelerator: str = "auto") -> str:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if accelerator == "auto":
        if "GPUPOOL_JOB_ID" in os.environ and os.environ.get("CUDA_VISIBLE_DEVICES") and not available["cuda"]:
            raise UsageError(
                f"This job was given GPUs, and torch {torch.__version__} cannot use them: {_why_no_cuda()}. "
                "Install a build of torch that suits the driver, or pass accelerator='cpu'."
            )
        # Gloo cannot reduce tensors on MPS.
        return next(
            name for name, there in available.items() if there and (name != "mps" or runtime.get_world_size() == 1)
        )
    name = "cuda" if accelerator == "gpu" else accelerator
    if name not in available:
        raise UsageError(f"{accelerator!r} is not an accelerator. Choose from: auto, {', '.join(available)}.")
    if not available[name]:
        raise UsageError(f"{name.upper()} is not available here. Use accelerator='auto'.")
    return name


def seed_everything(seed: int) -> int:
    random.seed(seed)
    torch.manual_seed(seed)
    with contextlib.suppress(ImportError):
        import numpy

        numpy.random.seed(seed % 2**32)
    return seed


class _AdvancingSampler(DistributedSampler):
    """Shuffles anew on each pass, as the sampler that it replaces did. `set_epoch` still works."""

    def __iter__(self) -> Iterator[int]:
        indices = super().__iter__()
        self.set_epoch(self.epoch + 1)
        yield from indices


class Runtime:
    def __init__(self, accelerator: str = "auto", precision: str = "32-true", mean_timeout: float = 120) -> None:
        if precision not in PRECISIONS:
            raise UsageError(f"{precision!r} is not a precision. Choose from: {', '.join(PRECISIONS)}.")
        self.accelerator = resolve_accelerator(accelerator)
        self.precision, self.mean_timeout = precision, mean_timeout
        if self.accelerator not in _RUNS_ON[precision]:
            raise UsageError(
                f"{precision} works on {' and '.join(_RUNS_ON[precision])}, not {self.accelerator}. Use 32-true."
            )
        self.local_rank, self.node_rank = runtime.get_local_rank(), runtime.get_node_rank()
        on_cuda = self.accelerator == "cuda"
        self.device = torch.device("cuda", self.local_rank) if on_cuda else torch.device(self.accelerator)
        # torch's own test counts emulation as support.
        if precision == "bf16-mixed" and on_cuda and torch.cuda.get_device_capability(self.device)[0] < 8:
            raise UsageError(f"The {torch.cuda.get_device_name(self.device)} has no bf16. Use 16-mixed.")
        self._scaler = torch.amp.GradScaler("cuda", enabled=precision == "16-mixed")
        self._joined = False

    @property
    def world_size(self) -> int:
        return dist.get_world_size() if dist.is_initialized() else runtime.get_world_size()

    @property
    def global_rank(self) -> int:
        return dist.get_rank() if dist.is_initialized() else runtime.get_global_rank()

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    def setup(self) -> Runtime:
        if self.accelerator == "cuda":
            torch.cuda.set_device(self.device)
        if self.world_size > 1 and not dist.is_initialized():
            dist.init_process_group("nccl" if self.accelerator == "cuda" else "gloo")
            self._joined = True
        return self

    def teardown(self) -> None:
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
        model = model.to(self.device)
        if not self._is_distributed() or isinstance(model, torch.nn.parallel.DistributedDataParallel):
            return model
        return torch.nn.parallel.DistributedDataParallel(model, [self.device] if self.accelerator == "cuda" else None)

    def dataloader(self, loader: DataLoader[Any], shuffle: bool | None = None) -> DataLoader[Any]:
        """This rank's share. What cannot be shared is refused in one process too, so that it is found early."""
        sampler = loader.sampler
        if isinstance(getattr(loader.batch_sampler, "sampler", sampler), DistributedSampler):
            return loader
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
        shuffle = is_random if shuffle is None else shuffle
        settings = {name: getattr(loader, name) for name in _LOADER_SETTINGS if hasattr(loader, name)}
        if not self._is_distributed():
            return loader if shuffle == is_random else DataLoader(loader.dataset, shuffle=shuffle, **settings)
        # Every rank must shuffle alike, so the first seed to arrive holds for all.
        own = (loader.generator.initial_seed() if loader.generator else torch.initial_seed()) % 2**31
        seed = self._store().compare_set("seed", "", str(own))
        return DataLoader(
            loader.dataset, sampler=_AdvancingSampler(loader.dataset, shuffle=shuffle, seed=int(seed)), **settings
        )

    def to_device(self, batch: Any) -> Any:
        if isinstance(batch, torch.Tensor):
            return batch.to(self.device, non_blocking=self.accelerator == "cuda")
        if isinstance(batch, MutableMapping):
            moved = copy.copy(batch)
            moved.update({key: self.to_device(value) for key, value in batch.items()})
            return moved
        if isinstance(batch, Mapping):
            return {key: self.to_device(value) for key, value in batch.items()}
        if isinstance(batch, list | tuple):
            items = [self.to_device(item) for item in batch]
            return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
        return batch

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        dtype = PRECISIONS[self.precision]
        return torch.autocast(self.accelerator, dtype) if dtype else contextlib.nullcontext()

    def backward(self, loss: torch.Tensor) -> None:
        self._scaler.scale(loss).backward()

    def step(
        self,
        optimizer: torch.optim.Optimizer,
        params: Iterable[torch.Tensor] | None = None,
        clip_val: float | None = None,
    ) -> None:
        """Clips the gradients' norm to `clip_val`, after unscaling them."""
        if clip_val is not None:
            self._scaler.unscale_(optimizer)
            every = (each for group in optimizer.param_groups for each in group["params"])
            torch.nn.utils.clip_grad_norm_(every if params is None else params, clip_val)
        self._scaler.step(optimizer)
        self._scaler.update()

    def barrier(self) -> None:
        if self._is_distributed():
            dist.barrier()

    def output_dir(self, default: str | os.PathLike[str] = "gpupool_runs/local") -> Path:
        folder = Path(os.environ.get("GPUPOOL_OUTPUT_DIR") or default)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def mean(self, number: float | torch.Tensor) -> float:
        """The average over all ranks. Every rank has to call it."""
        value = float(number.detach() if isinstance(number, torch.Tensor) else number)
        return sum(self._gather(value)) / self.world_size if self._is_distributed() else value

    def _store(self) -> Any:
        return dist.PrefixStore("gpupool", dist.distributed_c10d._get_default_store())

    def _gather(self, value: float) -> list[float]:
        """Through the group's store. A collective that one rank calls alone would pair with DDP's own."""
        store = self._store()
        turn = store.add(f"turn/{self.global_rank}", 1)
        keys = [f"mean/{turn}/{rank}" for rank in range(self.world_size)]
        store.set(keys[self.global_rank], repr(value))
        # All have read the turn before last, or they could not have written the last.
        store.delete_key(f"mean/{turn - 2}/{self.global_rank}")
        began = time.monotonic()
        while not store.check(keys):
            if (waited := time.monotonic() - began) > self.mean_timeout:
                absent = ", ".join(str(rank) for rank, key in enumerate(keys) if not store.check([key]))
                raise UsageError(
                    f"Every rank has to call mean(), and rank {absent} did not "
                    f"within {self.mean_timeout:g}s. Call it outside `if is_global_zero`, or raise mean_timeout."
                )
            time.sleep(min(waited / 10, 0.05))
        return [float(store.get(key)) for key in keys]
