"""Reads and changes a node's limits.json, with or without an agent. It travels as text, and its input is the order."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

WATCHDOG = Path("/opt/gpupool/watchdog.py")
SETTINGS = WATCHDOG.with_suffix(".json")


def read(root: Path) -> dict[str, object] | None:
    """The node's limits, or None if it has never had any."""
    if not (root / "limits.json").exists():
        return None
    for name in ("limits.json", "limits.copy.json"):
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            limits = json.loads((root / name).read_text())
            if "started" in limits:
                return limits
    raise OSError(f"{root}/limits.json is corrupt")


def write(root: Path, limits: dict[str, object]) -> None:
    """Replace the node's limits, in one step that outlives a power cut."""
    draft = root / f"limits.{os.getpid()}.draft"
    with open(draft, "w") as file:
        json.dump(limits, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(root / "limits.json")


def _as_root(script: str, text: str = "") -> None:
    done = subprocess.run(["sudo", "-n", "sh", "-ec", script], input=text, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise OSError(done.stderr.strip())


def update_watchdog(source: str, additions: dict[str, object]) -> None:
    """Install this release's watchdog, with the settings that the node's lacks."""
    if WATCHDOG.read_text(encoding="utf-8") == source:
        return
    settings = {**additions, **json.loads(SETTINGS.read_text())}
    _as_root(f"cat >{SETTINGS}.new; sync {SETTINGS}.new; mv {SETTINGS}.new {SETTINGS}", json.dumps(settings))
    install = f"cat >{WATCHDOG}.new; sync {WATCHDOG}.new; mv {WATCHDOG}.new {WATCHDOG}"
    _as_root(f"{install}; systemctl restart gpupool-watchdog.service", source)


def main() -> dict[str, object]:
    """Carry out the order on the input, and return the answer."""
    order = json.loads(sys.stdin.buffer.readline())
    root = Path.home() / order["root"]
    # A node that has ended stays so, and one that is saving must not lose its watchdog.
    if (root / "ending").exists():
        return {"ended": True}
    limits = read(root)
    if limits and order["changes"]:
        write(root, {**limits, **order["changes"]})
        try:
            if order["watchdog"]:
                update_watchdog(**order["watchdog"])
        except (OSError, ValueError) as error:
            return {"limits": limits, "outdated": str(error)}
    return {"limits": limits}


if __name__ == "__main__":
    try:
        answer = main()
    except (OSError, ValueError) as error:
        answer = {"failed": str(error)}
    print(f"\ngpupool {json.dumps(answer)}", flush=True)
