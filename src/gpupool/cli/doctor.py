"""Checks what gpupool needs, and says what to do about each thing that is missing."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from gpupool.cli.common import Json, Yes, confirm, print_json, print_table
from gpupool.errors import SpecError
from gpupool.util.units import show_duration

if TYPE_CHECKING:
    from gpupool.doctor.results import CheckResult
    from gpupool.spec import ClusterSpec


def doctor(
    stack: Annotated[str | None, typer.Argument(metavar="[STACK]", help="Also check its quotas.")] = None,
    live: Annotated[bool, typer.Option("--live", help="Also try one real node of each pool. It costs money.")] = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Check the engine, ssh, credentials and quotas, and with --live a real node."""
    from gpupool.doctor.basics import check_credentials, check_tools
    from gpupool.doctor.quotas import check_quotas
    from gpupool.stack.stack import Stack

    if live and not stack:
        raise SpecError("--live needs a stack to try. Name one, as in `gpupool doctor aws-t4 --live`.")
    chosen = Stack(stack) if stack else None
    credentials = check_credentials(chosen.placement if chosen else None)
    results = [*check_tools(), *credentials]
    can_start = not any(each.failed for each in results)
    if chosen and credentials and all(each.passed for each in credentials):
        results += check_quotas(chosen)
    if live and chosen:
        raise typer.Exit(_live(chosen.spec, results, can_start, yes, as_json))
    if as_json:
        print_json([{"check": each.check, "state": each.state, "detail": each.detail} for each in results])
    else:
        print_table(["CHECK", "STATE", "DETAIL"], ([each.check, each.state, each.detail] for each in results))
    raise typer.Exit(int(any(each.failed for each in results)))


def _live(spec: ClusterSpec, results: list[CheckResult], can_start: bool, yes: bool, as_json: bool) -> int:
    """Try one node of each pool, print the report, and return the exit status."""
    from gpupool.doctor.live import LiveCheck
    from gpupool.doctor.report import make_report

    trial = LiveCheck(spec)
    if can_start:
        with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
            print(trial.stack.plan(offline=True), end="\n\n", flush=True)
            confirm("Start these nodes, check them and remove them?", yes)
        results = [*results, *trial.run()]
    report = make_report(spec, results, trial)
    if as_json:
        print_json(dataclasses.asdict(report))
    else:
        rows = ([each.check, each.state, show_duration(each.seconds)] for each in report.steps)
        print_table(["STEP", "STATE", "TIME"], rows)
        print(f"\nThis report has no secrets, and can be pasted into a bug:\n\n```\n{report}\n```")
    if trial.interrupted:
        return 130
    return 0 if report.ok else 1
