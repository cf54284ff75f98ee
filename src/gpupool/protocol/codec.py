"""The one encoder: dataclasses and enums to JSON and back, for all that is sent or stored.

It needs only the standard library, because it also runs in a job's own environment.

- A dataclass is an object with a key for each field. `stored_as` gives a field another key.
- A field whose default is None is left out while it is None.
- Unknown keys are ignored, so a later release can add a field that has a default.
- A class attribute `op` is sent as a key too. It tells the members of a union apart.
- A `bytes` field is left out. The wire sends it after the JSON.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from gpupool.util.files import Corrupt, read_json

T = TypeVar("T")

# What a converter takes and gives is known only at run time, from the annotations.
_Convert = Callable[[Any], Any]


class BadData(ValueError):
    """JSON that does not have the shape of the class that it is read as."""


class StrEnum(str, enum.Enum):
    """An enum that is stored, sent and printed as its value. Python has its own from 3.11 on."""

    def __str__(self) -> str:
        return str(self.value)


def stored_as(key: str) -> dict[str, str]:
    """The metadata of a field whose key in JSON is not its name."""
    return {"key": key}


def encode(value: object) -> dict[str, object]:
    """A dataclass as plain data, ready for `json.dumps`."""
    layout = _layout_of(type(value))
    data: dict[str, object] = {"op": layout.op} if layout.op else {}
    items = vars(value)
    for name, key, omits_none, converter in layout.fields:
        item = items[name]
        if item is not None:
            data[key] = converter.encode(item) if converter else item
        elif not omits_none:
            data[key] = None
    return data


def decode(kind: type[T], data: object) -> T:
    """The dataclass that plain data stands for. Raises BadData."""
    if not isinstance(data, dict):
        raise BadData(f"a {kind.__name__} must be an object")
    arguments = {}
    try:
        for name, key, _, converter in _layout_of(kind).fields:
            if key in data:
                item = data[key]
                arguments[name] = converter.decode(item) if converter and item is not None else item
        return kind(**arguments)
    except (TypeError, ValueError, AttributeError) as error:
        raise BadData(f"not a {kind.__name__}: {error}") from None


def decode_one_of(kinds: tuple[type[T], ...], data: object) -> T:
    """Like `decode`, as the first of `kinds` that has the data's `op` and finds all its required keys there."""
    if not isinstance(data, dict):
        raise BadData("a message must be an object")
    op = data.get("op")
    for kind in _by_op(kinds).get(str(op), ()):  # type: ignore[arg-type]
        if _layout_of(kind).required <= data.keys():
            return decode(kind, data)
    raise BadData(f"an unexpected message, with op {op!r} and the keys {sorted(data)}")


def to_json(value: object) -> bytes:
    """A dataclass as JSON."""
    return json.dumps(encode(value)).encode()


def read_stored(kind: type[T], path: Path) -> T | None:
    """The dataclass in a JSON file, or None if there is no such file. Raises Corrupt."""
    data = read_json(path)
    try:
        return None if data is None else decode(kind, data)
    except BadData:
        raise Corrupt(path) from None


def prepare(*kinds: type) -> None:
    """Read these classes' annotations now, so that processes which are forked later need not."""
    for kind in kinds:
        prepare(*_layout_of(kind).classes)


class _Converter(typing.NamedTuple):
    """The two directions for one annotation. Plain JSON values have none."""

    encode: _Convert
    decode: _Convert


_Field = tuple[str, str, bool, _Converter | None]
"""A field's name, its key, whether None is left out, and its converter. A plain tuple unpacks fastest."""


class _Layout(typing.NamedTuple):
    """How one dataclass is written."""

    op: str | None
    fields: list[_Field]
    required: set[str]
    classes: list[type]
    """The dataclasses that it holds."""


_layouts: dict[type, _Layout] = {}


def _layout_of(kind: type) -> _Layout:
    if kind not in _layouts:
        _layouts[kind] = _read_layout(kind)
    return _layouts[kind]


@functools.cache
def _by_op(kinds: tuple[type, ...]) -> dict[str, list[type]]:
    found: dict[str, list[type]] = {}
    for kind in kinds:
        found.setdefault(str(getattr(kind, "op", None)), []).append(kind)
    return found


def _read_layout(kind: type) -> _Layout:
    hints = typing.get_type_hints(kind)
    fields, required, classes = [], set(), []
    for field in dataclasses.fields(kind):
        hint = hints[field.name]
        if hint is bytes:
            continue
        key = field.metadata.get("key", field.name)
        fields.append((field.name, key, field.default is None, _converter_for(hint)))
        classes += _classes_in(hint)
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            required.add(key)
    return _Layout(getattr(kind, "op", None), fields, required, classes)


def _classes_in(hint: object) -> list[type]:
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return [hint]
    return [kind for argument in typing.get_args(hint) for kind in _classes_in(argument)]


def _converter_for(hint: object) -> _Converter | None:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return _union_converter([each for each in arguments if each is not type(None)])
    if origin is tuple:
        return _Converter(list, tuple)
    if origin is list:
        return _list_converter(_converter_for(arguments[0]))
    if origin is dict:
        return _dict_converter(_converter_for(arguments[1]))
    if isinstance(hint, type) and issubclass(hint, enum.Enum | Path):
        return _Converter(str, hint)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return _Converter(encode, functools.partial(decode, hint))
    return None


def _union_converter(members: list[type]) -> _Converter | None:
    if len(members) == 1:
        return _converter_for(members[0])
    if all(map(dataclasses.is_dataclass, members)):
        return _Converter(encode, functools.partial(decode_one_of, tuple(members)))
    return None


def _list_converter(item: _Converter | None) -> _Converter | None:
    if item is None:
        return None
    return _Converter(lambda items: list(map(item.encode, items)), lambda items: list(map(item.decode, items)))


def _dict_converter(item: _Converter | None) -> _Converter | None:
    if item is None:
        return None
    return _Converter(
        lambda items: {key: item.encode(each) for key, each in items.items()},
        lambda items: {key: item.decode(each) for key, each in items.items()},
    )
