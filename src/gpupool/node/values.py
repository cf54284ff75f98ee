"""Pickles arguments and results without copying their large buffers, and with tensors on the CPU."""

from __future__ import annotations

import ctypes
import io
import linecache
import marshal
import operator
import os
import pickle
import sys
import types
from typing import IO, TYPE_CHECKING, Any

import cloudpickle

from gpupool.node import by_value
from gpupool.node.compat import cloudpickle as cloudpickle_compat
from gpupool.node.compat import cpython
from gpupool.node.compat import torch as torch_compat
from gpupool.node.compat.cloudpickle import Reduction

if TYPE_CHECKING:
    import torch

# Below this a storage is copied when it is loaded, which leaves it resizable.
LARGE_BYTES = 16 << 20


def load_storage(data: bytearray) -> torch.TypedStorage:
    """Make a storage of these bytes, typed as torch's newer dtypes need it. Its name is in stored results."""
    import torch

    tensor = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8, device="cpu")
    if len(data) < LARGE_BYTES:
        tensor = tensor.clone()
    return torch_compat.typed_storage_of(tensor)


def load_typed_storage(storage: torch.TypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    """Give what `load_storage` made its dtype. Its name is in stored results."""
    return torch_compat.typed(torch_compat.untyped(storage), dtype)


def load_code(compiled: bytes, source: list[str]) -> types.CodeType:
    """Load a code object, and keep its source for a rank's tracebacks. Its name is in stored results."""
    code = marshal.loads(compiled)
    if source and "GPUPOOL_JOB_ID" in os.environ:
        cpython.remember_source(code.co_filename, code.co_firstlineno, source)
    return code


def _last_line(code: types.CodeType) -> int:
    inner = [_last_line(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    own = [line for _, _, line in code.co_lines() if line]
    return max([code.co_firstlineno, *inner, *own])


def _reduce_for_torch(value: Any, torch: types.ModuleType) -> Reduction | None:
    """Reduce a storage to its bytes on the CPU, and a DDP wrapper to its model. None for any other value."""
    kind = type(value)
    if issubclass(kind, torch.nn.parallel.DistributedDataParallel):
        return operator.getitem, ([value.module], 0)  # the wrapper loads only inside a process group
    # torch has announced that this class will go.
    if kind is vars(torch).get("TypedStorage"):
        return load_typed_storage, (torch_compat.untyped(value), value.dtype)
    if kind is torch.UntypedStorage and value.device.type != "meta":
        storage = value.cpu()
        memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
        memory.owner = storage
        return load_storage, (pickle.PickleBuffer(memory),)
    return None


class Pickler(cloudpickle.Pickler):
    """A pickler that sends what a script defines by value, and tensors on the CPU."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=5)

    def reducer_override(self, value: Any) -> Any:
        """Reduce what cloudpickle would refuse, or rebuild as something else."""
        if reduced := by_value.reduce_special(value):
            return reduced
        if type(value) is types.CodeType:
            source = linecache.getlines(value.co_filename)[value.co_firstlineno - 1 : _last_line(value)]
            return load_code, (marshal.dumps(value), source)
        if torch := sys.modules.get("torch"):
            reduced = _reduce_for_torch(value, torch)
            if reduced:
                return reduced
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or not cloudpickle_compat.is_by_value(reduced):
            return reduced  # it is no class or function, or it travels by its name
        if isinstance(value, type):
            return by_value.amend_class(value, reduced)
        return by_value.amend_function(reduced)


def dump(value: object, file: IO[bytes]) -> None:
    """Pickle a value into a file."""
    Pickler(file).dump(value)


def dumps(value: object) -> bytes:
    """Pickle a value."""
    buffer = io.BytesIO()
    dump(value, buffer)
    return buffer.getvalue()
