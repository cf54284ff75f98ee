"""gpupool's exceptions, split by what the reader does next, and helpers that word their messages."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator


class GpuPoolError(Exception):
    """The base of every error that gpupool raises."""


class SpecError(GpuPoolError):
    """A definition or an argument is wrong. The message says what to change."""


class ProvisionError(GpuPoolError):
    """The cloud or Pulumi refused to make, change or delete something."""


class NodeError(GpuPoolError):
    """A node cannot be reached, or cannot run jobs."""


class CouldNotLook(NodeError, ProvisionError):
    """A node, a bucket or a cloud did not answer, so what it holds is not known. That is never taken for nothing."""


class JobError(GpuPoolError):
    """The user's code failed. The original exception is `__cause__`, where it could be rebuilt.

    Attributes:
        rank: The rank that failed first, if that is known.
        node: The name of that rank's node.
        exit_code: That rank's exit code, if that is known.
    """

    def __init__(
        self, message: str, rank: int | None = None, node: str | None = None, exit_code: int | None = None
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.node = node
        self.exit_code = exit_code


@contextlib.contextmanager
def argument(shown: str) -> Iterator[None]:
    """Turn a parser's ValueError, which reads like "is not a duration", into a SpecError about `shown`."""
    try:
        yield
    except ValueError as problem:
        raise SpecError(as_sentence(f"{shown} {problem}")) from None


def as_sentence(text: str) -> str:
    """End the text with a full stop, unless it has one or is a question."""
    return text if text.endswith((".", "?")) else f"{text}."


def hide_credentials(text: str, mask: str = "***@") -> str:
    """Replace the `user:password@` of every URL in the text with `mask`."""
    return re.sub(r"(?<=://)[^/\s]+@", mask, text)


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known word, or all of them."""
    import difflib

    known = list(known)
    near = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean {near[0]}?" if near else f"Choose from: {', '.join(known)}."
