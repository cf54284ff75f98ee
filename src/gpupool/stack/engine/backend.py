"""Where the engine keeps a stack's state: in the user's backend, or else in gpupool's own."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote

from gpupool.stack.engine.install import find_engine
from gpupool.stack.engine.project import PulumiProject, pulumi_home
from gpupool.util.files import read_cache, read_json
from gpupool.util.home import home
from gpupool.util.log import ignoring
from gpupool.util.owner import host_names, random_file, remember_host_name
from gpupool.util.proxy import exempt_loopback

log = logging.getLogger(__name__)


def _users_backend(project: PulumiProject) -> str | None:
    logged_in = read_json(pulumi_home() / "credentials.json", {}).get("current")
    return os.environ.get("PULUMI_BACKEND_URL") or project.backend or logged_in


def file_backend(project: PulumiProject, env: Mapping[str, str]) -> Path | None:
    """The folder of the backend that the engine uses with this environment. None if that is not a folder."""
    url = env.get("PULUMI_BACKEND_URL") or _users_backend(project) or ""
    if not url.startswith("file://"):
        return None
    return project.folder / os.path.expanduser(unquote(url.removeprefix("file://").partition("?")[0]))


def state_files(backend: Path, project: PulumiProject, stack: str | None) -> list[Path]:
    """The files in which a backend's folder holds a stack's state. There is one, unless its compression has changed."""
    folder = backend / ".pulumi" / "stacks" / project.name
    paths = [folder / f"{stack}.json{compressed}" for compressed in ("", ".gz", ".zst")]
    return [path for path in paths if path.exists()]


def engine_environment(project: PulumiProject, stack: str | None) -> dict[str, str]:
    """Return the environment in which the engine finds a stack's backend, its passphrase and this Python."""
    env = {"PULUMI_SKIP_UPDATE_CHECK": "true", **os.environ, "PULUMI_PYTHON_CMD": sys.executable}
    env["PATH"] = os.pathsep.join([str(find_engine().parent), env.get("PATH", "")])
    env["GPUPOOL_HOME"] = str(home())
    exempt_loopback(env)
    # The engine runs the program and its providers in another folder.
    if env.get("GPUPOOL_SSH_CONFIG") not in (None, "", "none"):
        env["GPUPOOL_SSH_CONFIG"] = os.path.abspath(os.path.expanduser(env["GPUPOOL_SSH_CONFIG"]))
    # A stack made before the user had a backend stays where it is.
    kept_here = bool(state_files(home("state"), project, stack))
    ours = kept_here or not (_users_backend(project) or env.get("PULUMI_ACCESS_TOKEN"))
    if ours:
        env["PULUMI_BACKEND_URL"] = f"file://{home('state')}"
        env.setdefault("PULUMI_DIY_BACKEND_DISABLE_CHECKPOINT_BACKUPS", "true")
    if ours or not ("PULUMI_CONFIG_PASSPHRASE" in env or "PULUMI_CONFIG_PASSPHRASE_FILE" in env):
        env.pop("PULUMI_CONFIG_PASSPHRASE", None)
        env["PULUMI_CONFIG_PASSPHRASE_FILE"] = str(random_file("passphrase"))
    return env


def is_dead(host: str, pid: int) -> bool:
    """Whether a lock's owner is known to be gone, which can be known only on this machine."""
    import psutil

    try:
        return host in host_names() and psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def prepare(project: PulumiProject, stack: str | None, env: Mapping[str, str]) -> None:
    """Make the project and its backend ready for a run of the engine."""
    project.pin_toolchain()
    # The engine signs its lock with this name.
    remember_host_name()
    _clean_file_backend(project, stack, env)


def _clean_file_backend(project: PulumiProject, stack: str | None, env: Mapping[str, str]) -> None:
    """Remove what a killed engine leaves in a file backend and then cannot get past. None of it is state."""
    if not (folder := file_backend(project, env)):
        return
    root = folder / ".pulumi"
    stacks = root / "stacks" / project.name
    locks = root / "locks" / "organization" / project.name / str(stack)
    # The engine rewrites each file's `.attrs` in place, fails on an empty one, and does without a missing one.
    for path in [*root.glob("*.attrs"), *stacks.glob("*.attrs"), *locks.glob("*")]:
        with ignoring(f"checking whether {path} is empty", OSError):
            if not path.stat().st_size:
                log.info("Removing %s, which a killed engine left empty", path)
                path.unlink()
    if state_files(folder, project, stack):
        return
    # `pulumi cancel` needs a stack, so it cannot clear the lock of an engine that died while it made one.
    for path in locks.glob("*"):
        owner = read_cache(path, dict[str, str]())
        if "pid" in owner and is_dead(owner["hostname"], int(owner["pid"])):
            log.info("Removing the lock of process %s, which died while it made the stack %s", owner["pid"], stack)
            path.unlink(missing_ok=True)
