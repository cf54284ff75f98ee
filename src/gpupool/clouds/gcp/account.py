"""What gpupool asks of GCP outside Pulumi."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpupool.clouds.contract import REPLACES_TAG, UNSAVED_TAG, Found, Landing, Quota, Refusal, Unfit
from gpupool.clouds.gcp import refusals, sweeping
from gpupool.clouds.gcp.quotas import Quotas
from gpupool.clouds.gcp.reservations import Terms, problem_with
from gpupool.clouds.gcp.session import GcpError, Session
from gpupool.clouds.gcp.sweeping import last, moment
from gpupool.errors import ProvisionError
from gpupool.placement import Site
from gpupool.spec import PoolSpec


@dataclass(frozen=True)
class Existing:
    """The instance that a node has now."""

    id: str
    """GCP's number for it, which no other instance of the same name has."""
    stopped: bool
    unsaved: bool
    zone: str
    spot: bool
    reservation: str | None
    replaces: str | None
    """The stopped instance that it took over from."""


def split_name(name: str, project: str) -> tuple[str, str]:
    """`projects/OWNER/.../NAME` can name what another project shares."""
    return (name.split("/")[1] if name.startswith("projects/") else project), last(name)


class Account:
    def __init__(self, project: str | None = None) -> None:
        self.session = Session(project)

    def check(self) -> str:
        return f"project {self.session.call('compute.projects.get', project=self.session.project)['name']}"

    def bucket_credentials(self) -> dict[str, str]:
        return {"Token": self.session.token()}

    def _zones(self, collection: str, name: str, region: str, project: str) -> dict[str, Any]:
        listed = self.session.items(f"compute.{collection}.aggregatedList", project=project, filter=f'name = "{name}"')
        return {
            last(each["zone"]): each for each in listed if each["name"] == name and last(each["zone"])[:-2] == region
        }

    def locate(self, pool: PoolSpec, site: Site, needed: int) -> list[Landing]:
        project, machine = self.session.project, site.machine
        details: dict[str, Any] = {"project": project}
        if pool.subnet:
            host_project, name = split_name(pool.subnet, project)
            try:
                subnet = self.session.call(
                    "compute.subnetworks.get", project=host_project, region=site.region, subnetwork=name
                )
            except GcpError as error:
                if error.status == 404:
                    raise Unfit(f"There is no subnet {name} in {site.region}.") from None
                raise
            details |= {"subnet": subnet["selfLink"], "network": subnet["network"]}
        if site.capacity == "reserved" and pool.reservation and pool.reservation != "create":
            return [self._reserved(pool, pool.reservation, site, needed, details)]
        attached = machine.name.startswith("n1-") and machine.accelerator
        zones = self._zones(
            "acceleratorTypes" if attached else "machineTypes", attached or machine.name, site.region, project
        )
        if fitting := [zone for zone in sorted(zones) if site.zone in (None, zone)]:
            return [Landing.of(pool, site, zone, **details) for zone in fitting]
        others = f"These do: {', '.join(sorted(zones))}." if zones else "Try another region."
        raise Unfit(f"{site.zone or site.region} does not offer {attached or machine.name}. {others}")

    def _reserved(self, pool: PoolSpec, named: str, site: Site, needed: int, details: dict[str, Any]) -> Landing:
        project, name = split_name(named, self.session.project)
        found = self._zones("reservations", name, site.region, project)
        if not (zone := next((zone for zone in found if site.zone in (None, zone)), None)):
            elsewhere = f"It is in {', '.join(found)}." if found else "Check it, and the pool's regions."
            raise Unfit(f"There is no reservation {name} in {site.zone or site.region}. {elsewhere}")
        if needed > 0 and (problem := problem_with(found[zone], site, needed)):
            raise Unfit(f"The reservation {name} {problem}.")
        return Landing.of(pool, site, zone, **details)

    def _reservation(self, named: str, zone: str) -> dict[str, Any] | None:
        project, name = split_name(named, self.session.project)
        return self._zones("reservations", name, zone[:-2], project).get(zone)

    def reservation_terms(self, named: str, zone: str) -> Terms:
        """There are none once it has ended, when only the nodes that still run are declared."""
        reservation = self._reservation(named, zone)
        return Terms.of(reservation) if reservation else Terms()

    def move_reservation_end(self, name: str, zone: str, end: str) -> None:
        """Change when a reservation of the stack's own ends, if it exists already."""
        reservation = self._reservation(name, zone)
        if reservation and moment(reservation["deleteAtTime"]) != moment(end):
            operation = self.session.call(
                "compute.reservations.update",
                project=self.session.project,
                zone=zone,
                reservation=name,
                paths="deleteAtTime",
                body={"name": name, "deleteAtTime": end},
            )
            self.session.finish(operation)

    def existing(self, stack_id: str) -> dict[str, Existing]:
        """A stack's instances, running or not, by name."""
        found = {}
        for each in self.session.items("compute.instances.aggregatedList", project=self.session.project):
            if sweeping.belongs_to(each, stack_id):
                found[each["name"]] = Existing(
                    id=each["id"],
                    stopped=each["status"] in sweeping.STOPPED,
                    unsaved=UNSAVED_TAG in each["labels"],
                    zone=last(each["zone"]),
                    spot=each["scheduling"].get("provisioningModel") == "SPOT",
                    reservation=next(iter(each.get("reservationAffinity", {}).get("values", [])), None),
                    replaces=each["labels"].get(REPLACES_TAG),
                )
        return found

    def image(self, name: str) -> dict[str, Any]:
        project, short = split_name(name, self.session.project)
        try:
            if "/family/" in name:
                image = self.session.call("compute.images.getFromFamily", project=project, family=short)
            else:
                image = self.session.call("compute.images.get", project=project, image=short)
        except GcpError as error:
            if error.status not in (400, 403, 404):
                raise
            raise ProvisionError(f"The machine image {name} was not found. {error}. Set `machine_image`.") from None
        return {"id": image["selfLink"], "gb": int(image["diskSizeGb"])}

    def quotas(self, pool: PoolSpec, site: Site, nodes: int, stack_id: str | None = None) -> list[Quota]:
        return Quotas(self.session, site.region, stack_id).of(pool, site, nodes)

    def instances(self, stack_id: str, regions: Sequence[str]) -> list[Found]:
        return [each for each in sweeping.listed(self.session, "instance", stack_id) if each.started]

    def ending(self, stack_id: str, regions: Sequence[str]) -> list[Found]:
        """None: a node's successor takes its name, so `remove` waits until it is gone."""
        return []

    def find(self, stack_id: str | None, regions: Sequence[str] | None) -> list[Found]:
        return sweeping.find(self.session, stack_id)

    def remove(self, found: Sequence[Found]) -> None:
        sweeping.remove(self.session, found)

    def stop(self, found: Sequence[Found]) -> None:
        sweeping.stop(self.session, found)

    def classify(self, error: str, site: Site, nodes: int) -> Refusal:
        return refusals.classify(error, site, nodes)
