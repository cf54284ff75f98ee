"""Which build of torch suits a card, a driver and a list of requirements."""

from __future__ import annotations

import logging
import re
from typing import TYPE_CHECKING

from gpupool.catalog import cuda

if TYPE_CHECKING:
    from packaging.requirements import Requirement

log = logging.getLogger(__name__)

Release = tuple[int, int]
NEWEST_RELEASE = max(cuda.TORCH_BUILDS)
# Newer builds exist for few releases of torch and its companions, so they are taken only when asked for.
NEWEST_BY_DEFAULT = (13, 0)
NODE_PLATFORM = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64", "extra": ""}
# PyTorch has published this one beside the builds that it lists.
_UNLISTED_BUILD = "12.9"


def _tag(version: str) -> str:
    return "cu" + version.replace(".", "")


def _for_linux(lines: list[str]) -> list[str]:
    """Drop the requirements whose marker excludes a node."""
    from packaging.markers import InvalidMarker, Marker

    kept = []
    for line in lines:
        marker = line.partition(" --hash")[0].partition(";")[2]
        try:
            # Which Python the node gets is not known here.
            if not marker or "python_" in marker or Marker(marker).evaluate(NODE_PLATFORM):
                kept.append(line)
        except InvalidMarker:
            # The semicolon is a URL's. The line is not logged, since it may hold a token.
            log.debug("Keeping a requirement whose semicolon starts no marker")
            kept.append(line)
    return kept


class TorchRequirement:
    """What requirements say about torch."""

    def __init__(self, requirements: list[str]) -> None:
        lines = _for_linux([line for line in requirements if re.search(r"(?i)torch|cu\d", line)])
        own = [line for line in lines if re.match(r"(?i)torch\s*([=<>~!;[@(]|--hash|$)", line)]
        self.line = own[0].partition(" --hash")[0] if own else "torch"
        tag = re.search(r"(?:\+|%2B|/whl/(?:\w+/)?)cu(\d\d)(\d)\b", " ".join([*own, *lines]))
        self.cuda = f"{tag[1]}.{tag[2]}" if tag else None
        """The CUDA release of the build that they name."""
        self.only_that_build = any("+cu" in line for line in own) or any(
            re.match(r"(-i|--index-url)\b.*/whl/cu", line) for line in lines
        )
        """Whether no other build can serve them."""
        self.cpu = any("+cpu" in line for line in own)
        self.has_source = any("@" in line or "--hash" in line for line in own) or any(
            re.search(r"download\.pytorch\.org|/whl/(\w+/)?cu\d|/torch-[^/]*\.whl", line) for line in lines
        )
        """Whether they say where torch comes from, or which file it is."""
        self.releases = _admitted(own)
        """The releases that they admit, known or not. It is empty if they do not name torch."""

    @property
    def is_newer_than_known(self) -> bool:
        """Whether they admit only releases that the catalog lacks."""
        return bool(self.releases) and min(self.releases) > NEWEST_RELEASE


def _admitted(lines: list[str]) -> list[Release]:
    """List the releases of torch that all of these requirements admit."""
    from packaging.requirements import InvalidRequirement, Requirement

    parsed: list[Requirement] = []
    for line in lines:
        try:
            parsed.append(Requirement(re.sub(r"\+[\w.]+", "", line.partition(" --hash")[0])))
        except InvalidRequirement:
            log.debug("Leaving a requirement of torch that cannot be read to uv, which says what is wrong with it")
    if not parsed:
        return []
    written = [each.version.removesuffix(".*") for requirement in parsed for each in requirement.specifier]
    candidates = [f"{major}.{minor}.{patch}" for major, minor in cuda.TORCH_BUILDS for patch in range(4)]
    candidates += [version for version in written if re.match(r"\d+\.\d+", version)]
    candidates.append(f"{NEWEST_RELEASE[0]}.{NEWEST_RELEASE[1] + 1}")
    releases = set()
    for version in candidates:
        if all(requirement.specifier.contains(version, prereleases=True) for requirement in parsed):
            major, minor = re.findall(r"\d+", version)[:2]
            releases.add((int(major), int(minor)))
    return sorted(releases)


def build_misfit(version: str, capability: float | None, driver: int | None) -> str | None:
    """Why torch's build for this CUDA release is not chosen for such a card and driver."""
    old_card = capability is not None and capability < cuda.FIRST_OPEN_CAPABILITY
    reason = cuda.misfit(version, capability, driver)
    if not reason and old_card and cuda.number(version) > cuda.LAST_TORCH_BUILD_FOR_OLD_CARDS:
        return "it has no kernels for cards older than a T4"
    return reason


