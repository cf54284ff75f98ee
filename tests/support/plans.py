"""Plans that a test makes up. It imports no emulator, since the quick tests' environment has none."""

import dataclasses


def with_no_changes(stack):
    """A plan that names no node to remove, so that `apply` goes straight to the engine."""
    return dataclasses.replace(stack.plan(offline=True), steps=[])
