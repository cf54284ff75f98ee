"""Parses and formats durations, sizes and amounts."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable

NEVER = math.inf
_NUMBER = r"(\d+(?:\.\d+)?)\s*"
_SECONDS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
    **dict.fromkeys(["w", "week", "weeks"], 604800),
}
_LONGEST = 3650 * 86400


def parse_duration(value: object) -> float:
    """Return the seconds in a number, a timedelta or text with a unit. `never` is infinity."""
    text = str(value).strip().lower()
    if hasattr(value, "total_seconds"):
        seconds = float(value.total_seconds())
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = float(value)
    elif text == "never":
        seconds = NEVER
    else:
        parts = re.findall(f"{_NUMBER}([a-z]+)", text)
        if not re.fullmatch(rf"({_NUMBER}[a-z]+\s*)+", text) or any(u not in _SECONDS for _, u in parts):
            raise ValueError("is not a duration. Give a unit, as in 90s, 30m, 12h or 2d, or write never")
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if seconds != NEVER and not 0 < seconds <= _LONGEST:
        raise ValueError("must be above zero and under ten years. For no limit, write never")
    return seconds


def parse_size(value: object) -> float:
    """Return the GiB in a size. Clouds sell GiB under the name GB, so both mean the same, as does a bare number."""
    match = re.fullmatch(f"{_NUMBER}(?:([mgt])(?:i?b?))?", str(value).strip().lower())
    if not match:
        raise ValueError("is not a size. Write it like 48GB, 512 MiB or 2TB")
    size = float(match[1]) * {"m": 1 / 1024, "t": 1024}.get(match[2], 1)
    if not 0 < size <= 65536:
        raise ValueError("must be above zero and at most 64TB")
    return size


def show_duration(seconds: float) -> str:
    """Format a duration in its two largest units, as in `1h 30m`."""
    if seconds == NEVER:
        return "never"
    if seconds < 60:
        return f"{max(seconds, 0):.3g}s"
    minutes, rest = divmod(round(seconds), 60)
    parts = [(minutes // 1440, "d"), (minutes // 60 % 24, "h"), (minutes % 60, "m"), (rest, "s")]
    first = next(index for index, (count, _) in enumerate(parts) if count)
    return " ".join(f"{count}{unit}" for count, unit in parts[first : first + 2] if count)


def show_bytes(size: float) -> str:
    """Format a number of bytes in decimal units, as in `1.5 MB`."""
    power = min(int(math.log10(max(size, 1))) // 3, 4)
    return f"{size / 1000**power:.3g} {['B', 'kB', 'MB', 'GB', 'TB'][power]}"


def show_usd(amount: float | None) -> str:
    """Format dollars, with a third decimal below one dollar."""
    if amount is None:
        return "unknown"
    decimals = 3 if amount < 1 else 2
    return f"${amount:,.{decimals}f}"


def count(number: int, noun: str) -> str:
    """Format a number with its noun, as in `1 node` or `2 nodes`."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def any_of(words: Iterable[str]) -> str:
    """Alternatives in a sentence: "a, b or c"."""
    *first, last = words
    return f"{', '.join(first)} or {last}" if first else last


def finite(seconds: float) -> float | None:
    """Return None in place of `NEVER`, since JSON has no infinity."""
    return None if seconds == NEVER else seconds
