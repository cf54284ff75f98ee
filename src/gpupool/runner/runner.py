"""A client of one stack that is up."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gpupool.errors import CouldNotLook, NodeError, SpecError, argument, suggest
from gpupool.inventory import Inventory, Node
from gpupool.node.folders import no_such_job
from gpupool.node.job.script import Call
from gpupool.options import Options
from gpupool.runner import blocks, limits
from gpupool.runner.choosing import choose_groups
from gpupool.runner.directory import Directory, Search, Sighting
from gpupool.runner.door import Door
from gpupool.runner.faults import Ended
from gpupool.runner.group import CloudView, Group, on_all, on_each
from gpupool.runner.job import Job
from gpupool.runner.packing import Packed, pack
from gpupool.runner.reach import Code
from gpupool.runner.sources import Nowhere, OnNode
from gpupool.runner.submission import Submission
from gpupool.terminal import step
from gpupool.units import count, parse_duration


class Runner:
    """Submits jobs to a stack, and finds them again."""

    def __init__(
        self, inventory: Inventory, cloud: CloudView | None = None, in_place: bool = False, patient: bool = True
    ) -> None:
        """`in_place` runs jobs in the caller's own folder. `patient` waits for nodes that are booting."""
        self.inventory, self.in_place = inventory, in_place
        self.groups = [
            Group(pool, [Door(inventory, pool, node, patient) for node in pool.nodes if node.zone == zone], cloud)
            for pool in inventory.pools
            for zone in dict.fromkeys(node.zone for node in pool.nodes)
        ]
        self.directory = Directory(inventory, self.groups, cloud)

    def __enter__(self) -> Runner:
        blocks.enter(self)
        return self

    def __exit__(self, *_: object) -> None:
        if blocks.leave(self):
            self.close()

    def __repr__(self) -> str:
        return f"<Runner of {self.inventory.name}: {', '.join(node.name for node in self.nodes)}>"

    def close(self) -> None:
        """Drop the connections and tunnels. Jobs go on."""
        for door in self.directory.doors.values():
            door.close()

    def stop_waiting_for_boots(self) -> None:
        """From now on, a node that does not answer is reported at once, even if it has only just started."""
        for door in self.directory.doors.values():
            door.patient = False

    @property
    def nodes(self) -> list[Node]:
        return self.inventory.nodes

    def door(self, node: str | int | None = None) -> Door:
        """By name or index. Default: the first pool's head."""
        doors = self.directory.doors
        self._require_nodes()
        if node is None:
            return self.groups[0].head()
        name = self.nodes[int(node)].name if str(node).isdigit() and int(node) < len(doors) else str(node)
        if not (group := self.directory.group_of(name)):
            raise SpecError(f"This stack has no node {node!r}. {suggest(name, doors)}")
        return group.reach(doors[name])

    def _require_nodes(self) -> None:
        if not self.groups:
            raise Ended(f"Of the stack {self.inventory.name}, only results are left. `gpupool up` starts new nodes.")

    def wait_ready(self) -> None:
        """Until every node has shown its GPUs, is known to its head, and holds the stack's limits."""

        def ready(door: Door) -> None:
            groups[door].reach(door, booting=True).greet(afresh=True)
            if unfit := door.facts.get("unfit"):
                raise NodeError(f"Node {door.node.name} {unfit}.")

        groups = {door: group for group in self.groups for door in group.doors}
        with step("Waiting for the nodes"):
            on_all(groups, ready)
            limits.arm([*groups], self.inventory.limits)
            for group in self.groups:
                group.depose()
                group.enlist_all()
                for member in group.members:
                    if member["trouble"]:
                        remedy = "Let the nodes reach each other on all TCP ports, or set `private_hosts`."
                        raise NodeError(f"Node {member['name']} {member['trouble']}. {remedy}")

    def keep_alive(self) -> bool:
        """Count this moment as use. False if a pool has ended."""
        try:
            for group in self.groups:
                group.ask("limits", in_use=True)
                group.head().greet(afresh=False)
        except NodeError:
            return False
        return not any(group.head().facts["leaving"] for group in self.groups)

    def extend(self, duration: Any) -> float:
        """Move the deadline later, on the nodes that have not ended. Returns it, in seconds since the epoch."""
        with argument(f"{duration!r}"):
            seconds = parse_duration(duration)
        answers = on_each(self.directory.doors.values(), self._leaving)
        staying = [door for door, leaving in answers.items() if not leaving]
        unseen = [str(each) for each in answers.values() if isinstance(each, NodeError) and not isinstance(each, Ended)]
        if not staying and unseen:
            raise CouldNotLook("\n".join(unseen))
        if not staying:
            raise Ended("This stack has ended. `gpupool up` brings it back.")
        end = limits.extend(staying, self.inventory.limits, min(seconds, 3650 * 86400))
        if unseen:
            moved = f"The deadline has moved on {count(len(staying), 'node')}, and not on these. Try `gpupool up`:"
            raise CouldNotLook("\n".join([moved, *unseen]))
        return end

    def _leaving(self, door: Door) -> bool:
        """Count this moment as use of a node, and say whether it is on its way out."""
        self.door(door.node.name).ask("limits", in_use=True)
        door.greet(afresh=False)
        return bool(door.facts["leaving"])

    def jobs(self) -> list[Job[Any]]:
        """All the stack's jobs, oldest first. Raises CouldNotLook if there may be others."""
        search = self.directory.search()
        search.require_complete()
        return self.jobs_of(search)

    def job(self, job_id: str) -> Job[Any]:
        search = self.directory.search(job_id)
        if job_id in search.found and not (search.unreadable and isinstance(search.found[job_id].source, Nowhere)):
            return Job(self.directory, search.found[job_id])
        search.require_complete()
        raise next(iter(search.ended), SpecError(str(no_such_job(job_id))))

    def jobs_of(self, search: Search) -> list[Job[Any]]:
        """The jobs that a search found, oldest first."""
        sightings = sorted(search.found.values(), key=lambda each: each.record["submitted"])
        return [Job(self.directory, each) for each in sightings]

    def launch(
        self, script: str | os.PathLike[str], args: Sequence[str] = (), ray: bool = False, **options: Any
    ) -> Job[None]:
        """Submit a script, as torchrun would run it, or with `ray` as a Ray driver."""
        return self.submit_command([os.fspath(script), *map(str, args)], ray, Options().but(**options), True)

    def forward(self, port: int, local_port: int | None = None, node: str | int | None = None) -> int:
        """Open a tunnel to a port on a node's loopback. Returns the port on this machine."""
        return self.door(node).forward(port, local_port)

    def submit_command(self, command: list[str], ray: bool, options: Options, detached: bool) -> Job[None]:
        name = os.path.basename(command[command[0] == "-m"])
        return self._send(self._prepare("ray" if ray else "distributed", name, options, command), None, detached)

    def submit(
        self, kind: str, call: Call, options: Options, detached: bool, secret_env: dict[str, str] | None = None
    ) -> Job[Any]:
        packed = pack(call)
        return self._send(self._prepare(kind, _name_of(call[0]), options, packed.code), packed, detached, secret_env)

    def map(
        self, kind: str, function: Callable[..., Any], calls: Iterable[Call], options: Options, return_exceptions: bool
    ) -> list[Any]:
        from gpupool.runner.mapping import MOST_IN_FLIGHT, run_all

        def send(prepared: Submission, call: Call) -> Job[Any]:
            return self._send(prepared, pack(call), detached=False)

        lanes = []
        sample = pack((function, (), {}))
        sample.file.close()
        for group in self._usable(kind, options):
            prepared = Submission(group, kind, _name_of(function), options, sample.code, self.in_place)
            # Twice what fits, so that the head always has the next job at hand.
            width = 2 * sum(group.sizes(prepared.request["slot"]).values()) // prepared.request["count"]
            lanes.append([functools.partial(send, prepared)] * width)
        mixed = [lane for turn in itertools.zip_longest(*lanes) for lane in turn if lane]
        return run_all(mixed[:MOST_IN_FLIGHT], list(calls), _name_of(function), return_exceptions)

    def _usable(self, kind: str, options: Options) -> list[Group]:
        self._require_nodes()
        groups = choose_groups(self.groups, kind, options, any_pool=self.in_place or options.makes_a_stack)
        if len(groups) == 1:
            return groups
        load = {}
        for group in groups:
            with contextlib.suppress(NodeError):
                load[group] = len(group.ask("overview")["active"]) / len(group.doors)
        return sorted(load, key=load.__getitem__) or groups[:1]

    def _prepare(self, kind: str, name: str, options: Options, work: list[str] | Code) -> Submission:
        return Submission(self._usable(kind, options)[0], kind, name, options, work, self.in_place)

    def _send(
        self, prepared: Submission, call: Packed | None, detached: bool, secret_env: dict[str, str] | None = None
    ) -> Job[Any]:
        record = prepared.send(call, detached, secret_env)
        return Job(self.directory, Sighting(record, OnNode(self.directory.doors[record["head"]])))


def _name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)
