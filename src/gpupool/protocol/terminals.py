"""The messages that join a user's terminal to a job: to a rank in the debugger, or to a shell beside the ranks.

A terminal is a Unix socket in the job's scratch folder on a node. A link reaches it through the head and the worker,
which only pass bytes on. Whatever waits for the user does so for as long as `Attend` keeps coming.
A map with `reuse=True` reaches its jobs in the same way, with the messages of `protocol/items.py`.
"""

from __future__ import annotations

from dataclasses import field

from gpupool.protocol.wire import Empty, Message, Rpc
from gpupool.util.frozen import frozen

ATTEND_SECONDS = 2
PATIENCE_SECONDS = 20
"""After so long with no `Attend`, a rank goes on and a shell ends."""

ITEMS_SOCKET = "items"
"""The terminal of an item server."""
START_SECONDS = 10
"""How long the head, and then the worker, waits for that one before it refuses, so that its caller need not poll."""


@frozen()
class Attend(Rpc[Empty]):
    """Tell a head that someone is at a terminal of this job's. That counts as use of the pool."""

    op = "attend"
    job: str


@frozen()
class OpenTerminal(Rpc[Empty]):
    """Join the link to a terminal of a running job, in the way of `OpenTunnel`."""

    op = "open_terminal"
    job: str
    node: str | None
    """None is the job's first node, once it has one."""
    socket: str | None
    """That of a `Pause`, or `ITEMS_SOCKET`. None starts a shell."""


@frozen()
class OpenPartTerminal(Rpc[Empty]):
    """The same, from the head to the node that runs the part with this token."""

    op = "open_part_terminal"
    token: str = field(repr=False)
    socket: str | None


# With a debugger.


@frozen()
class Prompt(Message):
    """What the debugger has written since the last command. It ends in the prompt, and a `Command` answers it."""

    op = "prompt"
    text: str


@frozen()
class Command(Message):
    """A line for the debugger."""

    op = "command"
    line: str


@frozen()
class GoesOn(Message):
    """The debugger's last message, with the rest of what it has written."""

    op = "goes_on"
    text: str


# With a shell.


@frozen()
class Window(Message):
    """The user's terminal. It comes first, and again whenever its size changes."""

    op = "window"
    term: str
    rows: int
    columns: int


@frozen()
class Text(Message):
    """What the user has typed, or what the shell has written."""

    op = "text"
    body: bytes = b""


@frozen()
class Exited(Message):
    """The shell's last message."""

    op = "exited"
    code: int
