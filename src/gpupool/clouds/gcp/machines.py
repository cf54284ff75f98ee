"""What a group's instances are like, whether Pulumi or a pool's head launches them."""

from __future__ import annotations

import functools
import math
from typing import cast

import pulumi
import pulumi_gcp as gcp

from gpupool.catalog.gcp import (
    LONGEST_FLEX_START_SECONDS,
    PROVISIONING_MODELS,
    SSD_GB,
    boot_disk_type,
    has_attached_gpus,
)
from gpupool.clouds.account import MachineImage
from gpupool.clouds.cloud_provider import cloud_provider_for
from gpupool.clouds.context import ClusterContext, LocatedGroup
from gpupool.clouds.gcp.account import GcpAccount
from gpupool.clouds.gcp.project import GcpProject
from gpupool.clouds.gcp.reservations import ReservationTerms
from gpupool.clouds.provider import shared_account
from gpupool.node.cloud_config import Watch

# Granted on nodes themselves and on nothing else, so that they can delete themselves.
SELF_ROLE = "roles/compute.instanceAdmin.v1"
RESERVATION_KEY = "compute.googleapis.com/reservation-name"
PULL_ROLE = "roles/artifactregistry.reader"
# The longest warning that GCP gives before it takes a spot machine back. Unless asked, it gives none.
SPOT_NOTICE_SECONDS = 120
# With OS Login on, the keys in user-data would not be let in.
METADATA = {"enable-oslogin": "FALSE", "block-project-ssh-keys": "TRUE"}


class GcpMachines:
    """The settings of one group's instances, in the words of Pulumi's provider."""

    def __init__(self, context: ClusterContext, located: LocatedGroup, project: GcpProject, backstop: float) -> None:
        self.context = context
        self.located = located
        self.project = project
        self.name = functools.partial(context.name_of, located=located)
        self.tag = f"{project.prefix}-{located.label}"
        """The network tag that its firewall rules name."""
        self.account = cast(GcpAccount, shared_account("gcp", located.spec.project))
        is_flex = located.location.capacity == "flex-start"
        self.run_limit = min(backstop, LONGEST_FLEX_START_SECONDS) if is_flex else backstop
        self.reservation = located.spec.reservation if located.location.capacity == "reserved" else None
        """An existing one's name, or `create`."""
        self.terms = ReservationTerms()
        if self.reservation and self.reservation != "create":
            self.terms = self.account.reservation_terms(self.reservation, located.location.zone)

    def network(self) -> tuple[pulumi.Input[str], pulumi.Input[str]]:
        """The links of its network and its subnet."""
        location = self.located.location
        if self.located.spec.subnet:
            return location.details["network"], location.details["subnet"]
        network, subnet = self.project.network(location.region)
        return network.self_link, subnet.self_link

    def image(self, role: str) -> MachineImage:
        """What its new nodes boot from. The stock image sticks, under a logical name that ends in `role`."""
        located = self.located
        wanted = cloud_provider_for(located.spec.cloud).base_image(located.spec, located.machine)
        # The stock families' names hold a driver version, which a later release of gpupool may move on.
        asked = [located.spec.machine_image, located.ubuntu, located.boots_plain_ubuntu]
        return located.disk_image(self.context.sticky(self.name(role), self.account.image(wanted), asked))

    def boot_disk(self, image: MachineImage) -> dict[str, object]:
        """Its boot disk."""
        located = self.located
        return {
            "image": image["id"],
            "size": max(math.ceil(located.spec.disk), image["gb"]),
            "type": boot_disk_type(located.machine.name),
            "labels": {key: text for key, text in self.project.labels(located).items() if key.startswith("gpupool-")},
        }

    def local_ssds(self) -> list[dict[str, object]]:
        """Its local SSDs."""
        if self.terms.local_ssds:
            return [{"interface": interface, "size": gb} for interface, gb in self.terms.local_ssds]
        return [{"interface": "NVME"}] * (self.located.machine.local_disk_gb // SSD_GB)

    def accelerators(self) -> list[dict[str, object]]:
        """The GPUs that are asked for apart from its type of machine."""
        machine = self.located.machine
        is_attached = has_attached_gpus(machine.name) and machine.accelerator
        return [{"type": machine.accelerator, "count": int(machine.gpus)}] if is_attached else []

    def scheduling(self) -> dict[str, object]:
        """Its kind of capacity, and how it ends."""
        capacity = self.located.location.capacity
        scheduling: dict[str, object] = {
            # Only a machine with no GPU can be moved, and a head's type must be.
            "on_host_maintenance": "MIGRATE" if self.located.is_head else "TERMINATE",
            "automatic_restart": capacity not in PROVISIONING_MODELS,
            "max_run_duration": {"seconds": math.ceil(self.run_limit)},
            "instance_termination_action": "DELETE",
        }
        if capacity in PROVISIONING_MODELS:
            scheduling["provisioning_model"] = PROVISIONING_MODELS[capacity]
        if capacity == "spot":
            scheduling["preemptible"] = True
            scheduling["preemption_notice_duration"] = {"seconds": SPOT_NOTICE_SECONDS}
        if self.terms.bound:
            scheduling["provisioning_model"] = "RESERVATION_BOUND"
        return scheduling

    @property
    def takes_placement_policy(self) -> bool:
        """Whether the stack puts its nodes close together. A reservation says where they stand by itself."""
        located = self.located
        return located.clustered and not (self.reservation or located.machine.name.startswith(("n1-", "e2-")))

    def declare_placement_policy(self, role: str, name: str) -> gcp.compute.ResourcePolicy:
        """Declare a compact placement policy."""
        return gcp.compute.ResourcePolicy(
            self.name(role),
            name=name,
            region=self.located.location.region,
            group_placement_policy={"collocation": "COLLOCATED"},
            description=self.project.description(self.located),
            opts=self.project.options(),
        )

    def watch(self) -> Watch:
        """The settings of its nodes' watchdog."""
        return self.context.watch(self.located, self.run_limit, self.terms.ends if self.terms.bound else None)

    def container_grants(self, email: pulumi.Input[str]) -> list[pulumi.Resource]:
        """Let the group's own service account pull from its container's repository, where the user may grant that."""
        repository = self.located.repository
        # `down` would take away a grant that the user had made to an account of their own.
        if not repository or self.located.spec.service_account:
            return []
        if not self.account.containers.may_grant(repository):
            pulumi.log.warn(
                f"gpupool: You cannot grant pool {self.located.pool.name} access to the repository {repository.name} "
                f"of {repository.owner}. Unless that is public, its owner must give the pool {PULL_ROLE}."
            )
            return []
        grant = gcp.artifactregistry.RepositoryIamMember(
            self.name("container-grant"),
            project=repository.owner,
            location=repository.region,
            repository=repository.name,
            role=PULL_ROLE,
            member=pulumi.Output.concat("serviceAccount:", email),
            opts=self.project.options(),
        )
        return [grant]
