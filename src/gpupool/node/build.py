"""Running the commands that build an environment."""

from __future__ import annotations

import collections
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path

from gpupool.errors import hide_credentials
from gpupool.node.wire import Refused
from gpupool.proxy import exempt_loopback


class Build:
    """Runs one job's build commands, with their output in its log and its credentials kept out.

    `secrets` is None when the job had some and they were lost. `snapshot` names the job's files in the node's store.
    """

    def __init__(self, secrets: dict[str, str] | None, say: Callable[[str], None], snapshot: str | None = None) -> None:
        self.secrets, self.secrets_lost = secrets or {}, secrets is None
        self.say, self.snapshot = say, snapshot
        self._process: subprocess.Popen[str] | None = None
        self.stopped = False

    def stop(self) -> None:
        self.stopped = True
        if (process := self._process) and process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def _scrubbed(self, line: str) -> str:
        line = hide_credentials(line)
        for secret in self.secrets.values():
            line = line.replace(secret, "***") if len(secret) > 3 else line
        return line

    def run(self, *command: str | Path, cwd: str | None = None, variables: dict[str, str] | None = None) -> None:
        last: collections.deque[str] = collections.deque(maxlen=15)
        env = {**os.environ, **(variables or {}), "NO_COLOR": "1"}
        exempt_loopback(env)
        with subprocess.Popen(
            command,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        ) as self._process:
            if self.stopped:
                self.stop()
            for line in self._process.stdout or ():
                last.append(self._scrubbed(line.rstrip()))
                self.say(last[-1])
        if self._process.returncode:
            raise Refused("could not build the environment. Mend what this names:\n" + "\n".join(last), "setup")
