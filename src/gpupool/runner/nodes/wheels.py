"""Finds the agent's compiled libraries for a node's Python, so that the node needs no package index and no installer.

Each is pinned to the version that the client has installed. The client's own copy serves wherever it can run. For
another kind of node, the wheel of that version is downloaded once, into gpupool's home.
"""

from __future__ import annotations

import functools
import importlib.util
import logging
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TypedDict

from packaging import tags

from gpupool.errors import NodeError, hide_credentials
from gpupool.util import forks
from gpupool.util.files import zip_files
from gpupool.util.home import home

log = logging.getLogger(__name__)

# Less than the bootstrap waits for a library.
DOWNLOAD_SECONDS = 240
# A pool's nodes ask at the same time, and one download and one compression serve them all.
_lock = forks.Lock()
# So does one failure, for this long. Otherwise each node would wait for a silent index in its turn.
FAILURE_SECONDS = 60
# When each folder's download last failed, and why.
_failures: dict[Path, tuple[float, str]] = {}


class NoWheel(NodeError):
    """The client has no copy of a library that a node can run, and could not download one."""


class PythonFields(TypedDict):
    """A `NodePython` as the bootstrap sends it."""

    minor: int
    abi_flags: str
    machine: str
    system: str
    system_version: str


@dataclass(frozen=True)
class NodePython:
    """A node's interpreter, as the bootstrap describes it."""

    minor: int
    """The 12 of Python 3.12."""
    abi_flags: str
    machine: str
    system: str
    """`manylinux` for Linux with glibc, `musllinux` for any other Linux, or `macos`."""
    system_version: str
    """Of glibc or macOS, such as `2.35`."""

    def __str__(self) -> str:
        return f"python3.{self.minor}{self.abi_flags}-{self.system}{self.system_version}-{self.machine}"

    def supported_tags(self) -> set[tags.Tag]:
        """The tags of the wheels that it can run."""
        return set(tags.cpython_tags((3, self.minor), [f"cp3{self.minor}{self.abi_flags}"], self._platforms()))

    def _platforms(self) -> list[str]:
        if self.system == "musllinux":
            return [f"musllinux_1_{minor}_{self.machine}" for minor in (1, 2)]
        major, minor = map(int, self.system_version.split("."))
        if self.system == "macos":
            return list(tags.mac_platforms((major, minor), self.machine))
        return [f"manylinux_{major}_{older}_{self.machine}" for older in range(5, minor + 1)]

    def uv_platform(self) -> str:
        """The nearest platform that uv has a name for."""
        machine = "aarch64" if self.machine == "arm64" else self.machine
        if self.system == "macos":
            return f"{machine}-apple-darwin"
        if self.system == "musllinux":
            return f"{machine}-unknown-linux-musl"
        glibc_minor = int(self.system_version.partition(".")[2])
        return f"{machine}-manylinux_2_{28 if glibc_minor >= 28 else 17}"


def pins(bucket_scheme: str | None) -> dict[str, str]:
    """The version of each library that a node needs. Those for buckets are large, and go only where they serve."""
    names = ["psutil"]
    if bucket_scheme:
        names.append("obstore")
    if bucket_scheme == "s3":
        if importlib.util.find_spec("awscrt"):
            names.append("awscrt")
        else:
            log.warning("awscrt is not installed, so a new agent cannot let results expire. Install gpupool[aws].")
    return {name: _installed(name)[1] for name in names}


def archive(name: str, python: NodePython | None) -> bytes:
    """A library as a zip file, for that Python. None is the client's own, which local nodes run."""
    with _lock:
        copy, version = _installed(name)
        if python and not _runs_on(copy, python):
            copy = _downloaded(name, version, python)
        return _zipped(name, Path(str(copy.locate_file(""))))


@functools.cache
def _installed(name: str) -> tuple[metadata.Distribution, str]:
    """The client's copy, and its version."""
    try:
        copy = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        raise NodeError(f"{name} is not installed here, and the nodes need it. Install gpupool again.") from None
    return copy, copy.version


def _runs_on(copy: metadata.Distribution, python: NodePython) -> bool:
    """Whether it came from a wheel for that Python. One that was built here, or by conda, is for this machine only."""
    supported = python.supported_tags()
    for line in (copy.read_text("WHEEL") or "").splitlines():
        key, _, value = line.partition(":")
        if key == "Tag" and supported & tags.parse_tag(value.strip()):
            return True
    return False


@functools.cache
def _zipped(name: str, site: Path) -> bytes:
    files = {}
    # A wheel may keep shared libraries in NAME.libs, and its extension module beside the package.
    for path in [*(site / name).rglob("*"), *(site / f"{name}.libs").rglob("*"), *site.glob(f"_{name}.*so")]:
        relative = path.relative_to(site)
        if path.is_file() and not {"__pycache__", "tests"} & set(relative.parts):
            files[str(relative)] = path.read_bytes()
    return zip_files(files)


def _downloaded(name: str, version: str, python: NodePython) -> metadata.Distribution:
    pin = f"{name}=={version}"
    folder = home("wheels") / f"{name}-{version}-{python}"
    if not folder.exists():
        if folder in _failures:
            failed_at, problem = _failures[folder]
            if time.monotonic() - failed_at < FAILURE_SECONDS:
                raise NoWheel(problem)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "site")
            try:
                _download(pin, python, draft)
            except NoWheel as failure:
                _failures[folder] = (time.monotonic(), str(failure))
                raise
            try:
                draft.rename(folder)
            except OSError as error:
                if not folder.exists():
                    raise
                log.debug("Another client downloaded %s first: %s", pin, error)
    copy = next(iter(metadata.distributions(name=name, path=[str(folder)])), None)
    if copy is None or not _runs_on(copy, python):
        raise NoWheel(
            f"its agent needs {pin} for {python}, and the copy in {folder} is not for that Python. "
            "Set the pool's `python` to a standard build of CPython, or remove that folder if it is damaged."
        )
    return copy


def _download(pin: str, python: NodePython, target: Path) -> None:
    # Most clients never download, and should not pay for these imports.
    from uv import find_uv_bin

    from gpupool.node.host.environments.indexes import for_build, is_on
    from gpupool.runner.packing.indexes import index_settings

    log.info("Downloading %s for %s", pin, python)
    command = [find_uv_bin(), "pip", "install", "--quiet", "--color=never", "--no-deps", "--only-binary=:all:"]
    command += [f"--python={sys.executable}", f"--python-version=3.{python.minor}"]
    command += [f"--python-platform={python.uv_platform()}", f"--target={target}", pin]
    settings = for_build({"requirements": []}, index_settings({"requirements": []}), log.info)
    if is_on(settings.get("UV_NO_INDEX")):
        command.append("--no-index")
    env = {**os.environ, **settings}
    with forks.NO_FORK:
        uv = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, encoding="utf-8")
    with uv:
        try:
            said = uv.communicate(timeout=DOWNLOAD_SECONDS)[1]
        except subprocess.TimeoutExpired:
            uv.kill()
            said = f"the index gave no answer in {DOWNLOAD_SECONDS} s"
    if uv.returncode:
        cause = hide_credentials(" ".join(said.split())).rstrip(".")
        raise NoWheel(
            f"its agent needs {pin} for {python}, which this machine could not download: {cause}. "
            "Check your package index settings, or put that wheel in a folder and name it in UV_FIND_LINKS."
        )
