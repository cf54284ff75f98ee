"""Checks what gpupool needs, and says what to do about each thing that is missing."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from typing import TYPE_CHECKING

import click

from gpupool.cli.common import confirm, json_flag, print_json, print_table, yes_flag
from gpupool.cli.parsing import Command
from gpupool.errors import SpecError
from gpupool.util.units import show_duration

if TYPE_CHECKING:
    from gpupool.doctor.results import CheckResult
    from gpupool.spec import ClusterSpec


@click.command(cls=Command)
@click.argument("stack", required=False, help="Also check its quotas.")
@click.option("--live", is_flag=True, help="Also try one real node of each pool. It costs money.")
@yes_flag
@json_flag
def doctor(stack: str | None, live: bool, yes: bool, as_json: bool) -> None:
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
        sys.exit(_live(chosen.spec, results, can_start, yes, as_json))
    if as_json:
        print_json([{"check": each.check, "state": each.state, "detail": each.detail} for each in results])
    else:
        print_table(["CHECK", "STATE", "DETAIL"], ([each.check, each.state, each.detail] for each in results))
    sys.exit(int(any(each.failed for each in results)))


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
