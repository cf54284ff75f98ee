"""Shell scripts around a pool's `setup`."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

SETUP_FAILED = "The pool's setup failed at"


def setup_script(lines: Sequence[str]) -> str:
    """Lines for bash that run each of a pool's own, and end the shell at the first that fails.

    Each is evaluated by itself, so that a stray quote spoils nothing after it. `set -e` would trip up `module` and
    `conda`. They read no input and print to stderr, since the standard streams may be the way to an agent.
    """
    steps = []
    for line in lines:
        complaint = shlex.quote(f"{SETUP_FAILED}: {' '.join(line.split())}")
        steps.append(f"eval {shlex.quote(line)} </dev/null >&2 || {{ printf '%s\\n' {complaint} >&2; exit 1; }}\n")
    return "".join(steps)
