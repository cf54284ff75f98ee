"""Gathers a stack's events: from its nodes, and from its buckets for the nodes that are gone."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from gpupool.errors import CouldNotLook, NodeError
from gpupool.protocol.codec import decode
from gpupool.protocol.events import Event
from gpupool.protocol.rpc import EventList, GetEvents
from gpupool.runner.jobs.finder import JobFinder
from gpupool.runner.jobs.sources import bucket_errors
from gpupool.runner.nodes.client import AgentClient
from gpupool.runner.nodes.errors import Ended, NotSetUp
from gpupool.runner.nodes.group import on_each


@dataclass
class StackEvents:
    """The events that were found, oldest first."""

    events: list[Event]
    problems: list[str] = field(default_factory=list)
    """The places that could not be looked at."""


def gather_events(finder: JobFinder, subject: str | None, last: int) -> StackEvents:
    """The `last` events of one node or job, or of the whole stack."""

    def ask(agent: AgentClient) -> list[Event]:
        if group := finder.group_of(agent.node.name):
            group.reach(agent)
        if not agent.facts.is_current:
            raise NodeError(f"Node {agent.node.name} is running jobs under another release, which keeps no events.")
        return agent.ask(GetEvents(subject, last)).events

    found: set[Event] = set()
    problems = []
    for answer in on_each(finder.agents.values(), ask).values():
        if isinstance(answer, list):
            found.update(answer)
        elif not isinstance(answer, Ended | NotSetUp):
            problems.append(str(answer))
    try:
        found.update(event for event in _stored(finder) if subject in (None, event.subject))
    except CouldNotLook as error:
        problems.append(str(error))
    return StackEvents(sorted(found, key=lambda event: event.at)[-last:], problems)


def _stored(finder: JobFinder) -> Iterable[Event]:
    with bucket_errors():
        lists = [bucket.read_json(f"events/{name}") for bucket in finder.buckets for name in bucket.names("events/")]
    return [event for stored in lists if stored for event in decode(EventList, stored).events]