def _named_misfit(asked: TorchRequirement, named: str, capability: float | None, driver: int | None) -> str | None:
    # Up to torch 2.10, the builds for CUDA 12.8 and 12.9 still had the V100's kernels.
    if capability == 7.0 and asked.releases and max(asked.releases) <= (2, 10):
        return cuda.misfit(named, capability, driver)
    return build_misfit(named, capability, driver)


def _advice(best: str | None, capability: float | None, driver: int | None) -> str:
    if best:
        return f"Use {_tag(best)}"
    for (major, minor), builds in reversed(cuda.TORCH_BUILDS.items()):
        if fits := [build for build in builds if not build_misfit(build, capability, driver)]:
            return f"Use torch=={major}.{minor}.* with {_tag(fits[0])}"
    return f"Use driver {cuda.VENDOR_DRIVER}"


def _pypi_suits(release: Release, capability: float | None, driver: int | None, system_cuda: str | None) -> bool:
    if (driver or cuda.VENDOR_DRIVER) < cuda.VENDOR_DRIVER or (capability or 99) < cuda.FIRST_OPEN_CAPABILITY:
        return False
    build = cuda.TORCH_ON_PYPI[release]
    # CUDA 12's compiler, which Triton brings along with such a build, does not know the B300.
    if capability == 10.3 and cuda.number(build) < (13, 0):
        return False
    return not cuda.misfit(build, capability, driver) and (not system_cuda or system_cuda[:2] == build[:2])


def torch_backend(
    requirements: list[str], capability: float | None, driver: int | None, system_cuda: str | None, gpu: bool
) -> str | None:
    """Choose the build for uv to install, such as cu126. None leaves it to the requirements and the index.

    It raises ValueError, with what would work, if no build that they admit can run.
    """
    asked = TorchRequirement(requirements)
    if asked.cpu or not (gpu or asked.cuda):
        return None if asked.has_source else "cpu"
    releases = [release for release in asked.releases if release in cuda.TORCH_BUILDS]
    if asked.is_newer_than_known:
        releases = [NEWEST_RELEASE]
    elif asked.releases and not releases:
        # Older than the table: only a build that is named can be judged.
        if asked.cuda and (reason := cuda.misfit(asked.cuda, capability, driver)):
            raise ValueError(f"{asked.line} cannot work: {reason}. {_advice(None, capability, driver)}")
        return _tag(asked.cuda) if asked.cuda and not asked.has_source else None
    # Each build, with the newest release that has it.
    known = {version: release for release in releases or cuda.TORCH_BUILDS for version in cuda.TORCH_BUILDS[release]}
    working = [version for version in known if not build_misfit(version, capability, driver)]
    # Extensions are compiled by the system's CUDA, whose major version must be that of torch's.
    matching = [version for version in working if not system_cuda or version[:2] == system_cuda[:2]]

    def preference(version: str) -> tuple[bool, bool, Release, tuple[int, ...]]:
        if cuda.number(version) <= NEWEST_BY_DEFAULT:
            return version == system_cuda, True, known[version], cuda.number(version)
        return False, False, known[version], tuple(-part for part in cuda.number(version))

    best = max(matching or working, key=preference, default=None)
    if asked.cuda:
        reason = _named_misfit(asked, asked.cuda, capability, driver)
        exists = asked.cuda in (*known, _UNLISTED_BUILD) or asked.is_newer_than_known or not releases
        if not reason and not exists and asked.only_that_build and not cuda.is_newer_than_known(asked.cuda):
            reason = f"{asked.line} has no such build"
        if reason:
            advice = _advice(best, capability, driver)
            raise ValueError(f"torch's {_tag(asked.cuda)} build cannot work: {reason}. {advice}")
        return None if asked.has_source else _tag(asked.cuda)
    if asked.is_newer_than_known and working:
        return None
    if releases and not matching:
        reason = build_misfit(max(known, key=cuda.number), capability, driver) or f"none is for CUDA {system_cuda}"
        advice = f"Use CUDA {best}" if best else _advice(None, capability, driver)
        raise ValueError(f"{asked.line} has no build that can work: {reason}. {advice}")
    if asked.has_source or _pypi_suits(max(releases or [NEWEST_RELEASE]), capability, driver, system_cuda):
        return None
    return _tag(best) if best else None
