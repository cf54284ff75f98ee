"""The one ssh command line that reaches a node. ssh is the system's own, and reads the user's settings itself."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from gpupool.errors import NodeError
from gpupool.protocol.inventory import Node, Pool
from gpupool.util.forks import NO_FORK
from gpupool.util.home import write_private
from gpupool.util.shell import SETUP_FAILED
from gpupool.util.terminal import say_once

SETTINGS_SECONDS = 60

# The user's settings say how to get in. These say what the session is for, and so they override the user's.
_SESSION = {
    "BatchMode": "yes",
    "LogLevel": "ERROR",
    "ServerAliveInterval": "3",
    "ServerAliveCountMax": "4",
    "RemoteCommand": "none",
    "ClearAllForwardings": "yes",
    "ForwardAgent": "no",
    "ForwardX11": "no",
    # An open master is used, but none is started: the user's own sessions would end with ours.
    "ControlMaster": "no",
}
# Before 8.7, OpenSSH refuses these.
_NEWER = {"SessionType": "default", "StdinNull": "no", "ForkAfterAuthentication": "no"}

_REMEDIES = {
    SETUP_FAILED: "Mend the pool's `setup`.",
    "Host key verification failed": "Connect once with ssh to check and accept its host key.",
    "Permission denied (": (
        "Check the user name, and load your key into ssh-agent or set `identity_file`. "
        "A colleague's stack must list your key under `users`. "
        "If it asks for a password or a code, set a ControlPath for it and keep an `ssh -M` to it open."
    ),
    "Could not resolve": "Check the host's name.",
    "not found": "Install Python 3.10 or newer there, or set the pool's `python`.",
}


def ssh_program() -> list[str]:
    """The start of every ssh command, with the settings file that GPUPOOL_SSH_CONFIG names."""
    if not shutil.which("ssh"):
        raise NodeError("There is no ssh on PATH. Install OpenSSH's client.")
    config = os.environ.get("GPUPOOL_SSH_CONFIG")
    if config:
        return ["ssh", "-F", os.path.expanduser(config)]
    return ["ssh"]


def _destination(host: str, user: str | None, port: int | None, jump: str | None) -> list[str]:
    arguments = []
    for flag, value in [("-l", user), ("-p", port), ("-J", jump)]:
        if value:
            arguments += [flag, str(value)]
    return [*arguments, "--", host]


def host_settings(
    host: str, user: str | None = None, port: int | None = None, jump: str | None = None
) -> dict[str, str]:
    """What ssh would use for a host, by each option's name in lower case. Empty if ssh refuses its configuration."""
    return dict(setting_lines(host, user, port, jump))


def setting_lines(
    host: str, user: str | None = None, port: int | None = None, jump: str | None = None
) -> list[tuple[str, str]]:
    """The same as pairs, since some options come several times."""
    command = [*ssh_program(), "-G", *_destination(host, user, port, jump)]
    with NO_FORK:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    with process:
        try:
            text = os.fsdecode(process.communicate(timeout=SETTINGS_SECONDS)[0])
        except subprocess.TimeoutExpired:
            process.kill()
            raise NodeError(f"`ssh -G {host}` hangs. Check the `Match exec` lines of your SSH settings.") from None
    return [(name, value) for name, _, value in (line.partition(" ") for line in text.splitlines()) if value]


def has_own_master(pool: Pool, node: Node) -> bool:
    """Whether logins to a node go through the user's own `ControlPath`."""
    return not node.host_key and "controlpath" in host_settings(str(node.host), node.user, node.port, pool.jump)


def identity_here(pool: Pool) -> str | None:
    """A pool's `identity_file`, unless that is a path on the machine of a colleague who brought the stack up."""
    if pool.identity_file and not os.access(os.path.expanduser(pool.identity_file), os.R_OK):
        say_once(f"Pool {pool.name}'s identity_file, {pool.identity_file}, cannot be read here. Trying your own keys.")
        return None
    return pool.identity_file


def ssh_command(
    pool: Pool, node: Node, line: str | None, keys: tuple[str, Path] | None = None, terminal: bool = False
) -> list[str]:
    """The command that gives `line` to the node's login shell. With no line, it opens that shell.

    A cloud node needs `keys`: the stack's client key, and a private folder to write it into. With an empty
    key, ssh offers the user's own.
    """
    destination = (str(node.host), node.user, node.port, pool.jump)
    theirs = host_settings(*destination)
    options = _SESSION | {name: value for name, value in _NEWER.items() if name.lower() in theirs}
    options["RequestTTY"] = "yes" if terminal else "no"
    if theirs.get("connecttimeout", "none") == "none":
        # The time covers a proxy's own login too.
        options["ConnectTimeout"] = "30" if theirs.keys() & {"proxyjump", "proxycommand"} else "10"
    identity = identity_here(pool)
    if node.host_key and keys:
        client_key, folder = keys
        lines = [f"{node.name} {key}\n" for key in node.host_key.splitlines()]
        known = write_private(folder / "known_hosts", "".join(lines))
        identity = str(write_private(folder / "key", client_key)) if client_key else None
        options |= {"UserKnownHostsFile": f'"{known}"', "HostKeyAlias": node.name, "StrictHostKeyChecking": "yes"}
        # A cloud hands the address out again, so a master that is open to it may lead to another machine.
        options["ControlPath"] = "none"
    command = [*ssh_program(), *(f"-o{name}={value}" for name, value in options.items())]
    if identity:
        command += ["-oIdentitiesOnly=yes", "-i", identity]
    command += _destination(*destination)
    if line:
        command.append(line)
    return command


def quote(word: str) -> str:
    """Quote a word so that sh, csh and fish all read it as it is, provided that it has one line."""
    if re.fullmatch(r"[\w./-]+", word, re.ASCII):
        return word
    # Even between single quotes, csh expands `!` and fish reads `\`. So these go outside, after a backslash.
    return "'" + re.sub(r"['!\\]", r"'\\\g<0>'", word) + "'"


def command_line(words: Sequence[str], shell: str) -> str:
    """What `shell` must be given to run `words`. One word alone is a whole line, such as `pwd; ls`."""
    is_csh = shell.endswith("csh")
    if len(words) == 1:
        # csh looks `!word` up in its history, which a single command does not have.
        return re.sub(r"(?<![\\$>])!(?=[^\s=~(])", r"\\!", words[0]) if is_csh else words[0]
    line = " ".join(map(quote, words))
    return line.replace("\n", "\\\n") if is_csh else line


def explain(said: str) -> str:
    """The cause and the remedy, from the end of what ssh and the login wrote to stderr."""
    lines = [line.strip().rstrip(".") for line in said.splitlines() if line.strip()][-3:]
    cause = "; ".join(lines) or "the connection closed"
    for line in reversed(lines):
        for sign, remedy in _REMEDIES.items():
            if sign in line:
                return f"{cause}. {remedy}"
    return f"{cause}. Check that it is up."
