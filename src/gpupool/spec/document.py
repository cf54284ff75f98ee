"""A YAML file as plain data that remembers its lines.

Scalars stay text, so that `3.10` keeps its zero and `no` is not a boolean. The models convert them.
"""

from __future__ import annotations

import re
import warnings
from pathlib import Path
from typing import Any, TypeAlias, cast

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from gpupool.errors import SpecError
from gpupool.spec.reading import read_at_most

MAX_BYTES = 128 * 1024
MAX_VALUES = 50_000
MAX_DEPTH = 20
# Web pages leave these, and YAML takes them for part of a word.
_NO_BREAK_SPACE = re.compile("(?m)^ *(?:-|[\\w-]+:)?(?:\u00a0|\u2007|\u202f)".encode())

KeyPath = tuple[str | int, ...]
"""The keys and list indices that lead to a value."""
Data: TypeAlias = "dict[str, Data] | list[Data] | str | None"


def _parse(path: Path) -> Node | None:
    """Return the file's tree of YAML nodes. The library gets its bytes, and decodes them itself."""
    try:
        raw = read_at_most(path, MAX_BYTES)
    except OSError as error:
        raise SpecError(f"{path}: cannot be read: {error.strerror}. Check the path.") from None
    if pasted := _NO_BREAK_SPACE.search(raw):
        line = raw.count(b"\n", 0, pasted.start()) + 1
        raise SpecError(f"{path}:{line}: has a no-break space where YAML needs a plain one. Type it again.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return YAML(typ="safe", pure=True).compose(raw)
    except ReaderError as error:
        line = raw.count(b"\n", 0, error.position) + 1
        raise SpecError(f"{path}:{line}: has a byte that is not text. Save it as UTF-8.") from None
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise SpecError(
            f"{path}:{mark.line + 1 if mark else 1}: is not valid YAML: {problem}. "
            "Indent with spaces, and quote text that holds special characters."
        ) from None
    except RecursionError:
        raise SpecError(f"{path}:1: is nested over {MAX_DEPTH} deep. Flatten it.") from None


class Document:
    """The content of a YAML file, in `data`, with the line of each value."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[KeyPath, int] = {}
        root = _parse(path)
        self._values_left = MAX_VALUES
        self.data: Any = None if root is None else self._convert(root, (), 0)

    def where(self, place: KeyPath) -> str:
        """Return `file:line` for a value, or for the nearest one around it."""
        while place and place not in self._lines:
            place = place[:-1]
        return f"{self.path}:{self._lines.get(place, 1)}"

    def _refuse(self, node: Node, problem: str) -> SpecError:
        return SpecError(f"{self.path}:{node.start_mark.line + 1}: {problem}")

    def _convert(self, node: Node, place: KeyPath, depth: int) -> Data:
        self._values_left -= 1
        if self._values_left < 0 or depth > MAX_DEPTH:
            limits = f"{MAX_VALUES:,} values or {MAX_DEPTH} levels"
            raise self._refuse(node, f"expands to over {limits}. Use fewer aliases.")
        self._lines.setdefault(place, node.start_mark.line + 1)
        if not str(node.tag).startswith("tag:yaml.org,2002:") or "python/" in str(node.tag):
            raise self._refuse(node, f"the tag {node.tag} means nothing here. Remove it, or quote the text.")
        if isinstance(node, ScalarNode):
            return None if str(node.tag).endswith(":null") else node.value
        if isinstance(node, MappingNode):
            return self._mapping(node, place, depth + 1)
        return [self._convert(item, (*place, index), depth + 1) for index, item in enumerate(node.value)]

    def _mapping(self, node: Node, place: KeyPath, depth: int) -> dict[str, Data]:
        mapping: dict[str, Data] = {}
        merged: list[Node] = []
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise self._refuse(key, "a key must be plain text. Quote text that starts with { or [.")
            if key.value == "<<":
                merged += value.value if isinstance(value, SequenceNode) else [value]
            elif key.value in mapping:
                first = self._lines[(*place, key.value)]
                raise self._refuse(key, f"the key {key.value!r} is also on line {first}. Keep one of them.")
            else:
                self._lines.setdefault((*place, key.value), key.start_mark.line + 1)
                mapping[key.value] = self._convert(value, (*place, key.value), depth)
        for base in merged:
            if not isinstance(base, MappingNode):
                raise self._refuse(base, "only a mapping can be merged with <<. Anchor a mapping.")
            inherited = cast("dict[str, Data]", self._convert(base, place, depth))
            mapping = inherited | mapping
        return mapping
