"""What a stack is doing and costing now."""

from __future__ import annotations

import time
from typing import Any, cast

from gpupool.clouds.contract import Found, PartlySeen
from gpupool.errors import CouldNotLook, NodeError, ProvisionError
from gpupool.node.folders import ACTIVE, Record
from gpupool.node.watchdog import NodeLimits, end_of
from gpupool.runner import Runner
from gpupool.runner.door import Door
from gpupool.runner.faults import Ended
from gpupool.runner.group import on_each
from gpupool.stack.accounts import Accounts
from gpupool.stack.spending import seen_receipts, spent_by_node, stored_receipts


def _ask(runner: Runner, door: Door) -> dict[str, Any]:
    limits = runner.door(door.node.name).ask("limits")
    door.greet(afresh=False)
    end = end_of(cast(NodeLimits, limits))
    leaving = door.facts["leaving"]
    return {
        "state": leaving["kind"] if leaving else "up",
        "up_seconds": time.time() - limits["started"],
        "seconds_left": end and max(end - time.time(), 0),
        "idle_seconds": max(min(limits["idle_for"], time.time() - limits["started"]), 0),
    }


def _node(door: Door, answer: dict[str, Any] | NodeError, jobs: list[Record]) -> dict[str, Any]:
    if isinstance(answer, NodeError):
        answer = {"state": "ended" if isinstance(answer, Ended) else "unreachable", "problem": str(answer)}
    samples = [each for job in jobs if (each := job["usage"].get("now", {}).get(door.node.name))]
    gpus = [gpu for sample in samples for gpu in sample["gpus"]]
    return {
        **door.node.model_dump(include={"name", "host", "zone", "capacity", "usd_per_hour"}),
        **{"pool": door.pool.name, "machine_type": door.pool.machine_type, **answer},
        "cpu": samples[-1]["cpu"] if samples else None,
        "gpu_use": sum(gpu["use"] for gpu in gpus) / len(gpus) if gpus else None,
        "gpu_memory": sum(gpu["memory"] for gpu in gpus) if gpus else None,
    }


def _total(amounts: list[float | None]) -> float | None:
    return None if None in amounts else sum(filter(None, amounts))


def stack_status(runner: Runner, accounts: Accounts) -> dict[str, Any]:
    """`problems` names what could not be looked at. A total that depends on it is None."""
    runner.stop_waiting_for_boots()
    answers = on_each(runner.directory.doors.values(), lambda door: _ask(runner, door))
    search = runner.directory.search_nodes(door for door, answer in answers.items() if isinstance(answer, dict))
    records = [each.record for each in search.found.values()]
    jobs = sorted((each for each in records if each["state"] in ACTIVE), key=lambda each: each["submitted"])
    nodes = [_node(door, answer, jobs) for door, answer in answers.items()]
    problems = [*(node["problem"] for node in nodes if node["state"] == "unreachable"), *search.problems]
    found: list[Found] = []
    stored, is_whole = {}, True
    try:
        found = accounts.find()
        stored = stored_receipts(runner.directory.buckets)
    except (CouldNotLook, ProvisionError) as error:
        found, is_whole = error.found if isinstance(error, PartlySeen) else found, False
        problems.append(str(error))
    spent = spent_by_node(seen_receipts(runner.inventory, found), stored)
    for node in nodes:
        node["spent_usd"] = spent.get(node["name"], 0 if node["usd_per_hour"] == 0 else None)
    times_left = [node["seconds_left"] for node in nodes if node["state"] == "up" and node["seconds_left"] is not None]
    return {
        "stack": runner.inventory.name,
        "nodes": nodes,
        "jobs": jobs,
        "unfetched": sorted(each["id"] for each in records if each["unfetched"] and each["state"] not in ACTIVE),
        "usd_per_hour": _total([each.usd_per_hour for each in found]) if is_whole else None,
        "spent_usd": _total([*spent.values(), *(None for node in nodes if node["spent_usd"] is None)])
        if is_whole
        else None,
        "seconds_left": min(times_left, default=None),
        "billing_without_a_node": [
            {"what": str(each), "usd_per_hour": each.usd_per_hour}
            for each in found
            if (each.kind == "instance" and not each.started) or (each.kind != "instance" and each.usd_per_hour != 0)
        ],
        "problems": [*dict.fromkeys(problems)],
    }
