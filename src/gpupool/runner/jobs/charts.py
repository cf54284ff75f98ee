"""Lays out the plots of a job's report."""

from __future__ import annotations

import bisect
import collections
import itertools
import math
from dataclasses import dataclass

from gpupool.protocol.records import UsageSample
from gpupool.util.units import show_duration

WIDTH, HEIGHT, MOST_POINTS = 720, 160, 360
MOST_STEPS = 6
GIB = 2**30
DAY = 86400
_TIME_STEPS = (0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)

Series = dict[str, list[tuple[float, float]]]


@dataclass(frozen=True)
class Axis:
    """An axis from 0, in round steps."""

    step: float
    top: float

    @classmethod
    def in_steps(cls, step: float, most: float) -> Axis:
        """The shortest one that holds `most`."""
        return cls(step, step * max(math.ceil(most / step), 1))

    @classmethod
    def of_amount(cls, most: float) -> Axis:
        """One whose step is 1, 2 or 5 times a power of ten."""
        least_step = (most or 1) / MOST_STEPS
        power = 10 ** math.floor(math.log10(least_step))
        return cls.in_steps(next(power * each for each in (1, 2, 5, 10) if power * each >= least_step), most)

    @classmethod
    def of_time(cls, seconds: float) -> Axis:
        """One whose step is a round number of seconds, minutes, hours or days."""
        step = next((step for step in _TIME_STEPS if step * MOST_STEPS >= seconds), None)
        return cls.in_steps(step or DAY * max(cls.of_amount(seconds / DAY).step, 1), seconds)

    @property
    def ticks(self) -> list[float]:
        """The values that are marked."""
        return [self.step * number for number in range(round(self.top / self.step) + 1)]

    @property
    def time_labels(self) -> list[tuple[float, str]]:
        """Each tick's place across the page, and its text as a duration."""
        return [(tick / self.top * WIDTH, show_duration(tick)) for tick in self.ticks]


@dataclass(frozen=True)
class Chart:
    """One plot over time."""

    title: str
    unit: str
    axis: Axis
    lines: dict[str, str]
    """Each series' SVG path."""


def _thinned(points: list[tuple[float, float]], stride: int) -> list[tuple[float, float]]:
    runs = [points[start : start + stride] for start in range(0, len(points), stride)]
    return [(run[-1][0], sum(value for _, value in run) / len(run)) for run in runs]


def _chart(title: str, unit: str, most: float, series: Series, time: Axis, breaks: list[float]) -> Chart:
    axis = Axis.of_amount(most)

    def path(points: list[tuple[float, float]]) -> str:
        stride = math.ceil(len(points) / MOST_POINTS)
        commands = []
        for _, group in itertools.groupby(points, lambda point: bisect.bisect(breaks, point[0])):
            run = list(group)
            # The first point is given twice, so that a single reading still shows.
            shown = [run[0], *_thinned(run, stride)]
            places = [f"{at / time.top * WIDTH:.1f},{HEIGHT - value / axis.top * HEIGHT:.1f}" for at, value in shown]
            commands.append(f"M{' '.join(places)}")
        return " ".join(commands)

    return Chart(title, unit, axis, {name: path(points) for name, points in sorted(series.items())})


def charts_of(samples: list[UsageSample], start: float, time: Axis, attempts_started: list[float]) -> list[Chart]:
    """The plots for which there are readings, from the moment `start`. No line joins two attempts."""
    use: Series = collections.defaultdict(list)
    gpu_memory: Series = collections.defaultdict(list)
    cpu: Series = collections.defaultdict(list)
    host_memory: Series = collections.defaultdict(list)
    for sample in samples:
        at = sample.at - start
        cpu[sample.node].append((at, sample.cpu))
        if sample.memory:
            host_memory[sample.node].append((at, sample.memory.used / GIB))
        for gpu in sample.gpus:
            use[f"{sample.node} GPU {gpu.index}"].append((at, gpu.use))
            gpu_memory[f"{sample.node} GPU {gpu.index}"].append((at, gpu.memory / GIB))
    gpu_gib = max((gpu.memory_total for sample in samples for gpu in sample.gpus), default=0) / GIB
    host_gib = max((sample.memory.total for sample in samples if sample.memory), default=0) / GIB
    wanted = [
        ("GPU use", "%", 100.0, use),
        (f"GPU memory, of {gpu_gib:.0f} GiB", " GiB", gpu_gib, gpu_memory),
        ("CPU use", "%", 100.0, cpu),
        (f"Host memory, of {host_gib:.0f} GiB", " GiB", host_gib, host_memory),
    ]
    breaks = [moment - start for moment in attempts_started]
    return [_chart(title, unit, most, series, time, breaks) for title, unit, most, series in wanted if series]
