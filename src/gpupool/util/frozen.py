"""Frozen dataclasses that are quick to define.

`dataclass(frozen=True)` compiles six methods for each class, and every command defines over a hundred such classes.
That took a quarter of a short command's time. Here only `__init__` is compiled, and the others are shared.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from _typeshed import DataclassInstance
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_: object) -> Callable[[T], T]:
        return lambda function: function


T = TypeVar("T")


def _values(instance: DataclassInstance) -> tuple[object, ...]:
    return tuple(getattr(instance, field.name) for field in dataclasses.fields(instance) if field.compare)


def _equals(instance: DataclassInstance, other: DataclassInstance) -> bool:
    return _values(instance) == _values(other) if type(other) is type(instance) else NotImplemented


def _hash(instance: DataclassInstance) -> int:
    return hash(_values(instance))


def _repr(instance: DataclassInstance) -> str:
    shown = [f"{field.name}={getattr(instance, field.name)!r}" for field in dataclasses.fields(instance) if field.repr]
    return f"{type(instance).__qualname__}({', '.join(shown)})"


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(*, kw_only: bool = False) -> Callable[[type[T]], type[T]]:
    """Like `dataclass(frozen=True)`, except that only the type checker refuses an assignment to a field."""

    def decorate(kind: type[T]) -> type[T]:
        for name, method in {"__eq__": _equals, "__hash__": _hash, "__repr__": _repr}.items():
            if name not in vars(kind):
                setattr(kind, name, method)
        return dataclasses.dataclass(kind, eq=False, repr=False, kw_only=kw_only)

    return decorate
