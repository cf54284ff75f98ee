"""A job's use of its nodes over time, as a page that needs no script and no network."""

from __future__ import annotations

import collections
import dataclasses
import datetime
from dataclasses import dataclass
from pathlib import Path

import jinja2

from gpupool.protocol.records import JobRecord, UsageSample
from gpupool.runner.jobs.summary import cost, failure_text, seconds_run
from gpupool.util.terminal import printable
from gpupool.util.units import show_duration, show_usd

WIDTH, HEIGHT, MOST_POINTS = 720, 160, 360
SIGNATURE = b'<meta name="generator" content="gpupool">'
Series = dict[str, list[tuple[float, float]]]


@dataclass
class Chart:
    """One plot, whose vertical axis runs from 0 to `top`."""

    title: str
    unit: str
    top: float
    lines: dict[str, str]
    """Each series' SVG points."""


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    stride = -(-len(points) // MOST_POINTS)
    runs = [points[start : start + stride] for start in range(0, len(points), stride)]
    return [(run[-1][0], sum(value for _, value in run) / len(run)) for run in runs]


def _chart(title: str, unit: str, top: float, series: Series, span: float) -> Chart:
    def place(at: float, value: float) -> str:
        return f"{at / span * WIDTH:.1f},{HEIGHT - value / top * HEIGHT:.1f}"

    # The first point is given twice, so that a single reading still shows.
    lines = {
        name: " ".join(place(*point) for point in [points[0], *_thinned(points)])
        for name, points in sorted(series.items())
    }
    return Chart(title, unit, top, lines)


def default_path(folder: Path) -> Path:
    """Where a job's report goes. A `report.html` that the job itself wrote is left alone."""
    path = folder / "report.html"
    while path.exists() and not _is_ours(path):
        path = path.with_name(f"gpupool-{path.name}")
    return path


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return SIGNATURE in file.read(1000)


def job_html(record: JobRecord, samples: list[UsageSample], whole_page: bool) -> str:
    """A job's report: a whole page, or a fragment for a notebook."""
    use: Series = collections.defaultdict(list)
    memory: Series = collections.defaultdict(list)
    cpu: Series = collections.defaultdict(list)
    start = min([sample.at for sample in samples] + [record.started or record.submitted])
    span = max([sample.at - start for sample in samples] + [1])
    for sample in samples:
        cpu[sample.node].append((sample.at - start, sample.cpu))
        for gpu in sample.gpus:
            use[f"{sample.node} GPU {gpu.index}"].append((sample.at - start, gpu.use))
            memory[f"{sample.node} GPU {gpu.index}"].append((sample.at - start, gpu.memory / 2**30))
    gib = max((gpu.memory_total for sample in samples for gpu in sample.gpus), default=0) / 2**30
    wanted = [("GPU use", "%", 100.0, use), ("GPU memory", " GiB", gib, memory), ("CPU use", "%", 100.0, cpu)]
    facts = {
        "State": record.state,
        "Time": show_duration(seconds_run(record)),
        "Cost": "none" if record.usd_per_hour == 0 else show_usd(cost(record)),
        "Mean GPU use": f"{record.usage.mean_gpu:.0f}%" if record.usage.mean_gpu is not None else "no readings",
        "Pool": record.pool,
        "GPUs": record.gpus,
        "Submitted": f"{datetime.datetime.fromtimestamp(record.submitted):%Y-%m-%d %H:%M}",
    }
    template = jinja2.Template(Path(__file__).with_name("report.html.j2").read_text(), autoescape=True)
    return template.render(
        record=dataclasses.replace(record, name=printable(record.name)),
        facts=facts,
        failure=record.error and failure_text(record.id, record.error),
        charts=[_chart(title, unit, top, series, span) for title, unit, top, series in wanted if series],
        ticks=[(WIDTH * quarter / 4, show_duration(span * quarter / 4)) for quarter in range(5)],
        width=WIDTH,
        height=HEIGHT,
        whole_page=whole_page,
    )
