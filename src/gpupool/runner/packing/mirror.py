"""Describes the caller's environment as packages that a Linux node can install."""

from __future__ import annotations

import functools
import json
import logging
import re
import sys
from dataclasses import dataclass, field
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from gpupool.errors import hide_credentials
from gpupool.images.torch_builds import NODE_PLATFORM
from gpupool.runner.packing.indexes import may_hold_credential
from gpupool.runner.packing.packages import (
    TORCH_PACKAGES,
    archive_of,
    is_compiled,
    is_from_conda,
    is_local,
    origin_of,
    runs_on_nodes,
)
from gpupool.spec.locations import sent_url

log = logging.getLogger(__name__)

NOT_FOR_LINUX = r"appnope|pyobjc.*|py2app|macholib|tensorflow-(macos|metal)|jax-metal|mlx(-.*)?|pywin32.*|pywinpty"
GPU_LIBRARIES = r"nvidia-(?!ml-py).*|(pytorch-)?triton|cuda-(bindings|toolkit|pathfinder)"


@dataclass
class MirroredEnvironment:
    """What a node installs to have the caller's packages, and notes on what it cannot have."""

    requirements: list[str] = field(default_factory=list)
    conda: list[str] = field(default_factory=list)
    channels: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    scripts: dict[str, str] = field(default_factory=dict)
    """The commands of the packages that travel as files."""
    private_urls: dict[str, str] = field(default_factory=dict)
    """URLs that must not be stored, by the variable that stands for each in the requirements."""


def _needs(distribution: Distribution) -> list[Requirement]:
    try:
        return [Requirement(line) for line in distribution.requires or ()]
    except InvalidRequirement:
        log.debug("Ignoring the dependencies of %s, since one is malformed", distribution.name)
        return []


def _only_for_this_platform(installed: dict[str, Distribution]) -> set[str]:
    """Return the packages known not to exist for Linux, and those that others need here but not there."""
    needed_here = set()
    needed_on_nodes = set()
    for distribution in installed.values():
        for need in _needs(distribution):
            name = canonicalize_name(need.name)
            if not need.marker or need.marker.evaluate(NODE_PLATFORM):
                needed_on_nodes.add(name)
            elif need.marker.evaluate({"extra": ""}):
                needed_here.add(name)
    only_here = needed_here - needed_on_nodes
    return {name for name in installed if re.fullmatch(NOT_FOR_LINUX, name) or name in only_here}


def _follows_torch(installed: dict[str, Distribution]) -> set[str]:
    """Return the GPU libraries of this build of torch. The node's build brings its own."""
    found = ["torch"] if "torch" in installed else []
    for name in found:
        needed = {str(canonicalize_name(need.name)) for need in _needs(installed[name])} & installed.keys()
        found += [each for each in needed if re.fullmatch(GPU_LIBRARIES, each) and each not in found]
    return set(found[1:])


def _by_version(name: str, distribution: Distribution) -> str:
    """Pin a package by version, without a label such as +cu126 or +cpu: the node chooses its own build."""
    public, _, label = distribution.version.partition("+")
    chooses_a_build = re.search(r"cpu|cu[0-9]|rocm|xpu|pt[0-9]", label)
    return f"{name}=={public if chooses_a_build else distribution.version}"


def _pin(name: str, distribution: Distribution, mirror: MirroredEnvironment) -> str:
    """Return the requirement that gets a node this very package, from wherever it came."""
    origin = origin_of(distribution)
    url = origin.get("url", "")
    folder = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
    if not url or (name in TORCH_PACKAGES and url.endswith(".whl")):
        return _by_version(name, distribution)
    if archive := archive_of(distribution):
        return f"{name} @ {sent_url(archive)}{folder}"
    if url.startswith("file:") or (url.partition("?")[0].endswith(".whl") and not runs_on_nodes(distribution)):
        mirror.notes.append(f"{name} came from a file that only this platform can use. Nodes look it up by version.")
        return _by_version(name, distribution)
    if "vcs_info" in origin:
        # A user's name over SSH, or a variable, is no credential.
        if not re.search(r"ssh://[\w.-]+@|://[^/]*\$\{[^/]*@", url):
            url = hide_credentials(url, "")
        return f"{name} @ {origin['vcs_info']['vcs']}+{url}@{origin['vcs_info']['commit_id']}{folder}"
    if may_hold_credential("", url) and "${" not in url:
        variable = "GPUPOOL_URL_" + name.upper().replace("-", "_")
        mirror.private_urls[variable] = url
        url = f"${{{variable}}}"
    return f"{name} @ {url}{folder}"


