"""A node's standing conversation with the first node, by which each knows that the other is still there."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

from gpupool.node.host.sharing.offer import exchange_beats
from gpupool.node.host.sharing.probe import sees
from gpupool.protocol.failures import FailureKind, Refused
from gpupool.protocol.sharing import JoinShare, Probe, Probed, ShareBeat, ShareDecided
from gpupool.protocol.wire import BEAT_SECONDS, SILENCE_SECONDS, Link, LinkLost
from gpupool.util.threads import in_background

log = logging.getLogger(__name__)


def blame_first_node(error: LinkLost | Refused) -> Refused:
    """What a lost link to the first node, or that node's refusal, means for this one."""
    if isinstance(error, Refused):
        return Refused(f"cannot use the shared folder, because the job's first node {error}", error.kind)
    return Refused(f"lost the job's first node, which holds the shared folder: {error}", FailureKind.NODE)


class Membership:
    """Holds the conversation of `JoinShare` in a thread of its own, until it is closed."""

    def __init__(self, token: str, connect: Callable[[], Link]) -> None:
        self.decision: Future[ShareDecided] = Future()
        self.loss: Future[Refused] = Future()
        """Why the first node stopped answering, after the decision."""
        self._leaving = threading.Event()
        in_background(self._run, token, connect)

    def close(self) -> None:
        """Have the thread hang up, which tells the first node that this one has left."""
        self._leaving.set()

    def _run(self, token: str, connect: Callable[[], Link]) -> None:
        try:
            with contextlib.closing(connect()) as link:
                link.stream.settimeout(SILENCE_SECONDS)
                link.send(JoinShare(token))
                self._await_decision(link)
                while not self._leaving.wait(BEAT_SECONDS):
                    exchange_beats(link)
        except (LinkLost, Refused) as error:
            self._fail(blame_first_node(error))
        except Exception as error:
            log.exception("A fault while sharing a folder")
            self._fail(Refused(f"failed while sharing the job's folder: {error!r}", FailureKind.SETUP))

    def _await_decision(self, link: Link) -> None:
        while not self._leaving.is_set():
            message = link.receive(ShareBeat, Probe, ShareDecided)
            if isinstance(message, ShareDecided):
                self.decision.set_result(message)
                return
            # A node that has given up must not help the others to a decision.
            if not self._leaving.is_set():
                link.send(Probed(sees(message)) if isinstance(message, Probe) else ShareBeat())

    def _fail(self, refusal: Refused) -> None:
        if self.decision.done():
            self.loss.set_result(refusal)
        else:
            self.decision.set_exception(refusal)
