"""A plan in words."""

from __future__ import annotations

import html
import textwrap
from typing import TYPE_CHECKING, Any

from gpupool.catalog.regions import CITIES, resolve_region
from gpupool.placement import Placement, PoolPlacement
from gpupool.placement.ceiling import OVERHEAD_SECONDS
from gpupool.units import NEVER, count, show_duration, show_usd

if TYPE_CHECKING:
    from gpupool.stack.plan import Plan

MOST_CHANGES = 40
WIDTH = 90
_SIGNS = {"create": "+", "update": "~", "replace": "!", "delete": "-"}
Priced = dict[str, Any]
"""A part of `Plan.to_data()`."""


def _cap(placement: Placement, priced: Priced) -> str:
    if priced["usd_per_hour"] is not None and placement.lifetime == NEVER:
        return "with no ttl or budget to cap it"
    return f"at most {show_usd(priced['most_usd'] or None)}"


def _hardware(group: Priced) -> str:
    parts = [f"{group['gpus']:g} x {group['gpu']}"] if group["gpus"] else []
    if group["cpus"]:
        parts += [f"{group['cpus']} vCPUs", f"{group['memory_gb']:g} GB", group["interconnect"]]
    return ", ".join(parts) or "no GPU"


def _price(group: Priced) -> str:
    if not group["usd_per_hour"]:
        return "price unknown"
    return "up to " * group["spot_unknown"] + f"{show_usd(group['usd_per_hour'])}/h" + " (estimate)" * group["estimate"]


def _group_lines(group: Priced, offline: bool) -> list[str]:
    # The catalog has zones by id and a landing has one by name, so only an offline plan can list the others.
    others = " ".join(zone for zone in group["zones"] if offline and zone != group["zone"])
    zone = f" ({', then '.join(filter(None, [group['zone'], others]))})" if group["zone"] else ""
    here = f"{group['machine_type']} {group['capacity']} in {group['region']}"
    network = [f"  {group['network_note']}"] if group["network_note"] else []
    return [
        f"{group['nodes']} x {group['machine_type']}: {_hardware(group)}",
        *network,
        f"  {group['capacity']} in {group['region']}{zone}, {_price(group)}",
        *(f"  else {each}" for each in group["fallbacks"] if each != here),
    ]


def _pool_lines(plan: Plan, pool: PoolPlacement, priced: Priced) -> list[str]:
    spec = pool.spec
    if not priced["groups"]:
        slots = "all their GPUs" if pool.gpus_per_node is None else f"{count(pool.gpus_per_node, 'GPU')} each"
        return [f"{count(spec.nodes, 'node')} on {', '.join(spec.hosts) or 'this machine'}, with {slots}"]
    idle = plan.placement.spec.idle_seconds(spec)
    ends = "never ends when idle" if idle == NEVER else f"ends after {show_duration(idle)} idle"
    lines = [
        *(line for group in priced["groups"] for line in _group_lines(group, offline=plan.steps is None)),
        *(f"{city} is {resolve_region(spec.cloud, city)}" for city in spec.regions if city in CITIES),
        f"{ends}; {_cap(plan.placement, priced)}",
    ]
    if reserved := priced["reserved_seconds"]:
        lines.append(f"its reservation bills for {show_duration(reserved)} or until `down`, so idling saves nothing")
    return lines


def _backstop_lines(placement: Placement) -> list[str]:
    """Where the cloud's own limit on a node is fixed. Other nodes on AWS hold a lease, and need no warning."""
    backstop, lines = show_duration(placement.backstop), []
    if any(pool.spec.cloud == "gcp" for pool in placement.pools):
        remedy = " For longer, set a ttl." if placement.lifetime == NEVER else ""
        lines.append(f"GCP itself deletes its nodes after {backstop}: extend cannot pass that.{remedy}")
    if any(pool.spec.instance_profile for pool in placement.pools):
        lines.append(f"AWS itself ends nodes after {backstop}, unless their instance_profile lets them renew a lease.")
    return lines


def _ceiling_lines(placement: Placement) -> list[str]:
    outside = ["traffic", "the bucket", "tax", "extend", "the disk of a node that stopped with unsaved results"]
    if any(pool.spec.reservation not in (None, "create") for pool in placement.pools):
        outside.append("reservations of your own")
    if any(pool.spec.cloud == "gcp" or pool.spec.instance_profile for pool in placement.pools):
        outside.append(f"a dead node until its backstop at {show_duration(placement.backstop)}")
    counted = f"each region's price or more, disks, addresses, and {show_duration(OVERHEAD_SECONDS)} to boot and save"
    return textwrap.wrap(f"That counts {counted}. Outside it: {', '.join(outside)}.", WIDTH)


def _total_lines(placement: Placement, priced: Priced) -> list[str]:
    lines = []
    if priced["usd_per_hour"] != 0:
        hourly = "unknown" if priced["usd_per_hour"] is None else f"{show_usd(priced['usd_per_hour'])}/h"
        lines.append(f"Total {hourly}, {_cap(placement, priced)}.")
        if priced["most_usd"]:
            lines += _ceiling_lines(placement)
        else:
            lines.append("Disks and traffic are extra.")
    if priced["lifetime_seconds"]:
        lines.append(f"The nodes end {show_duration(priced['lifetime_seconds'])} after they start.")
    return [*lines, *_backstop_lines(placement)]


def _change_lines(plan: Plan) -> list[str]:
    lines = [
        f"{_SIGNS[step.op]} {step.op} {step.type.rpartition(':')[2]} {step.name.partition('.')[2]}".rstrip()
        for step in plan.changes
        if not (step.type.endswith(":Memory") and step.op == "create")
    ]
    if len(lines) > MOST_CHANGES:
        lines = [*lines[:MOST_CHANGES], f"... and {len(lines) - MOST_CHANGES} more"]
    for op, fate in [("replace", "REPLACED"), ("delete", "REMOVED")]:
        if nodes := plan.nodes_to(op):
            lines.append(f"These nodes will be {fate}, and lose their disks: {', '.join(nodes)}")
    return lines or ["No changes."]


def _section(heading: str, lines: list[str]) -> list[str]:
    return [heading, *(f"  {line}" for line in lines)]


def as_text(plan: Plan) -> str:
    data, sections = plan.to_data(), [[f"Stack {plan.name}"]]
    for pool, priced in zip(plan.placement.pools, data["pools"], strict=True):
        lines = [*_pool_lines(plan, pool, priced), *pool.notes]
        sections.append(_section(f"Pool {pool.name} ({pool.spec.cloud})", lines))
    sections.append(_total_lines(plan.placement, data))
    if plan.steps is not None:
        sections.append(_section("Changes", _change_lines(plan)))
    return "\n\n".join("\n".join(section) for section in sections if section)


def as_html(plan: Plan) -> str:
    lines = html.escape(as_text(plan)).split("\n")
    marked = [f"<b>{line}</b>" if line.startswith(("Stack", "Pool", "Total", "Changes")) else line for line in lines]
    return '<pre style="line-height:1.4">{}</pre>'.format("\n".join(marked))
