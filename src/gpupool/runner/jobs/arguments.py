"""A job's arguments as short text, for its record and its report. Those are kept and shared, so it holds no secret."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import inspect
import itertools
import pathlib
import re
import shlex
from collections.abc import Iterable, Sequence

from gpupool.node.job.script import Call

MASK = "***"
LONGEST = 1000
LONGEST_VALUE, MOST_ITEMS, DEEPEST = 200, 30, 3

_SECRET_NAME = re.compile(r"(secret|token|password|passwd|passphrase|credentials?|(?<![a-z])key|apikey|auth)$", re.I)
_SECRET_VALUE = re.compile(
    r"(?<=://)[^/\s]+(?=@)|(?<=\?)\S+=\S+|\b(?:hf_|gh[pousr]_|sk-|ya29\.|AKIA|ASIA|eyJ)[\w.-]{12,}"
)


def of_command(command: Sequence[str], secrets: Iterable[str]) -> str:
    """A command line, as a shell would take it. `secrets` are values to leave out."""
    hidden = _Hider(secrets)
    words = []
    for before, word in zip(["", *command], command, strict=False):
        name, equals, _ = word.partition("=")
        if before.startswith("-") and _SECRET_NAME.search(before):
            words.append(MASK)
        elif equals and _SECRET_NAME.search(name):
            words.append(f"{shlex.quote(name)}={MASK}")
        else:
            words.append(shlex.quote(hidden.text(word)))
    return _cut(" ".join(words), LONGEST)


def of_call(call: Call, secrets: Iterable[str]) -> str:
    """A call's arguments, by name where they have one. Other objects than plain data are shown by their type."""
    function, positional, keywords = call
    hidden = _Hider(secrets)
    # Their names say which of them are secrets.
    names = itertools.chain(_parameters_of(function), itertools.repeat(""))
    pairs = itertools.chain(zip(names, positional, strict=False), keywords.items())
    return _joined(f"{name}{'=' if name else ''}{hidden.named(name, value, DEEPEST)}" for name, value in pairs)


def _parameters_of(function: object) -> Sequence[str]:
    """The names of a plain function's positional parameters."""
    code = getattr(inspect.unwrap(function), "__code__", None) if inspect.isfunction(function) else None
    return code.co_varnames[: code.co_argcount] if code else ()


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}..."


def _joined(items: Iterable[str]) -> str:
    """The first items. No more are taken than fit, so a large value costs no more than a small one."""
    shown: list[str] = []
    for item in items:
        if len(shown) == MOST_ITEMS or sum(map(len, shown)) > LONGEST:
            return _cut(", ".join([*shown, "..."]), LONGEST)
        shown.append(item)
    return _cut(", ".join(shown), LONGEST)


class _Hider:
    """Shows values without secrets. It calls no `__repr__` of the user's, which may be slow, or fail."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)

    def text(self, text: str) -> str:
        # Cut before a long text is searched, and so far out that a secret which is shown in part is still whole.
        text = text[: LONGEST_VALUE + LONGEST + max(map(len, self._secrets), default=0)]
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return _cut(_SECRET_VALUE.sub(MASK, text), LONGEST_VALUE)

    def named(self, name: object, value: object, depth: int) -> str:
        is_secret = isinstance(name, str) and isinstance(value, str) and _SECRET_NAME.search(name[-20:])
        return MASK if is_secret else self.value(value, depth)

    def value(self, value: object, depth: int) -> str:
        kind = type(value).__name__
        if value is None or type(value) in (bool, float) or (type(value) is int and value.bit_length() < 200):
            return repr(value)
        if isinstance(value, enum.Enum):
            return f"{kind}.{value.name}"
        if isinstance(value, str | pathlib.PurePath):
            return repr(self.text(str(value)))
        if not depth:
            return f"<{kind}>"
        if type(value) in (list, tuple) and isinstance(value, Iterable):
            return f"[{_joined(self.value(each, depth - 1) for each in value)}]"
        if isinstance(value, dict):
            pairs = (f"{self.value(key, 0)}: {self.named(key, each, depth - 1)}" for key, each in value.items())
            return f"{{{_joined(pairs)}}}"
        if fields := _fields_of(value):
            return f"{kind}({_joined(f'{name}={self.named(name, each, depth - 1)}' for name, each in fields.items())})"
        return f"<{kind}>"


def _fields_of(value: object) -> dict[str, object]:
    """The fields of a configuration, but for those that a dataclass keeps out of its own `repr`."""
    if isinstance(value, argparse.Namespace):
        return vars(value)
    if dataclasses.is_dataclass(type(value)) and dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value) if each.repr}
    return {}
