"""The processes that keep a login open between commands."""

from tests.support.commands import gpupool
from tests.support.processes import having, processes_under, wait_for


def keepers_under(folder):
    return having("gpupool.runner.nodes.keeper", processes_under(folder))


def logs_in(*arguments):
    """Run a command, and say whether it made a login of its own."""
    return "Connecting to node" in gpupool("-v", *arguments).stderr


def wait_for_keeper(stack):
    wait_for(lambda: not logs_in("jobs", stack), what="a keeper to take commands")
