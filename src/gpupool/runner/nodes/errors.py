"""What can be wrong with a node, told apart by what the runner does next."""

from gpupool.errors import CouldNotLook, NodeError


class Unreachable(CouldNotLook):
    """A node did not answer. It may do so later."""


class Dropped(Unreachable):
    """A node accepted the connection and then closed it, as a busy sshd does to some."""


class NodeUnusable(Unreachable):
    """A node answers, but cannot run the node program."""


class NotSetUp(NodeUnusable):
    """A cloud node's set-up has failed or is not over, so it has never held a job."""


class Ended(NodeError):
    """A node was ended by a limit or by `down`."""


class Misfit(NodeError):
    """The nodes that work now are too few for a job."""


class UnknownJob(NodeError):
    """The node holds no job of that id."""
