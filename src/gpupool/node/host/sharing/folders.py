"""What a node does about shared folders: it offers them as a job's first node, and joins them as any."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from gpupool.node.host.sharing import programs
from gpupool.node.host.sharing.membership import Membership
from gpupool.node.host.sharing.mount import Mount, remove_leftovers
from gpupool.node.host.sharing.offer import Offer, exchange_beats, not_offered
from gpupool.node.host.sharing.sshfs import open_sftp
from gpupool.node.host.sharing.waiting import result_of, run_unless_stopped
from gpupool.protocol.failures import FailureKind, Refused
from gpupool.protocol.sharing import JoinShare, OpenSftp, ShareRequest
from gpupool.protocol.wire import BEAT_SECONDS, SILENCE_SECONDS, Link, Message

ENDED_OFFERS_KEPT = 256


class SharedFolders:
    """A node's offers and mounts. Making it unmounts what a killed agent left in the node's folder, `root`."""

    def __init__(self, root: Path) -> None:
        self._records = root / "mounts"
        self._offers: dict[str, Offer] = {}
        self._ended: collections.deque[str] = collections.deque(maxlen=ENDED_OFFERS_KEPT)
        """The tokens of the last offers, so that a node which comes too late does not wait for one."""
        self._changed = threading.Condition()
        remove_leftovers(self._records)

    def obstacle(self, may_install: bool) -> str | None:
        """Why this node could not serve or mount a folder, with the remedy. It goes on from "Node X"."""
        return programs.obstacle(may_install)

    @contextlib.contextmanager
    def offer(self, token: str, folder: Path, nodes: int) -> Iterator[None]:
        """Share `folder` with the attempt's `nodes`, this one among them. Leaving waits until they have left."""
        offer = Offer(folder.absolute(), nodes)
        with self._changed:
            self._offers[token] = offer
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                del self._offers[token]
                self._ended.append(token)
            offer.close()

    @contextlib.contextmanager
    def join(
        self,
        token: str,
        connect: Callable[[], Link],
        mount_point: Path,
        *,
        may_install: bool,
        is_stopped: Callable[[], bool],
        say: Callable[[str], None],
    ) -> Iterator[Path]:
        """Wait for the first node's offer, and yield the path at which all nodes have its folder.

        That is the folder's own if they all see it there, and else `mount_point`. `connect` opens a link to the
        first node. Leaving raises Refused if the mount stopped working meanwhile.

        A container must be given the mount point's parent. Docker's daemon may not enter a user's mount, but it
        carries one along with the folder above.
        """
        with contextlib.closing(Membership(token, connect)) as membership:
            decision = result_of(membership.decision, is_stopped)
            if decision.common_path:
                yield Path(decision.common_path)
                return
            _prepare_to_mount(may_install, is_stopped, say)
            link = run_unless_stopped(lambda: open_sftp(token, connect), is_stopped)
            with contextlib.closing(Mount(token, mount_point, self._records, say)) as mount:
                mount.open(link)
                mount.fail_on(membership.loss)
                if not mount.loss:
                    yield mount_point
            if mount.loss:
                raise mount.loss

    def answer(self, link: Link, request: ShareRequest) -> Message:
        """Hold a conversation with a node of a job that this one is the first of. It lasts as long as its link."""
        link.stream.settimeout(SILENCE_SECONDS)
        match request:
            case JoinShare(token):
                self._await_offer(link, token).serve_member(link)
            case OpenSftp(token):
                offer = self._offers.get(token)
                if not offer:
                    raise not_offered()
                offer.serve_sftp(link)
            case _:
                raise TypeError(f"{type(request).__name__} has no handler")

    def _await_offer(self, link: Link, token: str) -> Offer:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: token in self._offers or token in self._ended, BEAT_SECONDS)
                if token in self._offers:
                    return self._offers[token]
                if token in self._ended:
                    raise not_offered()
            exchange_beats(link)


def _prepare_to_mount(may_install: bool, is_stopped: Callable[[], bool], say: Callable[[str], None]) -> None:
    """Install sshfs if that is needed and allowed. Raises Refused if this node cannot mount."""
    why_not = programs.obstacle(may_install)
    if not why_not and not programs.has_sshfs():
        say("Installing sshfs, for the shared folder. This waits for any other use of apt.")
        run_unless_stopped(programs.install_sshfs, is_stopped)
        why_not = programs.obstacle(may_install=False)
    if why_not:
        raise Refused(why_not, FailureKind.SETUP)
