"""What a stack has once in a GCP project: its provider, network and bucket, and each pool's way in and out."""

from __future__ import annotations

import hashlib
import json
import math
from typing import Any

import pulumi
import pulumi_gcp as gcp

from gpupool.clouds.context import ClusterContext, LocatedGroup
from gpupool.clouds.gcp.buckets import as_labels
from gpupool.clouds.gcp.grants import Grant
from gpupool.clouds.names import name_part
from gpupool.clouds.tags import HEAD_TAG
from gpupool.util.units import NEVER

# The largest that GCP allows. At its default of 1460, TCP between nodes falls well short of the card's speed.
MTU = 8896


def short_digest(text: str) -> str:
    """What stands for a text in a name that has no room for it."""
    return hashlib.sha256(text.encode()).hexdigest()[:8]


class GcpProject:
    """Declares a stack's resources that belong to a project, under that project's Pulumi provider."""

    def __init__(self, context: ClusterContext, name: str) -> None:
        self.context = context
        self.name = name
        self.prefix = f"gp-{context.id}"
        self._networks: dict[str, tuple[gcp.compute.Network, gcp.compute.Subnetwork]] = {}
        self.provider = gcp.Provider(
            self._name("provider"),
            project=name,
            opts=pulumi.ResourceOptions(parent=context.parent, depends_on=context.prerequisites),
        )

    def options(self, **more: Any) -> pulumi.ResourceOptions:
        """The options of a resource in this project. Names are fixed, so a replacement frees its name first."""
        return pulumi.ResourceOptions(
            parent=self.context.parent, provider=self.provider, delete_before_replace=True, **more
        )

    def _name(self, role: str) -> str:
        return self.context.name_of(f"gcp.{name_part(self.name)}.{role}")

    def labels(self, located: LocatedGroup | None = None) -> dict[str, str]:
        """The tags, in the form that GCP allows for labels."""
        return as_labels(self.context.tags(located))

    def description(self, located: LocatedGroup | None = None, more: dict[str, str] | None = None) -> str:
        """The tags as JSON, for what takes no labels. Only gpupool's own: a new description would replace a network."""
        own = {key: text for key, text in self.context.tags(located).items() if key.startswith("gpupool-")}
        return json.dumps(own | (more or {}))

    def network(self, region: str) -> tuple[gcp.compute.Network, gcp.compute.Subnetwork]:
        """A region's network and subnet. Each region has its own, so no address range is shared out."""
        if region not in self._networks:
            name = f"{self.prefix}-{region}"
            network = gcp.compute.Network(
                self._name(f"{region}.network"),
                name=name,
                auto_create_subnetworks=False,
                mtu=MTU,
                description=self.description(),
                # A network keeps the MTU that it was made with: its nodes would have to stop for another.
                opts=self.options(ignore_changes=["mtu"]),
            )
            subnet = gcp.compute.Subnetwork(
                self._name(f"{region}.subnet"),
                name=name,
                network=network.self_link,
                region=region,
                ip_cidr_range="10.77.0.0/16",
                description=self.description(),
                opts=self.options(),
            )
            self._networks[region] = network, subnet
        return self._networks[region]

    def firewalls(self, located: LocatedGroup, network: pulumi.Input[str], tag: str) -> list[pulumi.Resource]:
        """Declare the rules that let in SSH from outside, and everything inside the group."""
        from_outside = {"allows": [{"protocol": "tcp", "ports": ["22"]}], "source_ranges": located.spec.ssh_from}
        from_inside = {"allows": [{"protocol": "all"}], "source_tags": [tag]}
        return [
            gcp.compute.Firewall(
                self.context.name_of(f"firewall-{role}", located),
                name=f"{tag}-{role}",
                network=network,
                target_tags=[tag],
                description=self.description(located),
                **rule,
                # The provider would try to move it in place, which GCP does not do.
                opts=self.options(replace_on_changes=["network"]),
            )
            for role, rule in [("ssh", from_outside), ("inside", from_inside)]
        ]

    def bucket(self, region: str) -> gcp.storage.Bucket:
        """Declare the stack's bucket. `pulumi destroy` leaves it. Fetched objects have a custom time, and expire."""
        expiry = self.context.placement.spec.storage_expiry
        days = [] if expiry == NEVER else [math.ceil(expiry / 86400)]
        return gcp.storage.Bucket(
            self.context.name_of("gcp.bucket"),
            name=f"gpupool-{self.context.id}",
            location=region.upper(),
            uniform_bucket_level_access=True,
            public_access_prevention="enforced",
            lifecycle_rules=[
                *({"action": {"type": "Delete"}, "condition": {"days_since_custom_time": each}} for each in days),
                # The parts of an upload that a lost node never finished are not listed, and bill all the same.
                {"action": {"type": "AbortIncompleteMultipartUpload"}, "condition": {"age": 1}},
            ],
            # By default every checkpoint that is overwritten would bill for seven more days.
            soft_delete_policy={"retention_duration_seconds": 0},
            labels=self.labels(),
            opts=self.options(retain_on_delete=True),
        )

    def service_account(
        self, located: LocatedGroup, grants: dict[str, Grant]
    ) -> tuple[pulumi.Input[str], list[pulumi.Resource]]:
        """Declare a group's service account, unless it names one. Returns its email, and its grants."""
        part = "head-" if located.is_head else ""
        email: pulumi.Input[str] = (
            located.spec.service_account
            or gcp.serviceaccount.Account(
                self.context.name_of(f"{part}account", located),
                account_id=f"{self.prefix}-{short_digest(located.label + ('.head' if located.is_head else ''))}",
                description=self.description(located, {HEAD_TAG: "true"} if located.is_head else {}),
                # A refresh drops an account that IAM does not show yet, and the next update then meets it again.
                create_ignore_already_exists=True,
                opts=self.options(ignore_changes=["createIgnoreAlreadyExists"]),
            ).email
        )
        return email, [
            gcp.storage.BucketIAMMember(
                self.context.name_of(f"{part}grant.{name_part(key)}", located),
                bucket=grant.bucket,
                role=grant.role,
                condition={"title": "gpupool volume", "expression": grant.condition} if grant.condition else None,
                member=pulumi.Output.concat("serviceAccount:", email),
                opts=self.options(),
            )
            for key, grant in grants.items()
        ]
