"""Finds the ranks that a job's others are waiting for, and puts the ranks' dumps in words."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable, Sequence

from gpupool.protocol.dumps import Activity, RankDump, RankProgress, own_line
from gpupool.util.units import count

MOST_LINES_NAMED = 4


def name_ranks(ranks: Iterable[int]) -> str:
    """Ranks in words, with runs joined: "rank 2", or "ranks 0-3, 6"."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    names = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"rank {names}" if names.isdecimal() else f"ranks {names}"


def awaited_ranks(ranks: Sequence[RankProgress]) -> list[int]:
    """The ranks that hold the others up, as far as their readings tell."""
    if stopped := [each.rank for each in ranks if each.activity is Activity.STOPPED]:
        return stopped
    absent = [each for each in ranks if each.activity is not Activity.WAITING]
    # torch does not show every wait, such as one in `recv`, and some versions show none.
    suspects = absent or ranks
    fewest = min((each.collectives or 0 for each in suspects), default=0)
    behind = [each.rank for each in suspects if (each.collectives or 0) == fewest]
    return behind if len(behind) < len(ranks) else []


def _grouped(dumps: Iterable[RankDump], key: Callable[[RankDump], Hashable]) -> list[list[RankDump]]:
    """The ranks that are alike, the smallest group first."""
    groups = collections.defaultdict(list)
    for dump in dumps:
        groups[key(dump)].append(dump)
    return sorted(groups.values(), key=len)


def _named(dumps: Iterable[RankDump]) -> str:
    return name_ranks(dump.progress.rank for dump in dumps)


def _place(dump: RankDump) -> str:
    """Where a rank is, as in "at train.py:7 in main"."""
    activity = dump.progress.activity
    if activity in (Activity.FINISHED, Activity.FAILED):
        return f"already {activity}"
    place = f"at {dump.line}" if dump.line else "at a line that could not be read"
    if activity is Activity.STOPPED:
        place = f"{activity} {place}"
    if lines := sorted({str(own_line(child)) for child in dump.children}):
        place += f", with a child process at {' and at '.join(lines[:MOST_LINES_NAMED])}"
    return place


def _places(dumps: Iterable[RankDump]) -> str:
    groups = _grouped(dumps, _place)
    named = [f"{_named(group)}, {_place(group[0])}" for group in groups[:MOST_LINES_NAMED]]
    if len(groups) > MOST_LINES_NAMED:
        named.append("and others")
    return "; ".join(named)


def explain_hang(dumps: Sequence[RankDump]) -> tuple[int | None, str]:
    """The first rank that the others wait for, if that can be told, and sentences on where they all are."""
    awaited = set(awaited_ranks([dump.progress for dump in dumps]))
    groups = _grouped(dumps, lambda dump: dump.line)
    # A rank that skipped a collective may be in the next one, which looks the same but for its line.
    if not awaited and len(groups) > 1 and len(groups[-2]) < len(groups[-1]):
        awaited = {dump.progress.rank for group in groups[:-1] for dump in group}
    culprits = [dump for dump in dumps if dump.progress.rank in awaited]
    others = [dump for dump in dumps if dump.progress.rank not in awaited]
    if culprits and others:
        return min(awaited), f"The others waited for {_places(culprits)}. Waiting: {_places(others)}."
    if len(groups) > 1:
        return None, f"Its ranks disagree on where to be: {_places(dumps)}."
    return None, f"It was stuck in {_places(dumps)}." if dumps else ""


def dumps_text(dumps: Sequence[RankDump], node_of: Callable[[int], str]) -> str:
    """The ranks' stacks, once for each group of like ranks. The smallest group comes first."""
    blocks = []
    for group in _grouped(dumps, lambda dump: (dump.progress.activity, *(dump.threads[0] if dump.threads else ()))):
        first = group[0]
        nodes = list(dict.fromkeys(node_of(dump.progress.rank) for dump in group))
        where = nodes[0] if len(nodes) == 1 else count(len(nodes), "node")
        title = f"{_named(group).capitalize()} on {where}: {first.progress.activity}"
        if begun := {dump.progress.collectives or 0 for dump in group} - {0}:
            least = f"{min(begun)} to " if len(begun) > 1 else ""
            title += f", having begun {least}{count(max(begun), 'collective')}"
        children = [child for dump in group for child in dump.children]
        text = RankDump(first.progress, first.threads, children).as_text()
        if not text and first.progress.activity not in (Activity.FINISHED, Activity.FAILED):
            text = "No Python process of it gave its stack."
        blocks.append(f"{title}\n{text}".rstrip())
    return "\n\n".join(blocks)
