"""What gpupool asks of GCP outside Pulumi."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpupool.catalog.gcp import has_attached_gpus
from gpupool.clouds.account import MachineImage, Quota
from gpupool.clouds.errors import LaunchFailure, UnusableOffer
from gpupool.clouds.gcp import failures, sweeping
from gpupool.clouds.gcp.buckets import GcsBuckets
from gpupool.clouds.gcp.images import GceImages, RegistryContainers
from gpupool.clouds.gcp.quotas import QuotaReader
from gpupool.clouds.gcp.reservations import ReservationTerms, problem_with
from gpupool.clouds.gcp.session import Described, GcpError, GcpSession
from gpupool.clouds.gcp.sweeping import last, moment
from gpupool.clouds.location import Location
from gpupool.clouds.scan import CloudResource, ResourceScan
from gpupool.clouds.tags import REPLACES_TAG, UNSAVED_TAG
from gpupool.errors import ProvisionError
from gpupool.placement import Offer
from gpupool.spec import PoolSpec


@dataclass(frozen=True)
class GceInstance:
    """The instance that a node has now."""

    id: str
    """GCP's number for it, which no other instance of the same name has."""
    stopped: bool
    zone: str
    provisioning_model: str
    reservation: str | None
    labels: dict[str, str]
    disk_gb: int
    policies: list[str]
    """The names of its placement policies."""

    @property
    def unsaved(self) -> bool:
        """Whether its disk has results that were never saved."""
        return UNSAVED_TAG in self.labels

    @property
    def replaces(self) -> str | None:
        """The stopped instance that it took over from."""
        return self.labels.get(REPLACES_TAG)


def split_name(name: str, project: str) -> tuple[str, str]:
    """The project and the short name in a name. `projects/OWNER/.../NAME` names what another project shares."""
    return (name.split("/")[1] if name.startswith("projects/") else project), last(name)


