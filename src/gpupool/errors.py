"""Errors, split by what the reader does next."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator


class GpuPoolError(Exception):
    """The base of every error that gpupool raises."""


class SpecError(GpuPoolError):
    """A definition or an argument is wrong: mend it."""


class ProvisionError(GpuPoolError):
    """The cloud or the engine said no."""


class NodeError(GpuPoolError):
    """A node is unreachable or unfit."""


class CouldNotLook(NodeError, ProvisionError):
    """A node, a bucket or a cloud did not answer, so what it holds is not known. That is never taken for nothing."""


class JobError(GpuPoolError):
    """The user's code failed. The original exception is `__cause__`, where it could be rebuilt."""

    def __init__(
        self, message: str, rank: int | None = None, node: str | None = None, exit_code: int | None = None
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.node = node
        self.exit_code = exit_code


@contextlib.contextmanager
def argument(shown: str) -> Iterator[None]:
    """Turns a parser's ValueError, which reads like "is not a duration", into a SpecError about `shown`."""
    try:
        yield
    except ValueError as problem:
        raise SpecError(f"{shown} {problem}" + ("" if str(problem).endswith((".", "?")) else ".")) from None


def hide_credentials(text: str, mask: str = "***@") -> str:
    return re.sub(r"(?<=://)[^/\s]+@", mask, text)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or all of them."""
    import difflib

    known = list(known)
    near = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean {near[0]}?" if near else f"Choose from: {', '.join(known)}."
