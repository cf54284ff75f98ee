"""A stack's resources on GCP."""

from __future__ import annotations

import functools
from collections.abc import Callable

import pulumi
import pulumi_gcp as gcp

from gpupool.catalog.gcp import PROVISIONING_MODELS, SSD_GB
from gpupool.clouds.boot_disk import boot_disk_of
from gpupool.clouds.context import ClusterContext, Declaration, LocatedGroup, refuse_to_replace
from gpupool.clouds.gcp.account import GceInstance
from gpupool.clouds.gcp.grants import Grant, grants_of
from gpupool.clouds.gcp.machines import METADATA, RESERVATION_KEY, SELF_ROLE, GcpMachines
from gpupool.clouds.gcp.project import GcpProject
from gpupool.clouds.gcp.range import GcpRange
from gpupool.clouds.tags import REPLACES_TAG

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
        access = functools.partial(grants_of, context, buckets=nodes.account.buckets, results=buckets)
        nodes.declare(access)
    return declared


class GcpNodes(GcpMachines):
    """Declares one group's instances, and what they alone need."""

    def __init__(
        self,
        context: ClusterContext,
        located: LocatedGroup,
        project: GcpProject,
        backstop: float,
        declared: Declaration,
    ) -> None:
        super().__init__(context, located, project, backstop)
        self.declared = declared

    def declare(self, access: Callable[[LocatedGroup], dict[str, Grant]]) -> None:
        """Declare each of the group's instances. `access` gives what a group may do in which bucket."""
        located = self.located
        machine = located.machine
        network, subnet = self.network()
        email, grants = self.project.service_account(located, access(located))
        grants += self.container_grants(email)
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
            "scheduling": self.scheduling(),
            "resource_policies": self._policy(),
            "reservation_affinity": self._affinity(),
            "min_cpu_platform": self.terms.cpu_platform,
            "scratch_disks": self.local_ssds() or None,
        }
        if accelerators := self.accelerators():
            shared["guest_accelerators"] = accelerators
        firewalls = self.project.firewalls(located, network, self.tag)
        needs = [located.stored_location, *grants, *firewalls]
        existing = self.account.existing(self.context.id)
        if located.is_head:
            launched = GcpRange(self, self.run_limit)
            scaling = launched.declare(access(located.launches[0]), email, firewalls, existing)
            self.declared.pools[located.pool.name] = {"scaling": scaling}
            needs += launched.for_head
        for name in located.group.nodes:
            self._node(name, shared, needs, email, existing.get(f"{self.project.prefix}-{name}"))

    @functools.cached_property
    def _disk(self) -> dict[str, object]:
        return self.boot_disk(self.image("head-image" if self.located.is_head else "image"))

    def _policy(self) -> pulumi.Input[str] | None:
        if self.takes_placement_policy:
            return self.declare_placement_policy("placement-policy", self.tag).self_link
        return self.terms.placement_policy

    def _affinity(self) -> dict[str, object] | None:
        if not self.reservation:
            return {"type": "NO_RESERVATION"} if self.located.location.capacity == "flex-start" else None
        name = self._create_reservation() if self.reservation == "create" else self.reservation
        target = {"key": RESERVATION_KEY, "values": [name]}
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
        if reservation or self.reservation:
            return bool(reservation and self.reservation)
        return existing.provisioning_model == PROVISIONING_MODELS.get(self.located.location.capacity, "STANDARD")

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
        watch = self.watch()
        user_data = pulumi.Output.secret(self.context.user_data(self.located, name, watch))
        instance = gcp.compute.Instance(
            self.name(f"node.{name}"),
            name=f"{self.project.prefix}-{name}",
            **shared,
            labels=labels,
            metadata={"user-data": user_data, **METADATA},
            opts=self.project.options(ignore_changes=ignored, replace_on_changes=replacing, depends_on=needs),
        )
        gcp.compute.InstanceIAMMember(
            self.name(f"self-delete.{name}"),
            instance_name=instance.name,
            zone=instance.zone,
            role=SELF_ROLE,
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
