"""The type and the logical names of a cluster's Pulumi resources. They are in stored state: keep them."""

from __future__ import annotations

from urllib.parse import quote

CLUSTER_TYPE = "gpupool:index:Cluster"


def name_part(text: str) -> str:
    """`text` as one part of a resource's logical name. Dots separate the parts."""
    return quote(text, safe="").replace(".", "%2E")


def group_name(pool: str, region: str | None) -> str:
    """What the logical names of a group's resources share. Failover reads it back."""
    return f"pool.{name_part(pool)}.{region or 'all'}"