def _conda_packages(prefix: Path, mirror: MirroredEnvironment) -> None:
    """Add a conda environment's packages and channels to the mirror.

    Python packages keep their versions, and so does all that the user asked for by name. The solver fills in the
    rest, since another platform has other libraries underneath.
    """
    history = prefix / "conda-meta" / "history"
    requests = re.findall(r"specs: (.*)", history.read_text("utf-8", "replace")) if history.exists() else []
    asked = set(re.findall(r"""['"]([\w.-]+)""", " ".join(requests)))
    for path in sorted(prefix.glob("conda-meta/*.json")):
        record = json.loads(path.read_bytes())
        name = record["name"]
        if name in ("python", "cpuonly", "pytorch-cpu"):
            continue  # these only choose a build, and the node chooses its own
        if name not in asked and not any("site-packages/" in file for file in record.get("files", [])):
            continue
        if re.fullmatch(NOT_FOR_LINUX + r"|.*_osx-.*", name) or not record.get("channel"):
            mirror.notes.append(f"The conda package {name} cannot be had on the nodes, and is left out.")
            continue
        channel = re.sub(r"/(noarch|(linux|osx|win)-\w+)?/?$", "", record["channel"])
        mirror.channels.append(re.sub(r"/t/[^/]+", "", hide_credentials(channel, "")))
        mirror.conda.append(f"{name}=={record['version']}")
    mirror.channels = list(dict.fromkeys(mirror.channels)) or ["conda-forge"]


@functools.lru_cache(1)
def read_mirror(site_stamps: tuple[tuple[str, float], ...], prefix: str = sys.prefix) -> MirroredEnvironment:
    """Describe the packages in these site folders. The folders' times only key the cache."""
    mirror = MirroredEnvironment()
    found = distributions(path=[folder for folder, _ in site_stamps])
    installed = {str(canonicalize_name(each.name)): each for each in reversed([*found]) if each.metadata["Name"]}
    if Path(prefix, "conda-meta").is_dir():
        _conda_packages(Path(prefix), mirror)
    from_conda = {canonicalize_name(entry.partition("==")[0]) for entry in mirror.conda}
    dropped = _only_for_this_platform(installed)
    with_torch = _follows_torch(installed)
    for name, distribution in sorted(installed.items()):
        if name == "gpupool" or name in from_conda or is_from_conda(distribution):
            continue
        if name in dropped:
            mirror.notes.append(f"{name} is only for this machine's platform, and is left out.")
        elif is_local(distribution):
            commands = distribution.entry_points.select(group="console_scripts")
            mirror.scripts |= {each.name: f"{each.module}:{each.attr}" for each in commands}
            if is_compiled(distribution):
                mirror.notes.append(f"{name} is sent as it is. Its compiled code runs only on a like platform.")
        elif name not in with_torch:
            mirror.requirements.append(_pin(name, distribution, mirror))
    if any(line.startswith("torch==") for line in mirror.requirements):
        # pip has replaced conda's torch, so conda's choice of a build no longer holds.
        mirror.conda = [entry for entry in mirror.conda if not entry.startswith(("pytorch==", "pytorch-cuda=="))]
    log.info("Mirroring %d pip and %d conda packages of %s", len(mirror.requirements), len(mirror.conda), prefix)
    return mirror
