"""Existing reservations: whether a pool fits one, and what its nodes must copy from it."""

from __future__ import annotations

import time
from dataclasses import dataclass

from gpupool.catalog.gcp import has_attached_gpus, reserved_only_ahead
from gpupool.clouds.gcp.session import Described
from gpupool.clouds.gcp.sweeping import last, moment
from gpupool.placement import Offer


@dataclass(frozen=True)
class ReservationTerms:
    """What a node must match, besides the machine type and its GPUs, to start in a reservation."""

    bound: bool = False
    """The node must be RESERVATION_BOUND, and then ends with the reservation."""
    cpu_platform: str | None = None
    local_ssds: tuple[tuple[str, int], ...] = ()
    """Each one's interface and its size in GB."""
    placement_policy: str | None = None
    ends: float | None = None

    @classmethod
    def of(cls, reservation: Described) -> ReservationTerms:
        """The terms of a reservation as GCP describes it."""
        shape = reservation["specificReservation"]["instanceProperties"]
        disks = shape.get("localSsds", [])
        return cls(
            # Capacity that was booked ahead, by calendar or through the account team, is delivered as DENSE.
            bound=reservation.get("deploymentType") == "DENSE" or reserved_only_ahead(shape["machineType"]),
            cpu_platform=shape.get("minCpuPlatform") or None,
            local_ssds=tuple((disk.get("interface", "SCSI"), int(disk["diskSizeGb"])) for disk in disks),
            placement_policy=next(iter(reservation.get("resourcePolicies", {}).values()), None),
            ends=moment(reservation["deleteAtTime"]) if "deleteAtTime" in reservation else None,
        )


def problem_with(reservation: Described, offer: Offer, needed: int) -> str | None:
    """Why `needed` more nodes cannot start in it, with the remedy."""
    if "specificReservation" not in reservation:
        return "holds no machine type, as one for TPUs does not. Name another"
    specific = reservation["specificReservation"]
    machine = offer.machine
    shape = specific["instanceProperties"]
    room = int(specific["count"]) - int(specific.get("inUseCount", 0))
    cards = [(last(each["acceleratorType"]), each["acceleratorCount"]) for each in shape.get("guestAccelerators", [])]
    wanted_cards = [(machine.accelerator, machine.gpus)] if machine.gpus else []
    if shape["machineType"] != machine.name:
        return f"is for {shape['machineType']}, not {machine.name}. Set `machine_type: {shape['machineType']}`"
    if has_attached_gpus(machine.name) and cards != wanted_cards:
        return f"has other GPUs than {machine.gpus:g} x {machine.gpu}. Match the pool's `gpu` to it"
    if "deleteAtTime" in reservation and moment(reservation["deleteAtTime"]) <= time.time():
        return f"ended at {reservation['deleteAtTime']}. Name another"
    if reservation.get("status", "READY") != "READY":
        return f"is {reservation['status'].lower()}. Come back when it is ready"
    if not reservation.get("specificReservationRequired"):
        return "cannot be named by a node, because any matching VM may take it. Use `capacity: on-demand`"
    return f"has room for {room} more nodes, not {needed}. Lower `nodes`" if room < needed else None
