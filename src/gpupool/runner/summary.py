"""A job's record, in words."""

from __future__ import annotations

import time

from gpupool.node.folders import Record
from gpupool.terminal import printable
from gpupool.units import show_duration, show_usd


def seconds_run(record: Record) -> float:
    return record["seconds"] + (time.time() - record["started"] if record["state"] == "running" else 0)


def cost(record: Record) -> float | None:
    """The list price of its share of the nodes, for as long as it ran."""
    return None if record["usd_per_hour"] is None else record["usd_per_hour"] * seconds_run(record) / 3600


def summary(record: Record) -> str:
    facts = [f"{record['state']} in {show_duration(seconds_run(record))}"]
    if record["usd_per_hour"] != 0:
        facts.append(f"cost {show_usd(cost(record))}")
    if "mean_gpu" in record["usage"]:
        facts.append(f"mean GPU use {record['usage']['mean_gpu']:.0f}%")
    return f"Job {record['id']} ({printable(record['name'])}) {', '.join(facts)}."


def failure_text(record: Record) -> str:
    error = record["error"]
    who = f"node {error['node']}" if "node" in error else "it"
    who = f"rank {error['rank']} on {who}" if "rank" in error else who
    hints = {
        "timeout": " Each rank's stack is in the log, and under stacks/ in its output.",
        "node": " With retries=, a job runs again after such a fault.",
    }
    text = f"Job {record['id']}: {who} {error['message'].rstrip('.')}.{hints.get(error['kind'], '')}"
    if "traceback" in error:
        text += f"\n\n{error['traceback'].rstrip()}"
    return printable(text, keep="\n\t")
