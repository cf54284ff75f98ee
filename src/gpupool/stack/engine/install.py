"""Finds Pulumi's engine, or installs it under gpupool's home.

`GPUPOOL_PULUMI` picks one outright: a path, `installer` or `conda-forge`.
"""

from __future__ import annotations

import fcntl
import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

from gpupool.errors import ProvisionError
from gpupool.util.home import home
from gpupool.util.terminal import say

log = logging.getLogger(__name__)

OLDEST_ENGINE = "3.125.0"
_CONDA = Path(__file__).parents[2] / "node" / "host" / "environments" / "conda.py"
_CONDA_RECIPE = {
    "channels": ["conda-forge"],
    "dependencies": [f"pulumi-core >={OLDEST_ENGINE}", "pulumi-sdk-python"],
    "cuda": None,
}
_INSTALLER = """
import sys, urllib.request
from pulumi.automation import PulumiCommand
from gpupool.util.web import opener

urllib.request.install_opener(opener())
PulumiCommand.install(root=sys.argv[1])
"""


def _command(source: str, prefix: Path) -> list[str]:
    if source == "installer":
        return [sys.executable, "-c", _INSTALLER, str(prefix)]
    return [sys.executable, "-I", str(_CONDA), str(prefix), json.dumps(_CONDA_RECIPE)]


def _sources() -> list[str]:
    choice = os.environ.get("GPUPOOL_PULUMI")
    return [choice] if choice else ["installer", "conda-forge"]


def installed_engine() -> Path | None:
    """Return the engine's path, or None if it would have to be installed."""
    choice = os.environ.get("GPUPOOL_PULUMI")
    if choice not in (None, "", "installer", "conda-forge"):
        named = shutil.which(os.path.expanduser(choice))
        if not named:
            raise ProvisionError(f"GPUPOOL_PULUMI={choice} is no program. Give a path, `installer` or `conda-forge`.")
        return Path(named).absolute()
    if not choice and (found := shutil.which("pulumi")):
        return Path(found).absolute()
    for source in _sources():
        if (home("engine") / source / "complete").exists():
            return home("engine") / source / "bin" / "pulumi"
    return None


def find_engine() -> Path:
    """Return the engine's path, after installing it if there is none."""
    if engine := installed_engine():
        return engine
    failures = []
    with (home("engine") / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for source in _sources():
            if engine := installed_engine():
                return engine
            prefix = home("engine") / source
            say(f"Installing Pulumi's engine from {'its installer' if source == 'installer' else source} ...")
            try:
                subprocess.run(_command(source, prefix), capture_output=True, text=True, check=True, timeout=600)
                (prefix / "complete").touch()
                log.info("Installed Pulumi's engine in %s", prefix)
                return prefix / "bin" / "pulumi"
            except subprocess.SubprocessError as error:
                said = f"{getattr(error, 'stdout', '') or ''}{getattr(error, 'stderr', '') or ''}".strip()
                failures.append(f"{source}: {(said or str(error)).splitlines()[-1]}")
                log.warning("Pulumi's engine could not be installed from %s", failures[-1])
    remedy = "Run `brew install pulumi`" if sys.platform == "darwin" else "Put `pulumi` on PATH"
    raise ProvisionError(f"Pulumi's engine could not be installed ({'; '.join(failures)}). {remedy}.")
