"""Pickles arguments and results without copying their large buffers, and with tensors on the CPU."""

from __future__ import annotations

import ctypes
import functools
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

# Below this a storage is copied when it is loaded, which leaves it resizable.
LARGE_BYTES = 16 << 20
_CachedFunction = type(functools.cache(abs))
_DISPATCHER_CODE = functools.singledispatch(abs).__code__  # type: ignore[attr-defined]
DEFINITIONS = (type, types.FunctionType, _CachedFunction)
"""What plain pickle stores by its name."""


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


def load_cached_function(function: types.FunctionType, maxsize: int | None, typed: bool) -> object:
    """Its name is in stored results."""
    return functools.lru_cache(maxsize, typed)(function)


def restore_dispatcher(dispatcher: Any, state: tuple[dict[type, object], dict[str, object]]) -> None:
    """Its name is in stored results."""
    registry, attributes = state
    for kind, function in registry.items():
        dispatcher.register(kind, function)
    for name, value in attributes.items():
        setattr(dispatcher, name, value)


def _cannot_be_imported(function: Any) -> bool:
    return getattr(function, "__module__", None) == "__main__" or "<locals>" in getattr(function, "__qualname__", "")


def _reduce_decorated(value: Any) -> Any:
    """What functools' decorators make cannot be pickled as it is, so it is made anew. None for anything else."""
    if type(value) is functools.cached_property:
        return functools.cached_property, (value.func,), {"attrname": value.attrname}
    if type(value) is functools.partialmethod:
        return functools.partial(functools.partialmethod, **value.keywords), (value.func, *value.args)
    if type(value) is functools.singledispatchmethod:
        return functools.singledispatchmethod, (value.func,), {"dispatcher": value.dispatcher}
    if type(value) is _CachedFunction and _cannot_be_imported(value):
        settings = value.cache_parameters()
        attributes = {name: each for name, each in vars(value).items() if name != "cache_parameters"}
        return load_cached_function, (value.__wrapped__, settings["maxsize"], settings["typed"]), attributes
    if type(value) is types.FunctionType and value.__code__ is _DISPATCHER_CODE and _cannot_be_imported(value):
        registry = dict(value.registry)  # type: ignore[attr-defined]
        names = {name: getattr(value, name) for name in ("__module__", "__name__", "__qualname__", "__doc__")}
        return functools.singledispatch, (registry[object],), (registry, names), None, None, restore_dispatcher
    return None


class Pickler(cloudpickle.Pickler):
    """Sends what a script defines by value, and tensors on the CPU."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=5)

    def reducer_override(self, value: Any) -> Any:
        if reduced := _reduce_decorated(value):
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
        return super().reducer_override(value)


def dump(value: Any, file: IO[bytes]) -> None:
    Pickler(file).dump(value)


def dumps(value: Any) -> bytes:
    dump(value, buffer := io.BytesIO())
    return buffer.getvalue()
