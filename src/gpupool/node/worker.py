"""What every node does: holds slots, and runs the parts of jobs that a head gives it."""

from __future__ import annotations

import platform
import sys
import threading
from pathlib import Path
from typing import Any

from gpupool.node import hardware
from gpupool.node.allotment import runs_in_place
from gpupool.node.cards import Cards, Claim, Device, Share, share_of
from gpupool.node.environments import Environments
from gpupool.node.files import flush, read_cache, write_json
from gpupool.node.kept import KeptParts
from gpupool.node.lifetime import Lifetime
from gpupool.node.part import Part
from gpupool.node.starter import Starter
from gpupool.node.store import Store
from gpupool.node.wire import Link, Message, Refused
from gpupool.node.workdirs import Workdirs

# A survey of the cards is trusted for this long, so that a run of short jobs pays for few.
FRESH_SECONDS = 2


class Worker:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.settings: dict[str, Any] = read_cache(root / "settings.json", {})
        self.store, self.environments = Store(root), Environments(root)
        self.workdirs = Workdirs(root, self.store)
        self.starter, self.lifetime = Starter(root), Lifetime(root)
        self.leaving = self.lifetime.leaving
        self.stopping = False
        self.closed = (root / "closed").exists()
        """It takes no new job, because it is about to be removed."""
        self.kept = KeptParts(root)
        self.parts: dict[str, Part] = {}
        """By their attempt's token, so that a late order never reaches the job's next run."""
        self._lock = threading.Lock()
        self.cards = Cards(root, self._held_devices)
        self.cards.refresh()

    @property
    def name(self) -> str:
        return self.settings["name"]

    @property
    def busy(self) -> bool:
        return any(not part.request["service"] for part in [*self.parts.values()])

    def configure(self, settings: dict[str, Any]) -> None:
        if settings != self.settings:
            write_json(self.root / "settings.json", settings)
            self.settings = settings

    def set_closed(self, closed: bool) -> None:
        """A file says so too, since the agent may be restarted before the node is removed."""
        if closed:
            (self.root / "closed").touch()
            flush([self.root])
        else:
            (self.root / "closed").unlink(missing_ok=True)
        self.closed = closed

    @property
    def share(self) -> Share:
        settings = self.settings
        claim = Claim(
            cloud=settings.get("cloud", "local"),
            gpus=settings["gpus"],
            names=settings.get("devices", []),
            first=settings["first_device"],
            machine_gpus=settings["machine_gpus"] or 0,
        )
        return share_of(claim, self.cards.seen, self.cards.most_seen)

    def _held_devices(self) -> set[Device]:
        return {device for part in [*self.parts.values()] for device in part.devices}

    def occupied_slots(self, older_than: float | None = None) -> list[str]:
        """The slots whose cards others are using. With `older_than`, by a survey that is no older."""
        if self.settings["boots"] or not self.share.devices:
            return []
        if older_than is not None:
            self.cards.refresh(older_than)
        return [f"gpu{slot}" for slot, device in enumerate(self.share.devices) if device in self.cards.occupied]

    @property
    def slots(self) -> dict[str, int]:
        wanted = self.settings["gpus"]
        return {"gpu": len(self.share.devices) if wanted is None else wanted, "cpu": hardware.cpu_count()}

    def facts(self) -> dict[str, Any]:
        seen, share = self.cards.seen, self.share
        own = [card for card in seen.cards if card.index in share.devices] or seen.cards
        return {
            "devices": seen.devices(),
            "gpu_name": own[0].name if own else None,
            "capability": own[0].capability if own else None,
            "driver": own[0].driver if own else None,
            "driver_fault": seen.fault,
            "cpus": hardware.cpu_count(),
            "platform": f"{sys.platform} {platform.machine()}",
            "slots": self.slots,
            "real_gpus": len(share.devices),
            "unfit": share.unfit,
            "leaving": self.leaving,
            "closed": self.closed,
        }

    def _devices_for(self, slots: list[str], in_place: bool) -> list[Device]:
        numbers = [int(slot.removeprefix("gpu")) for slot in slots if slot.startswith("gpu")]
        if numbers and not in_place and set(slots) & set(self.occupied_slots(FRESH_SECONDS)):
            raise Refused("has these cards in use by others", "busy")
        share = self.share
        if share.unfit:
            raise Refused(share.unfit)
        return [share.devices[number] for number in numbers] if share.devices else []

    def run_part(self, head: Link, /, **order: Any) -> Message:
        devices = self._devices_for(order["slots"], runs_in_place(order["request"]))
        key = order["token"]
        with self._lock:
            # A head that lost touch and came back may not know what another head has given out.
            taken = any(set(order["slots"]) & set(other.order["slots"]) for other in self.parts.values())
            if taken or self.leaving or self.stopping or self.closed:
                raise Refused("has these slots in use", "busy")
            part = self.parts[key] = Part(self, order, devices)
        try:
            kept = part.serve(head)
        finally:
            with self._lock:
                del self.parts[key]
            self.lifetime.renew()
        return {"event": "over", "kept": kept}

    def obey(self, token: str, **order: Any) -> Message:
        if part := self.parts.get(token):
            part.obey(**order)
        return {}

    def stop(self) -> None:
        with self._lock:
            self.stopping = True
        for part in [*self.parts.values()]:
            part.obey(do="stop", grace=0)
        self.starter.close()
