"""The user-data of a cloud node. Pulumi's program writes it for a fixed node, and a head for each launch."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from gpupool.node import watchdog

NODE_USER = "ubuntu"
NODE_ROOT = "/var/lib/gpupool/node"

_WATCHDOG_UNIT = f"""\
[Unit]
StartLimitIntervalSec=0
[Service]
ExecStartPre=-/usr/bin/install -d -o {NODE_USER} {NODE_ROOT}
ExecStart=/usr/bin/python3 -I /opt/gpupool/watchdog.py /opt/gpupool/watchdog.json
Restart=always
RestartSec=5
OOMScoreAdjust=-1000
[Install]
WantedBy=multi-user.target
"""
_START_WATCHDOG = ["systemctl", "enable", "--now", "gpupool-watchdog.service"]


@dataclass(frozen=True)
class Watch:
    """The watchdog's settings."""

    cloud: str
    spot: bool = False
    lifetime: float | None = None
    idle_seconds: float | None = None
    backstop_seconds: float | None = None
    """How long after its launch the cloud itself ends the node. On AWS the watchdog moves that on."""
    capacity_ends: float | None = None
    """When the cloud starts to take back the reserved capacity that the node stands in."""
    schedule_prefix: str | None = None
    """On AWS, what comes before the instance's id in the name of its backstop's schedule."""
    is_builder: bool = False
    is_head: bool = False
    """It is the head of a pool that sizes itself, whose agent must run with no client there to start it."""
    is_launched: bool = False
    """Such a head has launched it, and it ends once that falls silent."""
    root: str = NODE_ROOT

    def to_json(self) -> str:
        """The text of `watchdog.json`."""
        return json.dumps(asdict(self))


def cloud_config(setup: str, watch: str, logins: list[str], host_key: tuple[str, str]) -> str:
    """What gives a node its keys, its watchdog and its set-up script. `logins` are the public keys that it lets in."""
    user = {"name": NODE_USER, "groups": ["docker"], "shell": "/bin/bash", "sudo": "ALL=(ALL) NOPASSWD:ALL"}
    files = {
        "/etc/apt/apt.conf.d/99-gpupool": 'APT::Periodic::Enable "0";\nAPT::Periodic::Unattended-Upgrade "0";\n',
        "/etc/security/limits.d/gpupool.conf": "* - memlock unlimited\n* - nofile 1048576\n",
        "/etc/systemd/system/gpupool-watchdog.service": _WATCHDOG_UNIT,
        "/opt/gpupool/watchdog.json": f"{watch}\n",
        "/opt/gpupool/watchdog.py": Path(watchdog.__file__).read_text(encoding="utf-8"),
        "/opt/gpupool/setup.sh": setup,
    }
    lines = [
        "#cloud-config",
        _entry("users", [{**user, "ssh_authorized_keys": logins}]),
        _entry("ssh_pwauth", False),
        _entry("ssh_keys", {"ed25519_private": host_key[0], "ed25519_public": host_key[1]}),
        # The watchdog starts early, so that a boot which fails or hangs later cannot leave the node billing.
        # This runs before write_files, but systemd holds the command back until that stage of cloud-init is over.
        _entry("bootcmd", [["systemd-run", "--no-block", "--collect", *_START_WATCHDOG]]),
        "write_files:",
    ]
    for path, content in files.items():
        lines += [f"  - path: {path}", "    content: |"]
        lines += [f"      {line}" if line else "" for line in content.splitlines()]
    # The watchdog again, for an image that runs no bootcmd.
    commands = [["install", "-d", "-o", NODE_USER, NODE_ROOT], _START_WATCHDOG, ["bash", "/opt/gpupool/setup.sh"]]
    return "\n".join([*lines, _entry("runcmd", commands), ""])


def _entry(key: str, value: object) -> str:
    """One key of the document. JSON is YAML, and a head has no library for that."""
    return f"{key}: {json.dumps(value)}"
