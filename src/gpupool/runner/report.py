"""A job's use of its nodes over time, as a page that needs no script and no network."""

from __future__ import annotations

import collections
import datetime
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from gpupool.node.folders import Record
from gpupool.runner.summary import cost, failure_text, seconds_run
from gpupool.terminal import printable
from gpupool.units import show_duration, show_usd

WIDTH, HEIGHT, MOST_POINTS = 720, 160, 360
SIGNATURE = b'<meta name="generator" content="gpupool">'
Series = dict[str, list[tuple[float, float]]]


@dataclass
class Chart:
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


def job_html(record: Record, samples: list[dict[str, Any]], whole_page: bool) -> str:
    use, memory, cpu = (collections.defaultdict[str, list[tuple[float, float]]](list) for _ in range(3))
    start = min([sample["at"] for sample in samples] + [record["started"] or record["submitted"]])
    span = max([sample["at"] - start for sample in samples] + [1])
    for sample in samples:
        cpu[sample["node"]].append((sample["at"] - start, sample["cpu"]))
        for gpu in sample["gpus"]:
            use[f"{sample['node']} GPU {gpu['index']}"].append((sample["at"] - start, gpu["use"]))
            memory[f"{sample['node']} GPU {gpu['index']}"].append((sample["at"] - start, gpu["memory"] / 2**30))
    gib = max((gpu["memory_total"] for sample in samples for gpu in sample["gpus"]), default=0) / 2**30
    wanted = [("GPU use", "%", 100.0, use), ("GPU memory", " GiB", gib, memory), ("CPU use", "%", 100.0, cpu)]
    facts = {
        "State": record["state"],
        "Time": show_duration(seconds_run(record)),
        "Cost": "none" if record["usd_per_hour"] == 0 else show_usd(cost(record)),
        "Mean GPU use": f"{record['usage']['mean_gpu']:.0f}%" if "mean_gpu" in record["usage"] else "no readings",
        "Pool": record["pool"],
        "GPUs": record["gpus"],
        "Submitted": f"{datetime.datetime.fromtimestamp(record['submitted']):%Y-%m-%d %H:%M}",
    }
    template = jinja2.Template(Path(__file__).with_name("report.html.j2").read_text(), autoescape=True)
    return template.render(
        record={**record, "name": printable(record["name"])},
        facts=facts,
        failure=record["error"] and failure_text(record),
        charts=[_chart(title, unit, top, series, span) for title, unit, top, series in wanted if series],
        ticks=[(WIDTH * quarter / 4, show_duration(span * quarter / 4)) for quarter in range(5)],
        width=WIDTH,
        height=HEIGHT,
        whole_page=whole_page,
    )
