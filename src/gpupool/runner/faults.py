"""What can be wrong with a node, told apart by what the runner does next."""

from gpupool.errors import CouldNotLook, NodeError


class Unreachable(CouldNotLook):
    """It may answer later."""


class Dropped(Unreachable):
    """The connection was accepted and then closed, as a busy sshd does to some."""


class Unfit(Unreachable):
    """It answers, but cannot run the node program."""


class NotSetUp(Unfit):
    """A cloud node's set-up has failed or is not over, so it has never held a job."""


class Ended(NodeError):
    """A limit or a `down` ended it."""


class Misfit(NodeError):
    """The nodes that work now are too few for a job."""


class UnknownJob(NodeError):
    """The node holds no job of that id."""
