"""Runs the commands that build an environment."""

from __future__ import annotations

import collections
import logging
import os
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path

from gpupool.errors import hide_credentials
from gpupool.protocol.failures import FailureKind, Refused
from gpupool.util.log import ignoring
from gpupool.util.proxy import exempt_loopback

log = logging.getLogger(__name__)


class Build:
    """Runs one job's build commands, with their output in its log and its credentials kept out.

    `secrets` is None when the job had some and they were lost. `snapshot` names the job's files in the node's store.
    """

    def __init__(
        self, secrets: dict[str, str] | None, say: Callable[[str], None], snapshot: str | None = None, umask: int = -1
    ) -> None:
        """A negative `umask` leaves the agent's own."""
        self._umask = umask
        self.secrets = secrets or {}
        self.secrets_lost = secrets is None
        self.say = say
        self.snapshot = snapshot
        self._process: subprocess.Popen[str] | None = None
        self.stopped = False

    def stop(self) -> None:
        """Kill the command that runs, and any that starts later."""
        self.stopped = True
        process = self._process
        if process and process.poll() is None:
            with ignoring("stopping a build command", ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def without_secrets(self, text: str) -> str:
        """The text with the build's secrets, and the logins in its URLs, masked."""
        text = hide_credentials(text)
        for secret in self.secrets.values():
            if len(secret) > 3:
                text = text.replace(secret, "***")
        return text

    def run(self, *command: str | Path, cwd: str | None = None, variables: dict[str, str] | None = None) -> None:
        """Run a command to its end. If it fails, the job fails with the last lines of its output."""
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
            umask=self._umask,
        ) as self._process:
            if self.stopped:
                self.stop()
            for line in self._process.stdout or ():
                last.append(self.without_secrets(line.rstrip()))
                self.say(last[-1])
        if self._process.returncode:
            log.info("A build command, %s, ended with code %d", command[0], self._process.returncode)
            raise Refused(
                "could not build the environment. Mend what this names:\n" + "\n".join(last), FailureKind.SETUP
            )
