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
from typing import IO, Any

import cloudpickle

from gpupool.node import by_value

# Below this a storage is copied when it is loaded, which leaves it resizable.
LARGE_BYTES = 16 << 20


def load_storage(data: bytearray) -> Any:
    """Typed as bytes, which is how torch rebuilds its newer dtypes. Its name is in stored results."""
    import torch

    tensor = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8, device="cpu")
    return (tensor if len(data) >= LARGE_BYTES else tensor.clone())._typed_storage()


def load_typed_storage(storage: Any, dtype: Any) -> Any:
    """Its name is in stored results."""
    import torch

    return torch.storage.TypedStorage(wrap_storage=storage._untyped_storage, dtype=dtype, _internal=True)


def load_code(compiled: bytes, source: list[str]) -> types.CodeType:
    """Keeps the file's name and these lines of it, for tracebacks. Its name is in stored results."""
    code = marshal.loads(compiled)
    if source and "GPUPOOL_JOB_ID" in os.environ:
        lines, first = [*linecache.cache.get(code.co_filename, (0, 0, []))[2]], code.co_firstlineno - 1  # type: ignore[misc]
        lines += ["\n"] * (first - len(lines))
        lines[first : first + len(source)] = source
        linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)
    return code


def _last_line(code: types.CodeType) -> int:
    inner = [_last_line(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return max([code.co_firstlineno, *inner, *(line for *_, line in code.co_lines() if line)])


class Pickler(cloudpickle.Pickler):
    """Sends what a script defines by value, and tensors on the CPU."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=5)

    def reducer_override(self, value: Any) -> Any:
        if reduced := by_value.reduce_anew(value):
            return reduced
        if type(value) is types.CodeType:
            source = linecache.getlines(value.co_filename)[value.co_firstlineno - 1 : _last_line(value)]
            return load_code, (marshal.dumps(value), source)
        if torch := sys.modules.get("torch"):
            if issubclass(type(value), torch.nn.parallel.DistributedDataParallel):
                return operator.getitem, ([value.module], 0)  # the wrapper loads only inside a process group
            if type(value) is torch.storage.TypedStorage:
                return load_typed_storage, (value._untyped_storage, value.dtype)
            if type(value) is torch.UntypedStorage and value.device.type != "meta":
                storage = value.cpu()
                memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
                memory.owner = storage
                return load_storage, (pickle.PickleBuffer(memory),)
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or len(reduced) == 2:
            return reduced  # it is no class or function, or it travels by its name
        return by_value.amend_class(value, reduced) if isinstance(value, type) else by_value.amend_function(reduced)


def dump(value: Any, file: IO[bytes]) -> None:
    Pickler(file).dump(value)


def dumps(value: Any) -> bytes:
    dump(value, buffer := io.BytesIO())
    return buffer.getvalue()
