"""The messages with which `up` says who may use a node."""

from __future__ import annotations

from dataclasses import field

from gpupool.protocol.wire import Empty, Message, Rpc
from gpupool.util.frozen import frozen

SHARED_STACK = "stack.json"
"""The file in an ssh host's node folder from which a colleague with no state attaches."""


@frozen()
class AccessSet(Message):
    """The node has its new keys."""

    still_let_in: list[str]
    """The removed users whose keys the login also has on lines that the stack did not write."""


@frozen(kw_only=True)
class SetAccess(Rpc[AccessSet]):
    """Give a node the keys that it lets in, and those of the stack's that it holds. A head passes them on."""

    op = "set_access"
    logins: dict[str, list[str]]
    """Public keys by their holder's name."""
    link_key: str = field(repr=False)
    host_key: tuple[str, str] | None = field(repr=False)
    """The private and the public half, for a cloud node."""


@frozen()
class KeepStack(Rpc[Empty]):
    """Have a node store this text as its `SHARED_STACK`."""

    op = "keep_stack"
    text: str = field(repr=False)
