"""Follows a job, and gives this terminal to each of its processes that stops in the debugger, one at a time."""

from __future__ import annotations

import sys

from gpupool.errors import NodeError
from gpupool.protocol.records import JobRecord, Pause
from gpupool.protocol.wire import Link
from gpupool.runner.jobs.printing import Printer
from gpupool.runner.jobs.tracker import JobTracker
from gpupool.util.log import ignoring
from gpupool.util.polling import holds_within
from gpupool.util.terminal import say

# After `next`, the same process stops again within this time, unless it waits for another that is stopped.
STEP_SECONDS = 1


class Debugging:
    """One blocking call's following of its job."""

    def __init__(self, tracker: JobTracker, printer: Printer) -> None:
        self._tracker = tracker
        self._printer = printer
        self._served: set[str] = set()
        self._last: Pause | None = None

    def follow(self) -> None:
        """Show the job's log until the job is over."""
        from gpupool.runner.jobs.terminals import attending

        self._follow_to_a_pause()
        if not self._waiting(self._tracker.record):
            return
        with ignoring("loading line editing", ImportError):
            import readline  # noqa: F401
        with attending(self._tracker):
            while self._waiting(self._tracker.record):
                if pause := self._next_pause():
                    self._serve(pause)
                self._follow_to_a_pause()

    def _follow_to_a_pause(self) -> None:
        self._tracker.follow(self._printer, wait=True, until=lambda record: bool(self._waiting(record)))

    def _waiting(self, record: JobRecord) -> list[Pause]:
        pauses = record.pauses if record.state.is_active else []
        return [pause for pause in pauses if pause.socket not in self._served]

    def _next_pause(self) -> Pause | None:
        """The pause of the process that the user is stepping through, or else the lowest rank's."""

        def is_clear() -> bool:
            # This also shows what was printed before the pause.
            self._tracker.refresh(self._printer)
            waiting = self._waiting(self._tracker.record)
            return not (self._last and waiting) or any(map(self._is_of_last_process, waiting))

        holds_within(STEP_SECONDS, is_clear, pause=0.05)
        waiting = self._waiting(self._tracker.record)
        return min(waiting, key=lambda pause: (not self._is_of_last_process(pause), pause.rank), default=None)

    def _is_of_last_process(self, pause: Pause) -> bool:
        return self._last is not None and (pause.node, pause.pid) == (self._last.node, self._last.pid)

    def _serve(self, pause: Pause) -> None:
        from gpupool.runner.jobs.terminals import can_prompt, open_terminal

        self._served.add(pause.socket)
        try:
            with open_terminal(self._tracker, pause.node, pause.socket) as link:
                # Closing the link lets the process go on.
                if can_prompt():
                    self._introduce(pause)
                    _converse(link)
        except NodeError as error:
            say(str(error))
        self._last = pause

    def _introduce(self, pause: Pause) -> None:
        if not self._is_of_last_process(pause):
            others = len(self._waiting(self._tracker.record))
            rest = f" {others} more will follow." if others else ""
            say(f"Rank {pause.rank} on {pause.node} is in pdb. `c` goes on, and `q` or Ctrl-C ends the job.{rest}")


def _converse(link: Link) -> None:
    from gpupool.protocol.terminals import Command, GoesOn, Prompt

    while isinstance(message := link.receive(Prompt, GoesOn), Prompt):
        shown, newline, prompt = message.text.rpartition("\n")
        print(shown, end=newline, flush=True)
        try:
            link.send(Command(input(prompt)))
        except EOFError:
            link.send(Command("EOF"))
        except NotImplementedError:  # a notebook that is run by a program
            return
    sys.stdout.write(message.text)
