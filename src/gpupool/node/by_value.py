"""Pickles by value those of a script's definitions that cloudpickle alone refuses, or rebuilds as something else.

Stored calls and results name this module's `load_*` and `restore_*` functions.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import gc
import importlib
import os
import pkgutil
import re
import sys
import types
import typing
import weakref
from collections.abc import Callable

Reduction = tuple[typing.Any, ...]
"""What `__reduce__` returns."""
ClassState = tuple[dict[str, object], dict[str, object]]
"""cloudpickle's: the class's attributes, and a mapping that it leaves empty."""

_CachedFunction = type(functools.cache(abs))
_SortKey = type(functools.cmp_to_key(max))
_DISPATCHER_CODE = functools.singledispatch(abs).__code__  # type: ignore[attr-defined]
_GLOBAL_GENERATORS = ("random", "secrets", "numpy.random")

DEFINITIONS = (type, types.FunctionType, _CachedFunction, typing.NewType)
"""What plain pickle stores by its name."""

_sent_classes: weakref.WeakSet[type] = weakref.WeakSet()


def load_cached_function(function: types.FunctionType, maxsize: int | None, typed: bool) -> object:
    return functools.lru_cache(maxsize, typed)(function)


def restore_dispatcher(
    dispatcher: functools._SingleDispatchCallable[object],
    state: tuple[dict[type, Callable[..., object]], dict[str, object]],
) -> None:
    registry, attributes = state
    for kind, function in registry.items():
        dispatcher.register(kind, function)
    for name, value in attributes.items():
        setattr(dispatcher, name, value)


def restore_class(
    cls: type, state: tuple[Callable[[type, ClassState], object], ClassState, dict[str, dict[str, object]]]
) -> None:
    """Fill in a class that has just been made. One that comes back to its sender stays as it is.

    cloudpickle would replace its methods with the job's copies, which no longer see the script's variables.
    """
    if cls in _sent_classes:
        return
    set_attributes, attributes, members = state
    set_attributes(cls, attributes)
    for name, own in members.items():
        vars(getattr(cls, name)).update(own)


def amend_class(cls: type, reduction: Reduction) -> Reduction:
    """Add to cloudpickle's reduction of a class what it leaves out."""
    make, arguments, state, _, _, set_attributes = reduction
    _sent_classes.add(cls)
    # The fourth argument is the body that the class is made with. All else is set on it afterwards.
    body, attributes = arguments[3], state[0]
    members = {}
    if issubclass(cls, enum.Enum):
        for name, member in cls.__members__.items():
            body[name] = member.value  # aliases too
            attributes.pop(name, None)
            # Names such as `_value_` are enum's own.
            members[name] = {key: each for key, each in vars(member).items() if not re.fullmatch("_.*_", key)}
    else:
        body["__qualname__"] = cls.__qualname__
        # A NamedTuple's body may not have slots, and it gets them anyway.
        if "__slots__" in vars(cls) and not issubclass(cls, tuple):
            body["__slots__"] = vars(cls)["__slots__"]
    return make, arguments, (set_attributes, state, members), None, None, restore_class


class _OwnEnviron:
    """Arrives as the `os.environ` of the process that loads it."""

    def __reduce__(self) -> Reduction:
        return pkgutil.resolve_name, ("os:environ",)


def amend_function(reduction: Reduction) -> Reduction:
    """Keep `os.environ` out of cloudpickle's reduction of a function, as after `from os import environ`.

    A copy would store the sender's secrets, and lack the receiver's variables.
    """

    def own(value: object) -> object:
        if type(value) is types.CellType:
            with contextlib.suppress(ValueError):  # the cell is empty
                return types.CellType(_OwnEnviron()) if value.cell_contents is os.environ else value
        return _OwnEnviron() if value is os.environ else value

    _, parts = reduction[2]
    for key in ("__globals__", "__kwdefaults__"):
        parts[key] = parts[key] and {name: own(value) for name, value in parts[key].items()}
    for key in ("__defaults__", "__closure__"):
        parts[key] = parts[key] and tuple(map(own, parts[key]))
    return reduction


def reduce_anew(value: object) -> Reduction | None:
    """How to get a value again that cloudpickle would refuse or copy. None for one that is left to cloudpickle."""
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        return _reduce_module(value)
    reduce = _REDUCERS.get(kind)
    return reduce(value) if reduce else None


