"""The outcome of one check."""

from __future__ import annotations

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from gpupool.errors import GpuPoolError

CheckState = Literal["ok", "FAILED", "skipped", "not run", "unknown", "not set up"]
"""`skipped` does not apply to the pool. `not run` does, but needs an earlier step that did not pass."""


class Skipped(Exception):
    """The check does not apply, for the reason given."""


class NotRun(Exception):
    """The check applies, but an earlier failure leaves it nothing to work on."""


@dataclass(frozen=True)
class CheckResult:
    """How one check ended, what it found, and how long it took."""

    check: str
    state: CheckState
    detail: str
    seconds: float = 0

    @property
    def passed(self) -> bool:
        """Whether it ran and found nothing wrong."""
        return self.state == "ok"

    @property
    def failed(self) -> bool:
        """Whether it ran and found something wrong."""
        return self.state == "FAILED"


def attempt(check: str, work: Callable[[], str]) -> CheckResult:
    """Run and time a check, which returns what it found or raises."""
    began = time.monotonic()
    state: CheckState
    try:
        state, detail = "ok", work()
    except Skipped as reason:
        state, detail = "skipped", str(reason)
    except NotRun as reason:
        state, detail = "not run", str(reason)
    except GpuPoolError as error:
        state, detail = "FAILED", str(error)
    except Exception as error:
        # A fault of gpupool's own is what a bug report needs most.
        state, detail = "FAILED", f"{error!r}\n{traceback.format_exc()}"
    return CheckResult(check, state, detail.strip(), round(time.monotonic() - began, 2))
