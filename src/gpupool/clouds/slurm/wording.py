"""Slurm's refusals with their remedies, and its reasons for a wait in plain words."""

from __future__ import annotations

import re

from gpupool.node.head.scaling.allocator import AllocatorError

# The first that matches counts. These pass by themselves.
_PASSING = {
    r"Unable to contact slurm controller|Socket timed out|Zero Bytes were|temporarily un|did not answer": (
        "Its controller is down or busy. If that lasts, ask the administrators."
    ),
    r"MaxSubmitJob": ("You have as many jobs in its queue as you may. Wait for some, or lower the pool's `nodes`."),
}
_LASTING = {
    r"not found|No such file": "Name the cluster's `login`, or load Slurm's module in `setup`.",
    r"Invalid account": "Set `account` to one that `sacctmgr show assoc user=$USER` lists for that partition.",
    r"Invalid qos": "Set `qos` to one that `sacctmgr show assoc user=$USER` lists, or leave it out.",
    r"partition": "Set `partition` to one that `sinfo` lists and that you may use.",
    r"time limit is invalid|Wall": "Set a `time_limit` that the partition and the QOS allow.",
    r"Node count|MaxNode": "Ask for fewer nodes.",
    r"node configuration|generic resource|GRES|processors|Memory|CPU count": (
        "Check `nodes`, `gpu`, `cpus` and `memory` against `sinfo -o '%P %D %G %c %m'`."
    ),
    r"accounting/QOS policy": "Ask for less, or name another `qos` or `account`. `sacctmgr show qos` has the limits.",
    r"option|feature|reservation": "Mend the pool's `sbatch`.",
}
_REASONS = {
    r"None": "Slurm has not looked at it yet",
    r"Priority": "other jobs come first",
    r"Resources": "it is next, once enough nodes are free",
    r"BeginTime": "it was asked to begin later",
    r"Dependency.*": "it depends on another job",
    r"JobHeldUser": "you have held it, and `scontrol release` lets it go",
    r"JobHeldAdmin": "an administrator has held it",
    r".*Reserved for maintenance.*": "its time limit reaches into a maintenance, and a shorter `time_limit` may fit",
    r"ReqNodeNotAvail.*|Nodes required.*|NodeDown": "the nodes that could run it are down, drained or reserved",
    r"Reservation": "its reservation has not begun, or is full",
    r"Licenses": "it waits for a licence",
    r"Partition(Down|Inactive)": "its partition is closed",
    r"PartitionTimeLimit": "its partition never runs a job so long, so lower `time_limit`",
    r"Partition(NodeLimit|Config)|BadConstraints": "its partition has no nodes like those asked for, or too few",
    r"Invalid(Account|QOS)|(Account|QOS)NotAllowed": "its `account` or `qos` is not allowed there",
    r"(QOS|Assoc)Grp.*Minutes.*|(QOS|Assoc)GrpWall|QOSUsageThreshold": "your account has too little of its hours left",
    r"(QOS|Assoc)Max.*Per(Job|Node).*|QOSMin.*": "no job of yours may ask for this, so change its size or its time",
    r"(QOS|Assoc)Grp.*|Max.*PerAccount": "your group is using all that it may at once",
    r"(QOS|Assoc)Max.*|(QOS|Association)(Job|Resource)Limit": "you are using all that you may at once",
    r"Prolog|Cleaning": "its nodes are being made ready",
}


def refusal(said: str) -> AllocatorError:
    """The error for a command of Slurm's that failed with these words."""
    lines = [line.strip().rstrip(".") for line in said.splitlines() if line.strip() and "--help" not in line]
    quoted = "; ".join(lines[-4:]) or "nothing"
    for remedies in (_PASSING, _LASTING):
        for pattern, remedy in remedies.items():
            if re.search(pattern, quoted):
                return AllocatorError(f'Slurm says "{quoted}". {remedy}', is_final=remedies is _LASTING)
    return AllocatorError(f'Slurm says "{quoted}". Mend the pool as the cluster\'s own guide says.', is_final=True)


def plain_reason(reason: str) -> str:
    """Why a job is pending, with Slurm's own word for it."""
    for pattern, words in _REASONS.items():
        if re.fullmatch(pattern, reason):
            return words if reason == "None" else f"{words} ({reason})"
    return f"Slurm's reason is {reason}"
