"""The private parts of cloudpickle that we use: the layout of its reductions, and its table of globals."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import cloudpickle

Reduction = tuple[Any, ...]
"""What `__reduce__` returns."""
ClassState = tuple[dict[str, object], dict[str, object]]
"""A class's attributes, and a mapping that cloudpickle leaves empty."""


@dataclass(frozen=True)
class ClassReduction:
    """The pieces of cloudpickle's reduction of a class. It has no hook for adding what it leaves out."""

    make: Callable[..., type]
    arguments: tuple[Any, ...]
    state: ClassState
    set_state: Callable[[type, ClassState], object]

    @classmethod
    def of(cls, reduction: Reduction) -> ClassReduction:
        """Take a reduction apart. Changes to `body` and `attributes` change the reduction."""
        make, arguments, state, _, _, set_state = reduction
        return cls(make, arguments, state, set_state)

    @property
    def body(self) -> dict[str, object]:
        """What the class is made with. For an enum, these are its members."""
        return self.arguments[3]

    @property
    def attributes(self) -> dict[str, object]:
        """What is set on the class afterwards."""
        return self.state[0]


def is_by_value(reduction: Reduction) -> bool:
    """Whether cloudpickle's reduction of a class or function holds its definition, and not just a way to find it."""
    return len(reduction) > 2


def replace_captured(reduction: Reduction, replace: Callable[[object], object]) -> None:
    """Pass each global, default and cell in a function's reduction through `replace`.

    A pickler's own hooks cannot tell these from the same object as an argument.
    """
    _, slots = reduction[2]
    for key in ("__globals__", "__kwdefaults__"):
        if slots[key]:
            slots[key] = {name: replace(value) for name, value in slots[key].items()}
    for key in ("__defaults__", "__closure__"):
        if slots[key]:
            slots[key] = tuple(map(replace, slots[key]))


def substitute_globals(pickler: cloudpickle.Pickler, real: dict[str, object], stand_in: dict[str, object]) -> None:
    """Have functions whose globals are `real` arrive with `stand_in` as theirs. Else they get a new dict."""
    pickler.globals_ref[id(real)] = stand_in
