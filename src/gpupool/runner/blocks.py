"""Tracks the open `with` blocks of stacks and runners, for each thread and asyncio task."""

from __future__ import annotations

import contextvars
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpupool.errors import SpecError

if TYPE_CHECKING:
    from gpupool.runner.runner import Runner


@dataclass(eq=False)
class _Block:
    """One open `with` block, and the one around it."""

    runner: Runner
    outer: _Block | None


_innermost: contextvars.ContextVar[_Block | None] = contextvars.ContextVar("block", default=None)
_open: list[_Block] = []


def _own() -> _Block | None:
    """Return the innermost block of this thread or task that is still open."""
    block = _innermost.get()
    while block and block not in _open:
        block = block.outer
    return block


def enter(runner: Runner) -> None:
    """Open a block, inside which calls that name no stack go to this runner."""
    block = _Block(runner, _own())
    _open.append(block)
    _innermost.set(block)


def leave(runner: Runner) -> bool:
    """Close a block of this runner's, and return whether it was its last."""
    block = _own()
    if block is None or block.runner is not runner:
        block = _blocks_of(runner)[-1]
    _open.remove(block)
    return not _blocks_of(runner)


def _blocks_of(runner: Runner) -> list[_Block]:
    # Over a copy, since other threads enter and leave meanwhile.
    return [block for block in _open.copy() if block.runner is runner]


def enclosing_runner() -> Runner | None:
    """Return the runner of the block that the caller is in, if it is in one."""
    if block := _own():
        return block.runner
    if threading.current_thread() is threading.main_thread():
        return None
    # A thread that was started inside a block does not inherit it, so it takes the one that is open.
    blocks = _open.copy()
    innermost = [block.runner for block in blocks if not any(other.outer is block for other in blocks)]
    stacks = {runner.inventory.id: runner for runner in innermost}
    if len(stacks) > 1:
        names = " and ".join(sorted(runner.inventory.name for runner in stacks.values()))
        raise SpecError(f"This thread is in no `with` block, and other threads are in those of {names}. Pass stack=.")
    return next(iter(stacks.values()), None)
