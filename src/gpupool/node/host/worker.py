"""What every node does: holds slots, and runs the parts of jobs that a head gives it."""

from __future__ import annotations

import os
import platform
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from gpupool.node import heap
from gpupool.node.host.host import Host
from gpupool.node.host.part import Part
from gpupool.node.host.part_terminals import NO_RANKS
from gpupool.node.host.spare_recipe import SpareRecipe
from gpupool.node.job.plan import PROGRAM
from gpupool.protocol.failures import NOTICE, FailureKind, Refused
from gpupool.protocol.nodes import Device, NodeFacts
from gpupool.protocol.parts import Dumped, Order, PartOver, RunPart, SpareStarted, StartSpare, Stop
from gpupool.protocol.rpc import NodeRoom
from gpupool.protocol.stored import Listing, Place
from gpupool.protocol.wire import LAUNCH_PROTOCOL, PROTOCOL, Link
from gpupool.util.files import flush

# A survey of the GPUs is trusted for this long, so that a run of short jobs pays for few.
FRESH_SECONDS = 2


class Worker(Host):
    """A host, with the parts that run on it."""

    def __init__(self, root: Path, connect: Callable[[Place], Link]) -> None:
        self.parts: dict[str, Part] = {}
        """By their attempt's token."""
        super().__init__(root, self._devices_of_parts, connect)
        self.is_stopping = False
        self.is_closed = (root / "closed").exists()
        """It takes no new job, because it is about to be removed."""
        self._spare_recipes: dict[str, SpareRecipe] = {}
        """That of the part which ended last, if it has one, by its attempt's token."""
        self._lock = threading.Lock()

    @property
    def is_busy(self) -> bool:
        """Whether its parts count as use of the pool."""
        return any(not part.request.kind.is_service for part in list(self.parts.values()))

    def set_closed(self, closed: bool) -> None:
        """Close it to new jobs, or open it. A file says so too, since the agent may be restarted meanwhile."""
        if closed:
            (self.root / "closed").touch()
            flush([self.root])
        else:
            (self.root / "closed").unlink(missing_ok=True)
        self.is_closed = closed

    def take_notice(self) -> None:
        """Leave, because a scheduler has sent SIGTERM. Its ranks may have had that too."""
        self.leaving = NOTICE
        for part in list(self.parts.values()):
            part.after_signal()

    def _devices_of_parts(self) -> set[Device]:
        return {device for part in list(self.parts.values()) for device in part.devices}

    def occupied_slots(self, older_than: float | None = None) -> list[str]:
        """The slots whose GPUs other programs are using. With `older_than`, by a survey that is no older."""
        if self.settings.is_cloud_node or self.settings.is_on_cluster or not self.share.devices:
            return []
        if older_than is not None:
            self.gpus.refresh(older_than)
        return [f"gpu{slot}" for slot, device in enumerate(self.share.devices) if device in self.gpus.occupied]

    def facts(self, port: int | None) -> NodeFacts:
        """What clients are told of this node, which listens to its peers on `port`."""
        seen, share, slots = self.gpus.seen, self.share, self.slots
        own = [card for card in seen.cards if card.index in share.devices] or seen.cards
        return NodeFacts(
            protocol=PROTOCOL,
            launch_protocol=LAUNCH_PROTOCOL,
            program=os.path.basename(PROGRAM),
            port=port,
            platform=f"{sys.platform} {platform.machine()}",
            cpus=slots.cpu,
            slots=slots,
            real_gpus=len(share.devices),
            devices=seen.devices(),
            gpu_name=own[0].name if own else None,
            capability=own[0].capability if own else None,
            driver=own[0].driver if own else None,
            driver_fault=seen.fault,
            unfit=self.unfit,
            gpu_notes=self.health.notes(share.devices) or None,
            leaving=self.leaving,
            closed=self.is_closed,
        )

    def _devices_for(self, order: RunPart) -> list[Device]:
        numbers = [int(slot.removeprefix("gpu")) for slot in order.slots if slot.startswith("gpu")]
        if numbers and not order.request.runs_in_place and set(order.slots) & set(self.occupied_slots(FRESH_SECONDS)):
            raise Refused("has these cards in use by others", FailureKind.BUSY)
        if self.health.faults:
            # The head has not heard yet. The job has met no fault, so it uses up no retry.
            raise Refused("is drained", FailureKind.BUSY)
        share = self.share
        if share.unfit:
            raise Refused(share.unfit)
        return [share.devices[number] for number in numbers] if share.devices else []

    def run_part(self, head: Link, order: RunPart) -> PartOver:
        """Run this node's share of an attempt, reporting to its head, until none of its processes is left."""
        devices = self._devices_for(order)
        with self._lock:
            # A head that lost touch and came back may not know what another head has given out.
            is_taken = any(set(order.slots) & set(other.order.slots) for other in self.parts.values())
            if is_taken or self.leaving or self.is_stopping or self.is_closed:
                raise Refused("has these slots in use", FailureKind.BUSY)
            part = self.parts[order.token] = Part(self, order, devices)
        try:
            return PartOver(kept=part.serve(head))
        finally:
            with self._lock:
                del self.parts[order.token]
                self._spare_recipes = {order.token: part.spare_recipe} if part.spare_recipe else {}
            self.lifetime.renew()
            heap.after_job()

    def start_spare(self, order: StartSpare) -> SpareStarted:
        """Start this node's share of a spare Ray cluster. It takes no slot, and is no use of the pool."""
        with self._lock:
            recipe = self._spare_recipes.pop(order.after, None)
            if not recipe:
                raise Refused("its last job had no warm start of Ray")
            if self.is_busy or self.leaving or self.is_stopping or self.is_closed:
                raise Refused("it has other jobs, or is leaving")
            plan = recipe.plan(order)
            self.starter.start_ray(recipe, plan)
        return SpareStarted(plan.port)

    def order_part(self, token: str, order: Order) -> None:
        """Pass an order to a part, if that is still running."""
        if part := self.parts.get(token):
            part.obey(order)

    def dump_part(self, token: str, keep: bool) -> Dumped:
        """Where a part's ranks are, if it is still running."""
        part = self.parts.get(token)
        return part.dump(keep) if part else Dumped([])

    def connect_terminal(self, token: str, name: str | None) -> socket.socket:
        """A connection to one of a part's terminals."""
        if not (part := self.parts.get(token)):
            raise Refused(NO_RANKS)
        return part.terminals.connect(name)

    def live_listing(self, job: str) -> Listing | None:
        """The finished files of a job that is writing in place here, if it is."""
        files = [part.files for part in list(self.parts.values()) if part.order.job == job and part.order.in_place]
        return next((each.live_listing() for each in files if each), None)

    def room(self, folders: list[str]) -> NodeRoom:
        """What a head has to know before it takes a job that has data, or shares its folders."""
        lacks = [folder for folder in folders if not self.stores.path_of(Place(folder)).is_dir()]
        obstacle = self.sharing.obstacle(may_install=self.settings.is_cloud_node)
        return NodeRoom(self.cache.capacity(), lacks, obstacle)

    def stop(self) -> None:
        """End all parts and warm processes, as the agent ends."""
        with self._lock:
            self.is_stopping = True
        for part in list(self.parts.values()):
            part.obey(Stop(grace=0))
        self.starter.close()
