"""What a definition may say in Slurm's own notation: a time limit, and further options for sbatch."""

from __future__ import annotations

import re
import shlex
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from gpupool.spec.model import Duration, OneOrMany, Text

_OURS = "gpupool needs it as it is"
# Each option that a definition must not give, in both its spellings, with what to do.
_REFUSED = {
    ("--nodes", "-N"): "Use the pool's `nodes`",
    ("--time", "-t"): "Use the pool's `time_limit`",
    ("--partition", "-p"): "Use the pool's `partition`",
    ("--account", "-A"): "Use the pool's `account`",
    ("--qos", "-q"): "Use the pool's `qos`",
    ("--cpus-per-task", "-c"): "Use the pool's `cpus`",
    ("--gpus", "-G", "--gpus-per-node", "--gpus-per-task"): "Use the pool's `gpu`",
    ("--ntasks", "-n", "--ntasks-per-node", "--ntasks-per-gpu"): "Leave it out: gpupool starts the ranks",
    ("--array", "-a"): "Leave it out, and use `map`",
    ("--clusters", "-M"): "Log in to that cluster, or set SLURM_CONF in `setup`",
    ("--job-name", "-J", "--output", "-o", "--error", "-e", "--chdir", "-D", "--export"): f"Leave it out: {_OURS}",
    ("--wrap", "--wait", "-W", "--requeue", "--signal", "--test-only"): f"Leave it out: {_OURS}",
}


def _option_line(line: str) -> str:
    """Accept what would stand in a batch script's head, with or without its `#SBATCH`."""
    try:
        words = shlex.split(line.strip().removeprefix("#SBATCH"), comments=True)
    except ValueError:
        raise ValueError("has a quote that is not closed. Close it") from None
    if not (words and words[0].startswith("-")):
        raise ValueError("is not an option of sbatch. Write it like --constraint=a100")
    for word in words:
        option = word.partition("=")[0] if word.startswith("--") else word[:2]
        for spellings, remedy in _REFUSED.items():
            if option in spellings:
                raise ValueError(f"sets {option}. {remedy}")
    return shlex.join(words)


def _with_units(value: object) -> object:
    """Accept [DAYS-]HOURS:MINUTES:SECONDS. Slurm reads 4:00 as minutes, which few expect, so that stays refused."""
    if isinstance(value, str) and (match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", value.strip())):
        return "{}d{}h{}m{}s".format(*match.groups("0"))
    return value


def _leaves_time_to_save(seconds: float) -> float:
    if seconds < 60:
        raise ValueError("is less than Slurm's shortest limit. Give 1m or more")
    return seconds


TimeLimit = Annotated[Duration, BeforeValidator(_with_units), AfterValidator(_leaves_time_to_save)]
SbatchOptions = Annotated[list[Annotated[Text, AfterValidator(_option_line)]], OneOrMany]
