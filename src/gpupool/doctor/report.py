"""A live check's results, in a form that can be pasted into a bug."""

from __future__ import annotations

import dataclasses
import platform
import textwrap
from dataclasses import dataclass

import gpupool
from gpupool.catalog.kinds import CLOUDS
from gpupool.doctor.live import LiveCheck
from gpupool.doctor.redaction import Redactor
from gpupool.doctor.results import CheckResult
from gpupool.spec import ClusterSpec, PoolSpec
from gpupool.util.units import show_duration

_SHOWN_KEYS = {
    *("cloud", "nodes", "max_nodes", "gpu", "gpus_per_node", "machine_type"),
    *("capacity", "regions", "zones", "placement", "time_limit"),
}
_SHOWN_OF_IMAGE = {"ubuntu", "python", "driver"}


@dataclass(frozen=True)
class LiveReport:
    """What a live check found, with no secret in it. It prints as text."""

    ok: bool
    versions: dict[str, str]
    pools: dict[str, str]
    steps: list[CheckResult]

    def __str__(self) -> str:
        lines = [", ".join(f"{name} {version}" for name, version in self.versions.items())]
        lines += [f"Pool {name}: {shape}" for name, shape in self.pools.items()]
        for step in self.steps:
            lines.append(f"[{step.state}] {step.check} ({show_duration(step.seconds)})")
            lines.append(textwrap.indent(step.detail, "    "))
        return "\n".join(lines)


def _shape(pool: PoolSpec) -> str:
    """A pool in one line: values for the keys that say nothing about an account, and for the rest only their names."""
    given = pool.to_data()
    image = given.pop("image", {})
    words = [f"{key}={value}" if key in _SHOWN_KEYS else key for key, value in given.items()]
    words += [f"image.{key}={value}" if key in _SHOWN_OF_IMAGE else f"image.{key}" for key, value in image.items()]
    return ", ".join(words) or "the defaults"


def make_report(spec: ClusterSpec, results: list[CheckResult], trial: LiveCheck) -> LiveReport:
    """The report of a live check, with all that identifies an account or a person masked."""
    # Credentials are described as `project NAME`, or by an ARN that ends in a name.
    identities = [each for each in results if each.check in CLOUDS and each.passed]
    known = [each.detail.split()[-1].rpartition("/")[2] for each in identities]
    if trial.runner:
        known += [host or "" for node in trial.runner.nodes for host in (node.host, node.private_host)]
    redact = Redactor(spec, known)
    steps = [
        dataclasses.replace(each, detail="credentials found" if each in identities else redact(each.detail))
        for each in results
    ]
    return LiveReport(
        ok=not trial.interrupted and not any(each.failed for each in results),
        versions={"gpupool": gpupool.__version__, "Python": platform.python_version(), "platform": platform.platform()},
        pools={name: _shape(pool) for name, pool in spec.pools.items()},
        steps=steps,
    )
