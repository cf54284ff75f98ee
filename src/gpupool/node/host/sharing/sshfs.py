"""One sshfs process, whose standard streams go over a link to the first node."""

from __future__ import annotations

import contextlib
import logging
import socket
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from gpupool.node.host.sharing import mount_table
from gpupool.node.host.sharing.membership import blame_first_node
from gpupool.node.relay import relay
from gpupool.protocol.failures import FailureKind, Refused
from gpupool.protocol.sharing import OpenSftp
from gpupool.protocol.wire import SILENCE_SECONDS, Link, LinkLost
from gpupool.util.log import ignoring
from gpupool.util.threads import in_background

log = logging.getLogger(__name__)

MOUNT_SECONDS = 20
END_SECONDS = 1


def open_sftp(token: str, connect: Callable[[], Link]) -> Link:
    """A link to a new sftp-server on the first node."""
    try:
        with contextlib.ExitStack() as on_failure:
            link = on_failure.enter_context(contextlib.closing(connect()))
            link.stream.settimeout(SILENCE_SECONDS)
            link.ask(OpenSftp(token))
            on_failure.pop_all()
    except (LinkLost, Refused) as error:
        raise blame_first_node(error) from None
    return link


def _options() -> list[str]:
    """The options of a mount that shows other nodes' changes at once, in the words of the installed sshfs."""
    usage = subprocess.run(["sshfs", "-h"], stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    known = usage.stdout + usage.stderr
    # The kernel drops a file's pages whenever it is opened, so `direct_io`, which would break mmap, is not needed.
    options = ["attr_timeout=0", "entry_timeout=0", "negative_timeout=0"]
    # The login may have another number on each host.
    options.append("idmap=user")
    options.append("passive" if "-o passive" in known else "slave")
    options += ["dir_cache=no"] if "dir_cache" in known else ["cache=no", "big_writes"]
    if "no_contain_symlinks" in known:
        # Else links that are absolute or have `..` cannot be read. That guards against a server that is not trusted.
        options.append("no_contain_symlinks")
    return options


class Sshfs:
    """Mounts the first node's folder at `path`, under the name `source`. It owns `link` once it has been made."""

    def __init__(self, link: Link, path: Path, source: str) -> None:
        self.loss: Future[Refused] = Future()
        """Why the mount stopped working. It is also set after `close`."""
        self._path = path
        self._source = source
        self._said: Future[str] = Future()
        # `source` ends in a colon, which stands for the folder that the server runs in.
        command = ["sshfs", "-f", "-o", ",".join(_options()), source, str(path)]
        ours, theirs = socket.socketpair()
        with theirs:
            # It unmounts and ends with its input, and so with the agent. Signals for the agent's group pass it by.
            self._process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.PIPE,
                cwd="/",
                start_new_session=True,
            )
        in_background(self._read_errors)
        in_background(self._carry, link, ours)

    def _read_errors(self) -> None:
        last = ""
        if self._process.stderr:
            with self._process.stderr as lines:
                for line in lines:
                    text = line.decode(errors="replace").rstrip()
                    log.info("sshfs at %s: %s", self._path, text)
                    last = f"{last}\n{text}"[-1000:]
        self._said.set_result(last)

    def _carry(self, link: Link, ours: socket.socket) -> None:
        why = Refused("lost the shared folder, because its sshfs ended", FailureKind.NODE)
        with ours, contextlib.closing(link):
            try:
                relay(link, ours)
            except LinkLost as error:
                why = blame_first_node(error)
            finally:
                # Before its input closes, or it would unmount.
                self.kill()
                self.loss.set_result(why)

    def wait_until_mounted(self) -> None:
        """Return once the mount is there. Raises Refused if sshfs ends first, or takes too long."""
        deadline = time.monotonic() + MOUNT_SECONDS
        while mount_table.source_at(self._path) != self._source:
            if time.monotonic() > deadline:
                raise Refused(f"could not mount the shared folder in {MOUNT_SECONDS} s", FailureKind.NODE)
            if self._said.done() and self._process.poll() is not None:
                raise self._why_not_mounted()
            time.sleep(0.01)

    def _why_not_mounted(self) -> Refused:
        if self._process.returncode < 0:
            return self.loss.result()
        said = self._said.result() or f"\nsshfs ended with code {self._process.returncode}"
        return Refused(f"could not mount the shared folder. Mend what this names:{said}", FailureKind.SETUP)

    def kill(self) -> None:
        """Make every use of the mount fail, also those that wait now.

        The dead mount stays. Without it, the ranks would write to the bare folder beneath, and get no error.
        """
        self._process.kill()

    def close(self) -> None:
        """Unmount, and end sshfs."""
        mount_table.unmount(self._path, self._source)
        # It ends by itself once it has closed its files on the server, unless a process still uses the mount.
        with ignoring("waiting for sshfs to end", subprocess.TimeoutExpired):
            self._process.wait(END_SECONDS)
        self.kill()
        with ignoring("waiting for a killed sshfs to end", subprocess.TimeoutExpired):
            self._process.wait(END_SECONDS)
        # It may have been about to mount.
        mount_table.unmount(self._path, self._source)
