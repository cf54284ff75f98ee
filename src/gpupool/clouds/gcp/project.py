"""What a stack has once in a GCP project: its provider, network and bucket, and each pool's way in and out."""

from __future__ import annotations

import hashlib
import json
import math
from typing import Any

import pulumi
import pulumi_gcp as gcp

from gpupool.clouds.context import Context, Placed
from gpupool.clouds.contract import name_part
from gpupool.names import label, label_value
from gpupool.units import NEVER

STORAGE_ROLE = "roles/storage.objectUser"
# The largest that GCP allows. At its default of 1460, TCP between nodes falls well short of the card's speed.
MTU = 8896


class Project:
    def __init__(self, context: Context, name: str) -> None:
        self.context, self.name = context, name
        self.prefix = f"gp-{context.id}"
        self._networks: dict[str, tuple[Any, Any]] = {}
        self.provider = gcp.Provider(
            self._name("provider"),
            project=name,
            opts=pulumi.ResourceOptions(parent=context.parent, depends_on=context.memories),
        )

    def options(self, **more: Any) -> pulumi.ResourceOptions:
        """Physical names are fixed, so a replacement has to free its name first."""
        return pulumi.ResourceOptions(
            parent=self.context.parent, provider=self.provider, delete_before_replace=True, **more
        )

    def _name(self, role: str) -> str:
        return self.context.name_of(f"gcp.{name_part(self.name)}.{role}")

    def labels(self, placed: Placed | None = None) -> dict[str, str]:
        return {label(key.replace("_", "-"), 63): label_value(text) for key, text in self.context.tags(placed).items()}

    def description(self, placed: Placed | None = None) -> str:
        """Only gpupool's own tags, which never change: a new description would replace a network."""
        return json.dumps({key: text for key, text in self.context.tags(placed).items() if key.startswith("gpupool-")})

    def network(self, region: str) -> tuple[Any, Any]:
        """One for each region, so that address ranges never have to be shared out."""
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
            self._networks[region] = network.self_link, subnet.self_link
        return self._networks[region]

    def firewalls(self, placed: Placed, network: pulumi.Input[str], tag: str) -> list[pulumi.Resource]:
        rules = {
            "ssh": {"allows": [{"protocol": "tcp", "ports": ["22"]}], "source_ranges": placed.spec.ssh_from},
            "inside": {"allows": [{"protocol": "all"}], "source_tags": [tag]},
        }
        return [
            gcp.compute.Firewall(
                self.context.name_of(f"firewall-{role}", placed),
                name=f"{tag}-{role}",
                network=network,
                target_tags=[tag],
                description=self.description(placed),
                **rule,
                # The provider would try to move it in place, which GCP does not do.
                opts=self.options(replace_on_changes=["network"]),
            )
            for role, rule in rules.items()
        ]

    def bucket(self, region: str) -> Any:
        """`pulumi destroy` leaves it, and only the objects that were fetched, which have a custom time, expire."""
        expiry = self.context.placement.spec.storage_expiry
        days = [] if expiry == NEVER else [math.ceil(expiry / 86400)]
        return gcp.storage.Bucket(
            self.context.name_of("gcp.bucket"),
            name=f"gpupool-{self.context.id}",
            location=region.upper(),
            uniform_bucket_level_access=True,
            public_access_prevention="enforced",
            lifecycle_rules=[
                {"action": {"type": "Delete"}, "condition": {"days_since_custom_time": each}} for each in days
            ],
            # By default every checkpoint that is overwritten would bill for seven more days.
            soft_delete_policy={"retention_duration_seconds": 0},
            labels=self.labels(),
            opts=self.options(retain_on_delete=True),
        )

    def service_account(
        self, placed: Placed, buckets: dict[str, pulumi.Input[str]]
    ) -> tuple[pulumi.Input[str], list[pulumi.Resource]]:
        """Its email, and its grants on `buckets`."""
        email: pulumi.Input[str] = (
            placed.spec.service_account
            or gcp.serviceaccount.Account(
                self.context.name_of("account", placed),
                account_id=f"{self.prefix}-{hashlib.sha256(placed.label.encode()).hexdigest()[:8]}",
                description=self.description(placed),
                # A refresh drops an account that IAM does not show yet, and the next update then meets it again.
                create_ignore_already_exists=True,
                opts=self.options(ignore_changes=["createIgnoreAlreadyExists"]),
            ).email
        )
        return email, [
            gcp.storage.BucketIAMMember(
                self.context.name_of(f"grant.{name_part(role)}", placed),
                bucket=bucket,
                role=STORAGE_ROLE,
                member=pulumi.Output.concat("serviceAccount:", email),
                opts=self.options(),
            )
            for role, bucket in buckets.items()
        ]
