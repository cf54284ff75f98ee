"""A stack's resources on GCP."""

from __future__ import annotations

import functools
import math
from typing import cast

import pulumi
import pulumi_gcp as gcp

from gpupool.catalog.gcp import SSD_GB, boot_disk_type, has_attached_gpus
from gpupool.clouds.boot_disk import boot_disk_of
from gpupool.clouds.cloud_provider import cloud_provider_for
from gpupool.clouds.context import ClusterContext, Declaration, LocatedGroup, refuse_to_replace
from gpupool.clouds.gcp.account import GceInstance, GcpAccount
from gpupool.clouds.gcp.grants import Grant, grants_of
from gpupool.clouds.gcp.project import GcpProject
from gpupool.clouds.gcp.reservations import ReservationTerms
from gpupool.clouds.provider import shared_account
from gpupool.clouds.tags import REPLACES_TAG

# Granted on the node itself and on nothing else, so that it can delete itself.
_SELF_ROLE = "roles/compute.instanceAdmin.v1"
_PULL_ROLE = "roles/artifactregistry.reader"
# The longest warning that GCP gives before it takes a spot machine back. Unless asked, it gives none.
SPOT_NOTICE_SECONDS = 120
# How an instance was launched. GCP changes none of these without stopping or replacing it.
_LAUNCH_TERMS = ["scheduling", "reservationAffinity", "minCpuPlatform", "scratchDisks", "resourcePolicies"]


def declare(context: ClusterContext, groups: list[LocatedGroup]) -> Declaration:
    """Declare a stack's bucket, and each group's network, service account and instances."""
    declared = Declaration()
    project = functools.cache(lambda name: GcpProject(context, name))
    storage = context.placement.spec.storage
    buckets: dict[str, pulumi.Input[str]] = {}
    if storage == "auto":
        first = groups[0].location
        home, region = context.sticky(context.name_of("gcp.home"), [first.details["project"], first.region])
        buckets["results"] = project(home).bucket(region).name
        declared.storage = {"url": f"gs://gpupool-{context.id}/"}
    elif storage != "none":
        buckets[storage.split("/")[2]] = storage.split("/")[2]
        declared.storage = {"url": f"{storage.rstrip('/')}/{context.id}/"}
    # GCP cannot change a running VM's limit. New nodes get no less than the stack's first ones had.
    (remembered,) = context.sticky(context.name_of("gcp.backstop"), [context.placement.backstop])
    backstop = max(remembered or 0, context.placement.backstop)
    for located in groups:
        nodes = GcpNodes(context, located, project(located.location.details["project"]), backstop, declared)
        nodes.declare(grants_of(context, located, nodes.account.buckets, buckets))
    return declared


