"""What a pool that sizes itself has on GCP beside its head: all that its nodes stand in, and the head's rights."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping

import pulumi
import pulumi_gcp as gcp

from gpupool.clouds.account import MachineImage
from gpupool.clouds.boot_disk import boot_disk_of
from gpupool.clouds.context import Fields
from gpupool.clouds.gcp.account import GceInstance, split_name
from gpupool.clouds.gcp.grants import Grant
from gpupool.clouds.gcp.machines import METADATA, RESERVATION_KEY, SELF_ROLE, GcpMachines
from gpupool.clouds.gcp.project import short_digest
from gpupool.clouds.gcp.sweeping import last
from gpupool.clouds.ranges import LaunchedNodes, describe_scaling, describe_template

HEAD_ROLE = "gpupoolHead1"
"""One for all stacks, and never deleted: a project holds 300 custom roles, and deleted ones count for weeks."""
_HEAD_PERMISSIONS = [
    *(f"compute.instances.{each}" for each in ("create", "delete", "list", "setLabels", "setMetadata")),
    *(f"compute.instances.{each}" for each in ("setServiceAccount", "setTags")),
    *("compute.disks.create", "compute.disks.setLabels", "compute.images.useReadOnly"),
    *("compute.subnetworks.use", "compute.subnetworks.useExternalIp"),
    *("compute.resourcePolicies.use", "compute.zoneOperations.get"),
]
_SECRET_ROLES = ("secretAccessor", "secretVersionManager")


def _named(kind: str, prefix: str) -> str:
    """A condition for the instances or disks whose names start so."""
    return f'resource.name.extract("/{kind}/{{name}}").startsWith("{prefix}")'


def _in_camel_case(settings: Mapping[str, object]) -> dict[str, object]:
    return {re.sub("_(.)", lambda match: match[1].upper(), key): value for key, value in settings.items()}


class GcpRange:
    """Declares it for one pool. `head` has the settings of that pool's head."""

    def __init__(self, head: GcpMachines, backstop: float) -> None:
        self.for_head: list[pulumi.Resource] = []
        """What the head's instance depends on."""
        self._head = head
        self._project = head.project
        self._nodes = [GcpMachines(head.context, each, head.project, backstop) for each in head.located.launches]
        # No other name of the stack's goes on with a digit, so the grants for these names cover no other instance.
        self._prefix = f"{head.project.prefix}-0{short_digest(head.located.label)}-"
        self._images: dict[str, MachineImage] = {}
        self._policies: dict[str, gcp.compute.ResourcePolicy] = {}

    def declare(
        self,
        access: dict[str, Grant],
        head_email: pulumi.Input[str],
        firewalls: list[pulumi.Resource],
        existing: Mapping[str, GceInstance],
    ) -> Fields:
        """Declare all of it, and return the pool's `Scaling`. `access` is that of its nodes to buckets."""
        head, first = self._head, self._nodes[0]
        email, grants = self._project.service_account(first.located, access)
        grants += first.container_grants(email)
        grants.append(self._on_project("self-delete", email, SELF_ROLE, _named("instances", self._prefix)))
        templates = [self._template(each, email) for each in self._nodes]
        self._keep_what_is_in_use(existing)
        network = [] if head.located.spec.subnet else self._project.network(head.located.location.region)
        launched = LaunchedNodes(head.context, head.located, [*grants, *firewalls, *network, *self._policies.values()])
        secret = self._secret(head_email)
        self.for_head += [launched, *self._rights_to_launch(head_email, email, launched)]
        details = {"project": self._project.name, "name_prefix": self._prefix}
        return describe_scaling(head.context, head.located, templates, secret, details)

    def _on_project(
        self, part: str, email: pulumi.Input[str], role: str, condition: str, after: LaunchedNodes | None = None
    ) -> pulumi.Resource:
        return gcp.projects.IAMMember(
            self._head.name(f"project-grant.{part}"),
            project=self._project.name,
            role=role,
            member=pulumi.Output.concat("serviceAccount:", email),
            condition={"title": f"{self._prefix}{part}", "expression": condition},
            opts=self._project.options(depends_on=[after] if after else []),
        )

    def _rights_to_launch(
        self, head_email: pulumi.Input[str], node_email: pulumi.Input[str], launched: LaunchedNodes
    ) -> list[pulumi.Resource]:
        """Let the head make and delete instances and disks with the pool's names, under the nodes' account."""
        head, project = self._head, self._project
        if not pulumi.runtime.is_dry_run():
            head.account.ensure_role(HEAD_ROLE, "gpupool: the head of a pool", _HEAD_PERMISSIONS)
        others = " && ".join(f'resource.type != "compute.googleapis.com/{kind}"' for kind in ("Instance", "Disk"))
        condition = f"({others}) || {_named('instances', self._prefix)} || {_named('disks', self._prefix)}"
        member = pulumi.Output.concat("serviceAccount:", head_email)
        rights = [
            self._on_project("launch", head_email, f"projects/{project.name}/roles/{HEAD_ROLE}", condition, launched),
            gcp.serviceaccount.IAMMember(
                head.name("head-acts-as-nodes"),
                service_account_id=pulumi.Output.from_input(node_email).apply(_account_path),
                role="roles/iam.serviceAccountUser",
                member=member,
                opts=project.options(),
            ),
        ]
        owner, subnet = split_name(head.located.spec.subnet or "", project.name)
        if owner != project.name:
            shared = gcp.compute.SubnetworkIAMMember(
                head.name("head-uses-subnet"),
                project=owner,
                region=head.located.location.region,
                subnetwork=subnet,
                role="roles/compute.networkUser",
                member=member,
                opts=project.options(),
            )
            rights.append(shared)
        return rights

    def _secret(self, head_email: pulumi.Input[str]) -> pulumi.Output[str]:
        head = self._head
        # Its label names the account, so that it is made after that and deleted before it.
        reader = pulumi.Output.from_input(head_email).apply(lambda email: email.partition("@")[0])
        secret = gcp.secretmanager.Secret(
            head.name("secret"),
            secret_id=head.tag,
            replication={"auto": {}},
            labels={**self._project.labels(head.located), "gpupool-reader": reader},
            opts=self._project.options(),
        )
        for role in _SECRET_ROLES:
            grant = gcp.secretmanager.SecretIamMember(
                head.name(f"secret-grant.{role}"),
                secret_id=secret.id,
                role=f"roles/secretmanager.{role}",
                member=pulumi.Output.concat("serviceAccount:", head_email),
                opts=self._project.options(),
            )
            self.for_head.append(grant)
        return secret.id

    def _policy(self, zone: str) -> gcp.compute.ResourcePolicy:
        """A compact placement policy holds the instances of one zone."""
        if zone not in self._policies:
            self._policies[zone] = self._head.declare_placement_policy(f"launch-policy.{zone}", self._prefix + zone)
        return self._policies[zone]

    def _keep_what_is_in_use(self, existing: Mapping[str, GceInstance]) -> None:
        """Declare what the nodes of an earlier definition stand in. They leave only once they have no job."""
        for each in existing.values():
            if self._prefix + each.zone in each.policies and each.zone[:-2] == self._head.located.location.region:
                self._policy(each.zone)

    def _disks(self, nodes: GcpMachines) -> list[dict[str, object]]:
        machine = nodes.located.machine.name
        if machine not in self._images:
            self._images[machine] = nodes.image(f"image.{machine}")
        boot = nodes.boot_disk(self._images[machine])
        given = {"sourceImage": boot["image"], "diskSizeGb": str(boot["size"]), "diskType": boot["type"]}
        scratch = {"type": "SCRATCH", "autoDelete": True, "initializeParams": {"diskType": "local-ssd"}}
        return [
            {"boot": True, "autoDelete": True, "initializeParams": {**given, "labels": boot["labels"]}},
            *({**scratch, "interface": each["interface"]} for each in nodes.local_ssds()),
        ]

    def _template(self, nodes: GcpMachines, email: pulumi.Input[str]) -> Fields:
        located = nodes.located
        address = {"type": "ONE_TO_ONE_NAT", "networkTier": "PREMIUM"}
        card = {"subnetwork": nodes.network()[1], "nicType": "GVNIC"}
        properties: dict[str, object] = {
            "machineType": located.machine.name,
            "disks": self._disks(nodes),
            "networkInterfaces": [card if located.spec.private else {**card, "accessConfigs": [address]}],
            "tags": {"items": [nodes.tag]},
            "serviceAccounts": [{"email": email, "scopes": ["https://www.googleapis.com/auth/cloud-platform"]}],
            "scheduling": _in_camel_case(nodes.scheduling()),
            "labels": {**self._project.labels(located), **boot_disk_of(located, {}).tags},
            "metadata": {"items": [{"key": key, "value": value} for key, value in METADATA.items()]},
            "guestAccelerators": [
                {"acceleratorType": each["type"], "acceleratorCount": each["count"]} for each in nodes.accelerators()
            ],
        }
        if located.location.capacity == "flex-start":
            properties["reservationAffinity"] = {"consumeReservationType": "NO_RESERVATION"}
        if nodes.reservation:
            target = {"key": RESERVATION_KEY, "values": [nodes.reservation]}
            properties["reservationAffinity"] = {"consumeReservationType": "SPECIFIC_RESERVATION", **target}
        if nodes.terms.cpu_platform:
            properties["minCpuPlatform"] = nodes.terms.cpu_platform
        if nodes.terms.placement_policy:
            properties["resourcePolicies"] = [last(nodes.terms.placement_policy)]
        placement = self._policy(located.location.zone).name if nodes.takes_placement_policy else None
        request = pulumi.Output.from_input(properties).apply(json.dumps)
        return describe_template(located, request, placement, nodes.watch())


def _account_path(email: str) -> str:
    """A service account's full name. One that Google made has no project in its address."""
    own = re.search(r"@([\w-]+)\.iam\.gserviceaccount\.com$", email)
    return f"projects/{own[1] if own else '-'}/serviceAccounts/{email}"
