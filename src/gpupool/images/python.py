"""Which Python an image gets."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable

from gpupool.spec import ImageSpec
from gpupool.spec.project import PythonProject

CALLERS_PYTHON = "{}.{}".format(*sys.version_info)
LOWEST_MINOR = 10


def _conda_test(entry: str) -> Callable[[str], bool]:
    import rattler

    try:
        allowed = rattler.VersionSpec(rattler.MatchSpec(entry).version or "*")
    except Exception as error:  # rattler's errors have no common base.
        raise ValueError(f"{entry} is not a conda package: {error}. Write it like python={CALLERS_PYTHON}") from None
    return lambda version: allowed.matches(rattler.Version(version))


def _limits(image: ImageSpec) -> dict[str, Callable[[str], bool]]:
    """What its conda packages and its project say about Python, each with a test of a version."""
    from packaging.specifiers import SpecifierSet

    limits = {entry: _conda_test(entry) for entry in (image.conda.entries_for("python") if image.conda else [])}
    if image.files and (required := PythonProject(image.files).requires_python):
        limits[f"requires-python {required}"] = SpecifierSet(required).contains
    return limits


def python_of(image: ImageSpec) -> str:
    """Choose an image's Python: its own, else the caller's, else the nearest it admits. A clash raises ValueError."""
    limits = _limits(image)
    if not limits:
        return image.python or CALLERS_PYTHON
    said = " and ".join(limits)
    written = re.findall(r"\b3\.\d+\.\d+", said)
    # A limit is tried on the versions that it names, and on both ends of each minor release.
    ends = [f"3.{minor}.{patch}" for minor in range(100) for patch in (0, 99)]
    admitted = [version for version in [*written, *ends] if all(test(version) for test in limits.values())]
    minors = {int(version.split(".")[1]) for version in admitted}
    if image.python:
        if int(image.python.split(".")[1]) not in minors:
            raise ValueError(f"`python: {image.python}` clashes with {said}. Keep one of them")
        return image.python
    usable = [minor for minor in minors if minor >= LOWEST_MINOR]
    if not usable:
        raise ValueError(f"{said} admits no Python from 3.{LOWEST_MINOR} on, which jobs need. Allow {CALLERS_PYTHON}")
    return f"3.{min(usable, key=lambda minor: abs(minor - sys.version_info.minor))}"
