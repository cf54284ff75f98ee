"""What clients read from a head: logs, files, and the records of all the pool's jobs."""

from __future__ import annotations

import contextlib
from concurrent.futures import ThreadPoolExecutor

from gpupool.node.files import inside
from gpupool.node.folders import ACTIVE, Record, no_such_job
from gpupool.node.head import Head
from gpupool.node.jobs import Jobs
from gpupool.node.members import Member
from gpupool.node.output import saveable
from gpupool.node.transfer import send_files, send_listed
from gpupool.node.wire import BEAT_SECONDS, CHUNK, Link, LinkLost, Message


def _record(jobs: Jobs, job: str) -> Record:
    if record := jobs.record(job):
        return record
    raise no_such_job(job)


def follow(jobs: Jobs, link: Link, job: str, offset: int | None, wait: bool, resumed: list[float] | None) -> Message:
    """Send the log from `offset`, if one is given, and the record as a beat, until the job is over."""
    held, path = jobs.active.get(job), jobs.folder_of(job).log
    record = _record(jobs, job)
    if offset and record["resumed"] != resumed:
        offset = min(offset, record["resumed"][1])
    link.send(record=record, offset=offset)
    while True:
        record = held.settled_record() if held else _record(jobs, job)
        size = held.log_size if held else path.stat().st_size if path.exists() else 0
        if offset is not None and offset < size:
            with path.open("rb") as log:
                log.seek(offset)
                while offset < size:
                    chunk = log.read(min(size - offset, CHUNK))
                    link.send(chunk)
                    offset += len(chunk)
        if not (held and wait and record["state"] in ACTIVE):
            return {"record": record, "last": True}
        with held.changed:
            news = held.changed.wait_for(
                lambda: held.record["state"] not in ACTIVE or (offset is not None and held.log_size > offset),  # noqa: B023
                BEAT_SECONDS,
            )
        if not news:
            link.send(record=held.settled_record())


def send_job_files(jobs: Jobs, link: Link, job: str, name: str) -> Message:
    """Send one file of a job's folder, or what is finished in one of its folders."""
    _record(jobs, job)
    folder = jobs.folder_of(job)
    path = inside(folder.path, name)
    if not path.is_dir():
        send_files(link, path.parent, [path.name])
        return {}
    tree = saveable(folder, name).below(name)
    missing = tree.missing | send_listed(link, path, dict(sorted(tree.files.items())))
    return {"layout": tree.layout, "missing": missing}


def gather_records(head: Head, job: str | None = None) -> Message:
    """The records that the pool's nodes hold, since any of them may have been head. `silent` names the others."""

    def known(member: Member) -> Message | None:
        if member.reachable:
            with contextlib.suppress(LinkLost):
                return member.links.ask("known", job=job)
        return None

    answers: dict[str, Message | None] = {head.worker.name: (own := head.jobs.known(job))}
    if not (job and own["own"]):
        others = [each for each in [*head.members.values()] if each.name != head.worker.name]
        with ThreadPoolExecutor(16) as threads:
            answers |= zip([each.name for each in others], threads.map(known, others), strict=True)
    given = {node: answer for node, answer in answers.items() if answer}
    return {
        "own": [record for answer in given.values() for record in answer["own"]],
        "copies": [record for answer in given.values() for record in answer["copies"]],
        "corrupt": [f"Node {node}: {text}" for node, answer in given.items() for text in answer.get("corrupt", [])],
        "silent": [node for node in answers if node not in given],
    }