class GcpNodes:
    """Declares one group's instances, and what they alone need."""

    def __init__(
        self,
        context: ClusterContext,
        located: LocatedGroup,
        project: GcpProject,
        backstop: float,
        declared: Declaration,
    ) -> None:
        self.context = context
        self.located = located
        self.project = project
        self.declared = declared
        self.backstop = backstop
        self.name = functools.partial(context.name_of, located=located)
        self.tag = f"{project.prefix}-{located.label}"
        self.account = cast(GcpAccount, shared_account("gcp", located.spec.project))
        self.reservation = located.spec.reservation if located.location.capacity == "reserved" else None
        """An existing one's name, or `create`."""
        self.terms = ReservationTerms()
        if self.reservation and self.reservation != "create":
            self.terms = self.account.reservation_terms(self.reservation, located.location.zone)

    def declare(self, access: dict[str, Grant]) -> None:
        """Declare each of the group's instances, with this access to buckets."""
        located = self.located
        machine = located.machine
        details = located.location.details
        if located.spec.subnet:
            network, subnet = details["network"], details["subnet"]
        else:
            network, subnet = self.project.network(located.location.region)
        email, grants = self.project.service_account(located, access)
        grants += self._container_grants(email)
        shared: dict[str, object] = {
            "zone": located.location.zone,
            "machine_type": machine.name,
            "boot_disk": {"auto_delete": True, "initialize_params": self._disk},
            "network_interfaces": [
                {
                    "subnetwork": subnet,
                    "nic_type": "GVNIC",
                    "access_configs": [] if located.spec.private else [{"network_tier": "PREMIUM"}],
                }
            ],
            "tags": [self.tag],
            "service_account": {"email": email, "scopes": ["cloud-platform"]},
            "scheduling": self._scheduling(),
            "resource_policies": self._policy(),
            "reservation_affinity": self._affinity(),
            "min_cpu_platform": self.terms.cpu_platform,
            "scratch_disks": self._local_ssds() or None,
        }
        if has_attached_gpus(machine.name) and machine.accelerator:
            shared["guest_accelerators"] = [{"type": machine.accelerator, "count": int(machine.gpus)}]
        needs = [located.stored_location, *grants, *self.project.firewalls(located, network, self.tag)]
        existing = self.account.existing(self.context.id)
        for name in located.group.nodes:
            self._node(name, shared, needs, email, existing.get(f"{self.project.prefix}-{name}"))

    def _container_grants(self, email: pulumi.Input[str]) -> list[pulumi.Resource]:
        """Let the group's own service account pull from its container's repository, where the user may grant that."""
        repository = self.located.repository
        # `down` would take away a grant that the user had made to an account of their own.
        if not repository or self.located.spec.service_account:
            return []
        if not self.account.containers.may_grant(repository):
            pulumi.log.warn(
                f"gpupool: You cannot grant pool {self.located.pool.name} access to the repository {repository.name} "
                f"of {repository.owner}. Unless that is public, its owner must give the pool {_PULL_ROLE}."
            )
            return []
        grant = gcp.artifactregistry.RepositoryIamMember(
            self.name("container-grant"),
            project=repository.owner,
            location=repository.region,
            repository=repository.name,
            role=_PULL_ROLE,
            member=pulumi.Output.concat("serviceAccount:", email),
            opts=self.project.options(),
        )
        return [grant]

    @functools.cached_property
    def _disk(self) -> dict[str, object]:
        located = self.located
        wanted = cloud_provider_for(located.spec.cloud).base_image(located.spec, located.machine)
        # The stock families' names hold a driver version, which a later release of gpupool may move on.
        asked = [located.spec.machine_image, located.ubuntu, located.boots_plain_ubuntu]
        image = located.disk_image(self.context.sticky(self.name("image"), self.account.image(wanted), asked))
        return {
            "image": image["id"],
            "size": max(math.ceil(located.spec.disk), image["gb"]),
            "type": boot_disk_type(located.machine.name),
            "labels": {key: text for key, text in self.project.labels(located).items() if key.startswith("gpupool-")},
        }

    def _local_ssds(self) -> list[dict[str, object]]:
        if self.terms.local_ssds:
            return [{"interface": interface, "size": gb} for interface, gb in self.terms.local_ssds]
        return [{"interface": "NVME"}] * (self.located.machine.local_disk_gb // SSD_GB)

    def _scheduling(self) -> dict[str, object]:
        spot = self.located.location.capacity == "spot"
        scheduling: dict[str, object] = {
            "on_host_maintenance": "TERMINATE",
            "automatic_restart": not spot,
            "max_run_duration": {"seconds": math.ceil(self.backstop)},
            "instance_termination_action": "DELETE",
        }
        if spot:
            scheduling["provisioning_model"] = "SPOT"
            scheduling["preemptible"] = True
            scheduling["preemption_notice_duration"] = {"seconds": SPOT_NOTICE_SECONDS}
        if self.terms.bound:
            scheduling["provisioning_model"] = "RESERVATION_BOUND"
        return scheduling

    def _policy(self) -> pulumi.Input[str] | None:
        located = self.located
        location = located.location
        if self.reservation:
            return self.terms.placement_policy
        if not located.clustered or located.machine.name.startswith(("n1-", "e2-")):
            return None
        return gcp.compute.ResourcePolicy(
            self.name("placement-policy"),
            name=self.tag,
            region=location.region,
            group_placement_policy={"collocation": "COLLOCATED"},
            description=self.project.description(located),
            opts=self.project.options(),
        ).self_link

    def _affinity(self) -> dict[str, object] | None:
        if not self.reservation:
            return None
        name = self._create_reservation() if self.reservation == "create" else self.reservation
        target = {"key": "compute.googleapis.com/reservation-name", "values": [name]}
        return {"type": "SPECIFIC_RESERVATION", "specific_reservation": target}

    def _create_reservation(self) -> pulumi.Output[str]:
        located = self.located
        machine = located.machine
        card = {"accelerator_type": machine.accelerator, "accelerator_count": int(machine.gpus)}
        shape = {
            "machine_type": machine.name,
            "guest_accelerators": [card] if machine.accelerator else [],
            "local_ssds": [{"disk_size_gb": SSD_GB, "interface": "NVME"}] * (machine.local_disk_gb // SSD_GB),
        }
        end = self.context.reservation_end(located)
        # For a new end the provider would replace the reservation, and the nodes with it. GCP can just move it.
        if not pulumi.runtime.is_dry_run():
            self.account.move_reservation_end(self.tag, located.location.zone, end)
        reservation = gcp.compute.Reservation(
            self.name("reservation"),
            name=self.tag,
            zone=located.location.zone,
            specific_reservation_required=True,
            specific_reservation={"count": len(located.group.nodes), "instance_properties": shape},
            delete_at_time=end,
            description=self.project.description(located),
            opts=self.project.options(ignore_changes=["deleteAtTime"]),
        )
        self.declared.reservations[located.pool.name] = reservation.name
        return reservation.name

    def _has_same_capacity(self, existing: GceInstance) -> bool:
        """Whether an instance is of the pool's kind of capacity. Any two existing reservations are one kind."""
        reservation = "create" if existing.reservation == self.tag else existing.reservation
        if "create" in (reservation, self.reservation):
            return reservation == self.reservation
        spot = self.located.location.capacity == "spot"
        return existing.spot == spot and bool(reservation) == bool(self.reservation)

    def _node(
        self,
        name: str,
        shared: dict[str, object],
        needs: list[pulumi.Resource],
        email: pulumi.Input[str],
        existing: GceInstance | None,
    ) -> None:
        disk = boot_disk_of(self.located, existing.labels if existing else {})
        labels = {**self.project.labels(self.located), **disk.tags}
        ignored = ["metadata"]
        if disk.keeps_image and existing and existing.disk_gb == self._disk["size"]:
            # All of it, since older engines give a replacement the ignored value of a nested property.
            ignored.append("bootDisk")
        replacing = [*(f'labels["{tag}"]' for tag in disk.replacing), "machineType", "serviceAccount"]
        if existing and existing.stopped and existing.unsaved:
            which = f"{self.project.prefix}-{name} --zone {existing.zone} --project {self.project.name}"
            refuse_to_replace(
                name, f"gcloud compute instances start {which}", f"gcloud compute instances delete {which}"
            )
        if existing and not existing.stopped:
            self.declared.running.append(existing.id)
        if existing and existing.stopped:
            labels[REPLACES_TAG] = existing.id
            replacing.append(f'labels["{REPLACES_TAG}"]')
        elif existing and existing.replaces:
            labels[REPLACES_TAG] = existing.replaces
        if existing and self._has_same_capacity(existing):
            # It stays as it was launched. A replacement is made from today's values, ignored or not.
            ignored += _LAUNCH_TERMS
        watch = self.context.watch(self.located, self.backstop, self.terms.ends if self.terms.bound else None)
        user_data = pulumi.Output.secret(self.context.user_data(self.located, name, watch))
        instance = gcp.compute.Instance(
            self.name(f"node.{name}"),
            name=f"{self.project.prefix}-{name}",
            **shared,
            labels=labels,
            # With OS Login on, the keys in user-data would not be let in.
            metadata={"user-data": user_data, "enable-oslogin": "FALSE", "block-project-ssh-keys": "TRUE"},
            opts=self.project.options(ignore_changes=ignored, replace_on_changes=replacing, depends_on=needs),
        )
        gcp.compute.InstanceIAMMember(
            self.name(f"self-delete.{name}"),
            instance_name=instance.name,
            zone=instance.zone,
            role=_SELF_ROLE,
            member=pulumi.Output.concat("serviceAccount:", email),
            opts=self.project.options(deleted_with=instance),
        )
        card = instance.network_interfaces[0]
        self.declared.nodes[name] = {
            "host": card.network_ip if self.located.spec.private else card.access_configs[0].nat_ip,
            "private_host": card.network_ip,
            "instance_id": instance.id,
            "launch_id": instance.instance_id,
            # As it was launched, which may have been with another limit or with none.
            "backstop_seconds": instance.scheduling.apply(_run_limit),
            "capacity_ends": watch.capacity_ends,
        }


def _run_limit(scheduling: gcp.compute.outputs.InstanceScheduling | None) -> float | None:
    limit = scheduling.max_run_duration if scheduling else None
    return limit.seconds if limit else None