def _cannot_be_imported(value: object) -> bool:
    return getattr(value, "__module__", None) == "__main__" or "<locals>" in getattr(value, "__qualname__", "")


def _reduce_module(module: object) -> Reduction | None:
    """cloudpickle does not know a module that has a class of its own, as `torch.backends.cudnn` has."""
    name = getattr(module, "__name__", "")
    if type(module) is not types.ModuleType and sys.modules.get(name) is module:
        return importlib.import_module, (name,)
    return None


def _reduce_method(method: object) -> Reduction | None:
    """`from random import random` gives a method. With a copy of its generator, every rank would draw alike."""
    name = getattr(method, "__name__", "")
    for module in _GLOBAL_GENERATORS:
        if getattr(sys.modules.get(module), "__dict__", {}).get(name) is method:
            return pkgutil.resolve_name, (f"{module}:{name}",)
    return None


def _reduce_cached_function(cached: functools._lru_cache_wrapper[object]) -> Reduction | None:
    if not _cannot_be_imported(cached):
        return None
    settings = cached.cache_parameters()
    attributes = {name: each for name, each in vars(cached).items() if name != "cache_parameters"}
    return load_cached_function, (cached.__wrapped__, settings["maxsize"], settings["typed"]), attributes


def _reduce_dispatcher(function: types.FunctionType) -> Reduction | None:
    if function.__code__ is not _DISPATCHER_CODE or not _cannot_be_imported(function):
        return None
    registry = dict(vars(function)["registry"])
    names = {name: getattr(function, name) for name in ("__module__", "__name__", "__qualname__", "__doc__")}
    return functools.singledispatch, (registry[object],), (registry, names), None, None, restore_dispatcher


def _reduce_partial_method(method: functools.partialmethod[object]) -> Reduction:
    return functools.partial(functools.partialmethod, **method.keywords), (method.func, *method.args)


def _reduce_context_manager(manager: object) -> Reduction | None:
    """One that decorates a function is never entered itself. Entering it deletes these attributes."""
    made_of = vars(manager)
    return (type(manager), (made_of["func"], made_of["args"], made_of["kwds"])) if "func" in made_of else None


def _reduce_new_type(new: typing.NewType) -> Reduction | None:
    return (typing.NewType, (vars(new)["__name__"], new.__supertype__), vars(new)) if _cannot_be_imported(new) else None


_REDUCERS: dict[type, Callable[..., Reduction | None]] = {
    types.MethodType: _reduce_method,
    types.BuiltinMethodType: _reduce_method,
    types.FunctionType: _reduce_dispatcher,
    _CachedFunction: _reduce_cached_function,
    functools.cached_property: lambda each: (type(each), (each.func,), {"attrname": each.attrname}),
    functools.partialmethod: _reduce_partial_method,
    functools.singledispatchmethod: lambda each: (type(each), (each.func,), {"dispatcher": each.dispatcher}),
    # A dispatcher's cache, which `functools.wraps` hands on to whatever wraps the dispatcher.
    weakref.WeakKeyDictionary: lambda each: (type(each), (), None, None, iter(list(each.items()))),
    # A sort key has no attribute for its function.
    _SortKey: lambda key: (functools.cmp_to_key, (gc.get_referents(key)[-1],)) if key.obj is None else None,
    contextlib._GeneratorContextManager: _reduce_context_manager,
    contextlib._AsyncGeneratorContextManager: _reduce_context_manager,
    # These are in annotations, which travel with their function or class.
    typing.NewType: _reduce_new_type,
    typing.ParamSpec: lambda each: (type(each), (each.__name__,)),
}
if sys.version_info >= (3, 11):
    _REDUCERS[typing.TypeVarTuple] = _REDUCERS[typing.ParamSpec]
if sys.version_info >= (3, 12):

    def _reduce_type_alias(alias: typing.TypeAliasType) -> Reduction | None:
        make = functools.partial(typing.TypeAliasType, type_params=alias.__type_params__)
        return (make, (alias.__name__, alias.__value__)) if _cannot_be_imported(alias) else None

    _REDUCERS[typing.TypeAliasType] = _reduce_type_alias
