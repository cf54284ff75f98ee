"""Makes sure that a stack with no state is really not there, before `down` says so."""

from __future__ import annotations

from pathlib import Path

from gpupool.clouds.provider import provider_for
from gpupool.clouds.registry import RegisteredStack, entries, registered
from gpupool.errors import ProvisionError
from gpupool.placement import Placement
from gpupool.stack.engine.project import REHEARSAL, Reference, definition_beside, folder_served_by
from gpupool.stack.known import describe_known
from gpupool.stack.tagged import scan_clouds
from gpupool.util.names import label_value
from gpupool.util.units import show_usd


def _may_be_meant(entry: RegisteredStack, names: set[str], reference: Reference, project: Path) -> bool:
    """Whether it has the name, or is of this project and has lost its definition, as when that was renamed."""
    is_orphan = entry.folder == project and not definition_beside(entry.stack.removesuffix(REHEARSAL), reference.start)
    return entry.stack in names or is_orphan


def _in_clouds(name: str, placement: Placement) -> list[str]:
    """The stacks of this name, and those of this user's that no state here holds."""
    regions: dict[tuple[str, str | None], set[str]] = {}
    for pool in placement.pools:
        for offer in [offer for group in pool.groups for offer in group.offers]:
            regions.setdefault((pool.spec.cloud, pool.spec.project), set()).add(offer.region)
    lines = []
    for (cloud, project), names in regions.items():
        scan = scan_clouds([cloud], project, sorted(names))
        for each in scan.stacks:
            if not each.entry and (each.is_ours or each.name == label_value(name)):
                lines.append(f"{each.name} ({each.id}) is on {cloud}, at {show_usd(each.usd_per_hour)} an hour")
        if not lines:
            scan.require_complete()
    return lines


def _on_hosts(placement: Placement) -> list[str]:
    """The folders that the definition's hosts have for its nodes, of stacks that are not registered here."""
    found = [each for pool in placement.pools for each in provider_for(pool.spec.cloud).node_folders(pool)]
    remedy = "copy what you need from its jobs/, and remove it, which ends its jobs"
    unknown = [(host, root) for host, root in found if not registered(Path(root).parent.name)]
    return [f"{host} has the node {Path('~', root)}: {remedy}" for host, root in unknown]


def confirm_absent(reference: Reference, names: set[str], project: Path, placement: Placement) -> None:
    """Raise unless nothing is there that the user may mean. `names` are those that the stack may be known by."""
    known = [entry for entry in entries() if _may_be_meant(entry, names, reference, project)]
    lines = [f"{entry.stack} ({entry.id}) was brought up from {folder_served_by(entry.folder)}" for entry in known]
    lines = lines or [*_in_clouds(reference.name, placement), *_on_hosts(placement)]
    if lines:
        listed = "".join(f"\n  {line}" for line in lines)
        raise ProvisionError(
            f"There is no state of {reference.name} here, so nothing was removed. But it may be one of these:{listed}\n"
            "`gpupool down ID` removes a stack from any folder."
        )


def no_such_stack(name: str) -> str:
    """The error for a name that has neither a state nor a definition."""
    return f"There is no stack {name} here, and no definition of that name. {describe_known()}"