class GcpAccount:
    """The `CloudAccount` of one GCP project."""

    def __init__(self, project: str | None = None) -> None:
        self.session = GcpSession(project)
        self.buckets = GcsBuckets(self.session)
        self.machine_images = GceImages(self.session)
        self.containers = RegistryContainers(self.session)

    def check(self) -> str:
        """The project that the credentials can read."""
        return f"project {self.session.call('compute.projects.get', project=self.session.project)['name']}"

    def bucket_credentials(self) -> dict[str, str]:
        """The current access token."""
        return {"Token": self.session.token()}

    def _zones(self, collection: str, name: str, region: str, project: str) -> dict[str, Described]:
        """The items of a collection that have this name in a region, by zone."""
        listed = self.session.items(f"compute.{collection}.aggregatedList", project=project, filter=f'name = "{name}"')
        return {
            last(each["zone"]): each for each in listed if each["name"] == name and last(each["zone"])[:-2] == region
        }

    def locate(self, pool: PoolSpec, offer: Offer, needed: int) -> list[Location]:
        """The zones that sell an offer, or the one that its reservation is in."""
        project = self.session.project
        machine = offer.machine
        details: dict[str, str] = {"project": project}
        if pool.subnet:
            host_project, name = split_name(pool.subnet, project)
            try:
                subnet = self.session.call(
                    "compute.subnetworks.get", project=host_project, region=offer.region, subnetwork=name
                )
            except GcpError as error:
                if error.is_absence:
                    raise UnusableOffer(f"There is no subnet {name} in {offer.region}.") from None
                raise
            details |= {"subnet": subnet["selfLink"], "network": subnet["network"]}
        if offer.capacity == "reserved" and pool.reservation and pool.reservation != "create":
            return [self._reserved(pool, pool.reservation, offer, needed, details)]
        attached = has_attached_gpus(machine.name) and machine.accelerator
        zones = self._zones(
            "acceleratorTypes" if attached else "machineTypes", attached or machine.name, offer.region, project
        )
        if fitting := [zone for zone in sorted(zones) if offer.zone in (None, zone)]:
            return [Location.of(pool, offer, zone, **details) for zone in fitting]
        others = f"These do: {', '.join(sorted(zones))}." if zones else "Try another region."
        raise UnusableOffer(f"{offer.zone or offer.region} does not offer {attached or machine.name}. {others}")

    def _reserved(self, pool: PoolSpec, named: str, offer: Offer, needed: int, details: dict[str, str]) -> Location:
        project, name = split_name(named, self.session.project)
        found = self._zones("reservations", name, offer.region, project)
        zone = next((zone for zone in found if offer.zone in (None, zone)), None)
        if not zone:
            elsewhere = f"It is in {', '.join(found)}." if found else "Check it, and the pool's regions."
            raise UnusableOffer(f"There is no reservation {name} in {offer.zone or offer.region}. {elsewhere}")
        problem = problem_with(found[zone], offer, needed) if needed > 0 else None
        if problem:
            raise UnusableOffer(f"The reservation {name} {problem}.")
        return Location.of(pool, offer, zone, **details)

    def _reservation(self, named: str, zone: str) -> Described | None:
        project, name = split_name(named, self.session.project)
        return self._zones("reservations", name, zone[:-2], project).get(zone)

    def reservation_terms(self, named: str, zone: str) -> ReservationTerms:
        """What nodes must match to start in a reservation. One that has ended asks nothing of those that still run."""
        reservation = self._reservation(named, zone)
        return ReservationTerms.of(reservation) if reservation else ReservationTerms()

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

    def existing(self, stack_id: str) -> dict[str, GceInstance]:
        """A stack's instances, running or not, by name."""
        found = {}
        for each in self.session.items("compute.instances.aggregatedList", project=self.session.project):
            if sweeping.belongs_to(each, stack_id):
                found[each["name"]] = GceInstance(
                    id=each["id"],
                    stopped=each["status"] in sweeping.STOPPED,
                    zone=last(each["zone"]),
                    provisioning_model=each["scheduling"].get("provisioningModel") or "STANDARD",
                    reservation=next(iter(each.get("reservationAffinity", {}).get("values", [])), None),
                    labels=each["labels"],
                    disk_gb=int(each["disks"][0]["diskSizeGb"]),
                    policies=[last(policy) for policy in each.get("resourcePolicies", [])],
                )
        return found

    def ensure_role(self, name: str, title: str, permissions: list[str]) -> None:
        """Make a custom role in the project, unless it is there. One that was deleted is brought back."""
        project = f"projects/{self.session.project}"
        path = f"{project}/roles/{name}"
        try:
            if self.session.call("iam.projects.roles.get", name=path).get("deleted"):
                self.session.call("iam.projects.roles.undelete", name=path, body={})
            return
        except GcpError as error:
            if not error.is_absence:
                raise
        body = {"roleId": name, "role": {"title": title, "stage": "GA", "includedPermissions": permissions}}
        try:
            self.session.call("iam.projects.roles.create", parent=project, body=body)
        except GcpError as error:
            # A colleague may have just made it.
            if error.status != 409:
                raise

    def image(self, name: str) -> MachineImage:
        """An image, or the latest of a family, with the least size of its disk."""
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

    def quotas(self, pool: PoolSpec, offer: Offer, nodes: int, stack_id: str | None = None) -> list[Quota]:
        """The regional and project-wide quotas that the nodes draw on."""
        return QuotaReader(self.session, offer.region, stack_id).of(pool, offer, nodes)

    def instances(self, stack_id: str, regions: Sequence[str]) -> list[CloudResource]:
        """A stack's instances that are not stopped. One listing covers all regions."""
        return [each for each in sweeping.listed(self.session, "instance", stack_id) if each.started]

    def launched_nodes(self, stack_id: str, region: str) -> list[CloudResource]:
        """The instances that a stack's heads have launched in a region."""
        listed = sweeping.listed(self.session, "instance", stack_id)
        return [each for each in listed if each.is_launched and each.region == region]

    def every_instance(self, scan: ResourceScan) -> list[CloudResource]:
        """The running and stopped instances of all stacks in the project."""
        with scan.looking_at(f"each instance of {self.session.project}"):
            disks = self.session.items("compute.disks.aggregatedList", project=self.session.project)
            # A node's boot disk has the node's name.
            images = {each["name"]: last(each.get("sourceImage", "")) for each in disks}
            instances = sweeping.listed(self.session, "instance", None)
            return [replace(each, image=images.get(last(each.id))) for each in instances]
        return []

    def ending(self, stack_id: str, regions: Sequence[str]) -> list[CloudResource]:
        """An empty list. A node's successor takes its name, so `remove` waits until it is gone."""
        return []

    def find(self, stack_id: str | None, regions: Sequence[str] | None) -> list[CloudResource]:
        """What carries a stack's label, or any stack's, in the whole project."""
        return sweeping.find(self.session, stack_id)

    def remove(self, found: Sequence[CloudResource]) -> None:
        """Delete these, instances first, and wait until they are gone."""
        sweeping.remove(self.session, found)

    def stop(self, found: Sequence[CloudResource]) -> None:
        """Label and stop the instances among these."""
        sweeping.stop(self.session, found)

    def classify(self, error: str, offer: Offer, nodes: int) -> LaunchFailure:
        """Say what kind of failure an error is."""
        return failures.classify(error, offer, nodes)
