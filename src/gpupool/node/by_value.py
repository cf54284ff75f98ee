"""Pickles by value those of a script's definitions that cloudpickle alone refuses, or rebuilds as something else.

Stored calls and results name this module's `load_*` and `restore_*` functions.
"""

from __future__ import annotations

import enum
import functools
import importlib
import os
import pkgutil
import re
import sys
import types
import typing
import weakref
from collections.abc import Callable

from gpupool.node.compat import cpython
from gpupool.node.compat.cloudpickle import ClassReduction, ClassState, Reduction, replace_captured

_GLOBAL_GENERATORS = ("random", "secrets", "numpy.random")

DEFINITIONS = (type, types.FunctionType, cpython.CACHED_FUNCTION, typing.NewType)
"""What plain pickle stores by its name."""

_sent_classes: weakref.WeakSet[type] = weakref.WeakSet()


def load_cached_function(function: types.FunctionType, maxsize: int | None, typed: bool) -> object:
    """Wrap a function in a new, empty cache."""
    return functools.lru_cache(maxsize, typed)(function)


def restore_dispatcher(
    dispatcher: cpython.Dispatcher,
    state: tuple[dict[type, Callable[..., object]], dict[str, object]],
) -> None:
    """Give a new `singledispatch` function its implementations and its names."""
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
    _sent_classes.add(cls)
    parts = ClassReduction.of(reduction)
    members = {}
    if issubclass(cls, enum.Enum):
        for name, member in cls.__members__.items():
            parts.body[name] = member.value  # aliases too
            parts.attributes.pop(name, None)
            # Names such as `_value_` are enum's own.
            members[name] = {key: each for key, each in vars(member).items() if not re.fullmatch("_.*_", key)}
    else:
        parts.body["__qualname__"] = cls.__qualname__
        # A NamedTuple's body may not have slots, and it gets them anyway.
        if "__slots__" in vars(cls) and not issubclass(cls, tuple):
            parts.body["__slots__"] = vars(cls)["__slots__"]
    return parts.make, parts.arguments, (parts.set_state, parts.state, members), None, None, restore_class


class _OwnEnviron:
    """A stand-in that arrives as the `os.environ` of the process that loads it."""

    def __reduce__(self) -> Reduction:
        return pkgutil.resolve_name, ("os:environ",)


def amend_function(reduction: Reduction) -> Reduction:
    """Keep `os.environ` out of cloudpickle's reduction of a function, as after `from os import environ`.

    A copy would store the sender's secrets, and lack the receiver's variables.
    """
    replace_captured(reduction, _without_environ)
    return reduction


def _without_environ(value: object) -> object:
    if value is os.environ:
        return _OwnEnviron()
    if type(value) is types.CellType:
        try:
            contents = value.cell_contents
        except ValueError:  # the cell is empty
            return value
        if contents is os.environ:
            return types.CellType(_OwnEnviron())
    return value


def reduce_special(value: object) -> Reduction | None:
    """Reduce a value that cloudpickle would refuse or copy. None for one that is left to cloudpickle."""
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        return _reduce_module(value)
    reduce = _REDUCERS.get(kind)
    return reduce(value) if reduce else None


def _cannot_be_imported(value: object) -> bool:
    return getattr(value, "__module__", None) == "__main__" or "<locals>" in getattr(value, "__qualname__", "")


def _reduce_module(module: object) -> Reduction | None:
    """Reduce a module that has a class of its own, as `torch.backends.cudnn` has. cloudpickle does not know those."""
    name = getattr(module, "__name__", "")
    if type(module) is not types.ModuleType and sys.modules.get(name) is module:
        return importlib.import_module, (name,)
    return None


def _reduce_method(method: object) -> Reduction | None:
    """Reduce a global generator's method, such as `random.random`, by name. With a copy, all ranks would draw alike."""
    name = getattr(method, "__name__", "")
    for module in _GLOBAL_GENERATORS:
        if getattr(sys.modules.get(module), "__dict__", {}).get(name) is method:
            return pkgutil.resolve_name, (f"{module}:{name}",)
    return None


def _reduce_cached_function(cached: cpython.CachedFunction) -> Reduction | None:
    if not _cannot_be_imported(cached):
        return None
    settings = cached.cache_parameters()
    attributes = {name: each for name, each in vars(cached).items() if name != "cache_parameters"}
    return load_cached_function, (cached.__wrapped__, settings["maxsize"], settings["typed"]), attributes


def _reduce_dispatcher(function: types.FunctionType) -> Reduction | None:
    if not cpython.is_dispatcher(function) or not _cannot_be_imported(function):
        return None
    registry = dict(vars(function)["registry"])
    names = {name: getattr(function, name) for name in ("__module__", "__name__", "__qualname__", "__doc__")}
    return functools.singledispatch, (registry[object],), (registry, names), None, None, restore_dispatcher


def _reduce_partial_method(method: functools.partialmethod[object]) -> Reduction:
    return functools.partial(functools.partialmethod, **method.keywords), (method.func, *method.args)


def _reduce_context_manager(manager: object) -> Reduction | None:
    """Reduce a context manager that has not been entered, as one that decorates a function never is."""
    arguments = cpython.context_manager_arguments(manager)
    return (type(manager), arguments) if arguments else None


def _reduce_sort_key(key: typing.Any) -> Reduction | None:
    if key.obj is not None:
        return None  # it wraps an item already
    return functools.cmp_to_key, (cpython.comparison_of(key),)


def _reduce_new_type(new: typing.NewType) -> Reduction | None:
    if not _cannot_be_imported(new):
        return None
    return typing.NewType, (vars(new)["__name__"], new.__supertype__), vars(new)


_REDUCERS: dict[type, Callable[..., Reduction | None]] = {
    types.MethodType: _reduce_method,
    types.BuiltinMethodType: _reduce_method,
    types.FunctionType: _reduce_dispatcher,
    cpython.CACHED_FUNCTION: _reduce_cached_function,
    functools.cached_property: lambda each: (type(each), (each.func,), {"attrname": each.attrname}),
    functools.partialmethod: _reduce_partial_method,
    functools.singledispatchmethod: lambda each: (type(each), (each.func,), {"dispatcher": each.dispatcher}),
    # A dispatcher's cache, which `functools.wraps` hands on to whatever wraps the dispatcher.
    weakref.WeakKeyDictionary: lambda each: (type(each), (), None, None, iter(list(each.items()))),
    cpython.SORT_KEY: _reduce_sort_key,
    **dict.fromkeys(cpython.GENERATOR_CONTEXT_MANAGERS, _reduce_context_manager),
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
