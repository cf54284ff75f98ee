"""Finds the programs that a mount needs, and installs sshfs on a cloud node."""

from __future__ import annotations

import logging
import os
import shutil
import subprocess
import sys
import threading
import time

from gpupool.errors import hide_credentials
from gpupool.protocol.failures import FailureKind, Refused

log = logging.getLogger(__name__)

FUSE_DEVICE = "/dev/fuse"
APT_LOCK_SECONDS = 600
APT_PAUSE_SECONDS = 1

# Debian's, Red Hat's, Arch's and Alpine's, SUSE's, and those of builds from source.
_SFTP_FOLDERS = (
    "/usr/lib/openssh",
    "/usr/libexec/openssh",
    "/usr/lib/ssh",
    "/usr/libexec/ssh",
    "/usr/libexec",
    "/usr/local/libexec",
)
_installing = threading.Lock()


def find_fusermount() -> str | None:
    """The program that mounts and unmounts for a user other than root."""
    return shutil.which("fusermount3") or shutil.which("fusermount")


def find_sftp_server() -> str | None:
    """OpenSSH's sftp-server, which is seldom on the PATH."""
    return shutil.which("sftp-server", path=os.pathsep.join([*_SFTP_FOLDERS, *os.get_exec_path()]))


def has_sshfs() -> bool:
    """Whether sshfs and its fusermount are installed."""
    return bool(shutil.which("sshfs") and find_fusermount())


def obstacle(may_install: bool) -> str | None:
    """Why this node could not serve or mount a folder, with the remedy. It goes on from "Node X"."""
    if not sys.platform.startswith("linux"):
        return "does not run Linux, so it cannot mount a shared folder. Use hosts that have a file system in common"
    if not may_install and not shutil.which("sshfs"):
        return "has no sshfs. Install it: `sudo apt-get install sshfs`, or `sudo dnf install fuse-sshfs`"
    if not may_install and not find_fusermount():
        return "has no fusermount. Install it: `sudo apt-get install fuse3`, or `sudo dnf install fuse3`"
    if not find_sftp_server():
        return (
            "has no sftp-server. Install it: `sudo apt-get install openssh-sftp-server`, "
            "or `sudo dnf install openssh-server`"
        )
    try:
        # Opened, because a container's rules on devices do not show in the file's mode.
        os.close(os.open(FUSE_DEVICE, os.O_RDWR))
    except FileNotFoundError:
        return f"has no {FUSE_DEVICE}. Run `sudo modprobe fuse`, or if it is a container, give it that device"
    except OSError as error:
        return (
            f"cannot open {FUSE_DEVICE}: {error.strerror}. Run `sudo chmod 666 {FUSE_DEVICE}`, "
            "or if it is a container, give it that device"
        )
    return None


def install_sshfs() -> None:
    """Install sshfs with apt. It waits for apt's locks, which a new machine's own updates often hold."""
    deadline = time.monotonic() + APT_LOCK_SECONDS
    with _installing:
        while not has_sshfs():
            # Only the install can tell whether a repository that is out of order was needed.
            update = _apt_get("update")
            install = _apt_get("install", "--no-install-recommends", "sshfs")
            if install.returncode == 0:
                return
            is_locked = "Could not get lock" in update.stdout + install.stdout
            if not is_locked or time.monotonic() > deadline:
                raise _could_not_install("\n".join(install.stdout.splitlines()[-10:]))
            time.sleep(APT_PAUSE_SECONDS)


def _apt_get(*arguments: str) -> subprocess.CompletedProcess[str]:
    # Without the last, Ubuntu restarts services after an install.
    variables = ["LC_ALL=C", "DEBIAN_FRONTEND=noninteractive", "NEEDRESTART_SUSPEND=1"]
    options = ["-qy", "-o", "Acquire::Retries=3", "-o", "DPkg::Lock::Timeout=60"]
    command = ["sudo", "-n", "env", *variables, "apt-get", *options, *arguments]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        )
    except OSError as error:
        raise _could_not_install(str(error)) from None
    log.info("`apt-get %s` ended with code %d: %s", arguments[0], done.returncode, done.stdout[-500:])
    return done


def _could_not_install(said: str) -> Refused:
    text = "could not install sshfs. Add it to the image's `apt` packages, or mend what this names:\n"
    return Refused(text + hide_credentials(said), FailureKind.SETUP)
