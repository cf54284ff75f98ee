"""The promises, checked against what the clients were told, what the ranks did, and the files that came home.

Each check yields pairs of a kind of violation and its evidence. They run in the project's folder. That nothing runs
after `down`, and that `sweep` spares a live stack, can be seen only at the moment, so the scenario checks those.
"""

import collections
import json
import re
from pathlib import Path

from tests.chaos.train import read_header, results_among

RUNS = Path("gpupool_runs")
# Not NAME.unfinished, under which a file is set aside if its job was cut off in the middle of it.
SAVED_FILE = re.compile(r"[\w-]+\.ckpt(\.tmp)?(\.from-[\w-]+)?")


def home_record(job):
    """The record that `down` brought home, or None."""
    try:
        return json.loads((RUNS / job / "gpupool-job" / "record.json").read_text())
    except (FileNotFoundError, ValueError):
        return None


def saved_files():
    return sorted(path for path in RUNS.rglob("*") if SAVED_FILE.fullmatch(path.name))


def _listed(scenario):
    return [record for listing in scenario.clients.told("listing") for record in listing or []]


def records_seen(scenario):
    """Every record that any client saw or brought home, by job."""
    at_home = filter(None, (home_record(path.name) for path in RUNS.iterdir() if path.is_dir()))
    by_job = collections.defaultdict(list)
    for record in [*_listed(scenario), *scenario.clients.told("fetching"), *at_home]:
        by_job[record["id"]].append(record)
    return by_job


def each_job_has_an_outcome(scenario, seen):
    fetched = {record["id"] for record in scenario.clients.told("fetching") if scenario.is_settled(record)}
    for job in scenario.accepted():
        if scenario.loss.took_every_record(job):
            continue
        record = home_record(job)
        if job in scenario.unlisted:
            yield "job vanished", f"{job} was not listed once every fault was healed"
        elif not scenario.is_down or job in fetched:
            continue
        elif not record:
            yield "job vanished", f"{job} was neither fetched after its end nor brought home by `down`"
        elif not scenario.is_settled(record):
            yield "no outcome", f"{job} was brought home as {record['state']}, with no end"


def outcomes_never_change(scenario, seen):
    for job, records in seen.items():
        outcomes = {(record["state"], record["attempt"]) for record in records if record["ended"]}
        if len(outcomes) > 1 and not scenario.loss.took_the_outcome(job):
            yield "outcome changed", f"{job} had these final states and attempts: {sorted(outcomes)}"
    # One client lists at a time, so these are in order.
    ended, revived = set(), set()
    for record in _listed(scenario):
        if record["ended"]:
            ended.add(record["id"])
        elif record["id"] in ended and record["state"] in ("queued", "running"):
            revived.add(record["id"])
    for job in sorted(revived):
        if not scenario.loss.took_the_outcome(job):
            yield "outcome changed", f"{job} had ended, and was then listed as queued or running"


def no_attempt_runs_twice(scenario, seen):
    starts = collections.Counter((each.job, each.attempt, each.rank) for each in scenario.witness.ranks)
    for (job, attempt, rank), count in starts.items():
        if count > 1:
            yield "attempt ran twice", f"Rank {rank} of attempt {attempt} of {job} started {count} times"


def finished_results_come_home(scenario, seen):
    if not scenario.is_down:
        return
    at_home = results_among(saved_files())
    accepted = scenario.accepted()
    for rank in scenario.witness.ranks:
        if not rank.finished or rank.job not in accepted or (rank.job, rank.rank) in at_home:
            continue
        if (rank.job, rank.rank) in scenario.loss.results:
            continue
        states = sorted({record["state"] for record in seen[rank.job] if record["ended"]})
        yield "result lost", f"{rank} wrote its result, which never came home. The job's final states: {states}"


def saved_files_are_whole(scenario, seen):
    for path in saved_files():
        if not read_header(path):
            yield "torn file", f"{path}, of {path.stat().st_size} bytes, fails its digest"


def only_faults_end_jobs(scenario, seen):
    """Nobody cancels a job here, and the script fails only on a full disk."""
    for job, records in seen.items():
        failures = [record for record in records if record["ended"] and record["state"] != "succeeded"]
        if not failures:
            continue
        state, error = failures[0]["state"], failures[0]["error"]
        if "was idle" in error["message"]:
            yield "busy node ended as idle", f"{job}: {error}"
        elif not scenario.was_forced and (state == "cancelled" or not scenario.jobs_may_fail):
            yield "job ended without --force", f"{job} is {state}: {error}"


CHECKS = [
    each_job_has_an_outcome,
    outcomes_never_change,
    no_attempt_runs_twice,
    finished_results_come_home,
    saved_files_are_whole,
    only_faults_end_jobs,
]


def violations(scenario):
    seen = records_seen(scenario)
    return [*scenario.violations, *(violation for check in CHECKS for violation in check(scenario, seen))]
