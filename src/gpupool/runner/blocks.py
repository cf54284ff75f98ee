"""Which stack the enclosing `with` block names, in a program with threads and asyncio tasks."""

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
    runner: Runner
    outer: _Block | None


_innermost: contextvars.ContextVar[_Block | None] = contextvars.ContextVar("block", default=None)
_open: list[_Block] = []


def _own() -> _Block | None:
    block = _innermost.get()
    while block and block not in _open:
        block = block.outer
    return block


def enter(runner: Runner) -> None:
    block = _Block(runner, _own())
    _open.append(block)
    _innermost.set(block)


def leave(runner: Runner) -> bool:
    """Whether that was the runner's last block."""
    its_blocks, own = [block for block in [*_open] if block.runner is runner], _own()
    _open.remove(own if own and own.runner is runner else its_blocks[-1])
    return not any(block.runner is runner for block in [*_open])


def enclosing_runner() -> Runner | None:
    if block := _own():
        return block.runner
    if threading.current_thread() is threading.main_thread():
        return None
    # A thread that was started inside a block does not inherit it, so it takes the one that is open.
    blocks = [*_open]
    innermost = [block.runner for block in blocks if not any(other.outer is block for other in blocks)]
    stacks = {runner.inventory.id: runner for runner in innermost}
    if len(stacks) > 1:
        names = " and ".join(sorted(runner.inventory.name for runner in stacks.values()))
        raise SpecError(f"This thread is in no `with` block, and other threads are in those of {names}. Pass stack=.")
    return next(iter(stacks.values()), None)
