"""Checks that an installed library still has the parts that we use."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class ExpectedPart:
    """A function, class or object that a library must have."""

    name: str
    """As in `package.module:Class.method`."""
    arguments: tuple[str, ...] | None = None
    """The arguments that we pass to it. It must take these, and need no other."""
    mentions: tuple[str, ...] = ()
    """Attributes or keywords that its code must name. Those of an instance cannot be seen on the class."""

    def problem(self) -> str | None:
        """What is wrong with it, as in "has no x". None if all is well."""
        shown = self.name.replace(":", ".")
        try:
            found = pkgutil.resolve_name(self.name)
        except (ImportError, AttributeError) as error:
            return f"has no {shown} ({error})"
        if self.arguments is not None:
            try:
                inspect.signature(found).bind(**dict.fromkeys(self.arguments))
            except (TypeError, ValueError) as error:
                return f"has other arguments for {shown} ({error})"
        for word in self.mentions:
            code = getattr(inspect.unwrap(found), "__code__", None)
            if code is None or word not in (*code.co_names, *code.co_consts):
                return f"has no {word} in {shown}"
        return None


def first_problem(library: str, version: str, major: int, parts: Iterable[ExpectedPart]) -> str | None:
    """Why we cannot use this library's private parts, as in "torch 2.99 has no x". None if we can.

    Another major version may keep the names and change their meaning, so it is never trusted.
    """
    if version.partition(".")[0] != str(major):
        return f"{library} {version} is of a major version that gpupool does not know"
    for part in parts:
        if problem := part.problem():
            return f"{library} {version} {problem}"
    return None
