"""The messages that give all of a job's nodes one folder. Each conversation is with the job's first node."""

from __future__ import annotations

from dataclasses import field

from gpupool.protocol.wire import Empty, Message, Rpc
from gpupool.util.frozen import frozen


@frozen()
class ShareRequest(Message):
    """The base of the requests about a shared folder."""

    token: str = field(repr=False)
    """The secret of the attempt that the folder belongs to."""


@frozen()
class JoinShare(Rpc[Empty], ShareRequest):
    """Count the sender among the folder's users, until it closes the link or falls silent.

    The first node sends `ShareBeat` and at most one `Probe`, which are each answered, and then `ShareDecided`.
    From there on the sender sends `ShareBeat`, and the first node answers.
    """

    op = "join_share"


@frozen()
class ShareBeat(Message):
    """The sender is alive. The answer is the same."""

    op = "share_beat"


@frozen()
class Probe(Message):
    """Asks whether a node finds `secret` in the file at `path`, which lies in the folder. It answers `Probed`."""

    op = "probe"
    path: str
    secret: str = field(repr=False)


@frozen()
class Probed(Message):
    """Whether a node sees the folder at the first node's path, and may write there."""

    op = "probed"
    sees_folder: bool


@frozen()
class ShareDecided(Message):
    """How the nodes reach the folder."""

    op = "share_decided"
    common_path: str | None
    """Where all of them see it already. None if each has to mount it."""


@frozen()
class SftpStarted(Message):
    """The last message of a link that carries SFTP from now on."""

    op = "sftp_started"


@frozen()
class OpenSftp(Rpc[SftpStarted], ShareRequest):
    """Join the link to an sftp-server that runs in the folder.

    The sender writes nothing more until it has the answer, and an SFTP server never speaks first. So neither end's
    `Link` has read ahead into the stream.
    """

    op = "open_sftp"
