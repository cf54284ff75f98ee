"""The volumes of a plan: where each lives, its price, and what to know of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpupool.catalog.kinds import cloud_of_bucket
from gpupool.placement import Placement
from gpupool.placement.volumes import keeping_pool, reach_warnings
from gpupool.protocol.inventory import Volume
from gpupool.spec.pool import split_address
from gpupool.stack.kept_volumes import where
from gpupool.stack.plan_data import PoolData, VolumeData


@dataclass(frozen=True)
class PlannedVolumes:
    """What a plan knows of its volumes beyond the definition."""

    volumes: Mapping[str, Volume] = field(default_factory=dict)
    stood_in_for: Mapping[str, str] = field(default_factory=dict)
    """In a rehearsal, the real place of each volume that has one of the user's own."""
    before: Mapping[str, Volume] = field(default_factory=dict)
    """Those of the stack as it runs now."""

    def to_data(self, placement: Placement, pools: list[PoolData]) -> list[VolumeData]:
        """Each volume as plain data. `pools` say where the nodes go."""
        keeper = keeping_pool(placement).spec
        hosts = [keeper.login] if keeper.login else keeper.hosts
        first_host = split_address(hosts[0])[1] if hosts else None
        described: list[VolumeData] = []
        for name, volume in self.volumes.items():
            cloud = cloud_of_bucket(volume.url)
            price, estimate = cloud.storage_price(volume.region) if cloud else (0, False)
            described.append(
                {
                    "name": name,
                    "url": volume.url,
                    "region": volume.region,
                    "kept_on": volume.kept_on,
                    "where": where(volume, first_host),
                    "usd_per_gb_month": price,
                    "estimate": estimate,
                    "notes": [*self._moves(name), *_distances(volume, pools)],
                    "warnings": reach_warnings(placement, name),
                }
            )
        return described

    def _moves(self, name: str) -> list[str]:
        if name in self.stood_in_for:
            return [f"The rehearsal uses this folder, and leaves {self.stood_in_for[name]} alone."]
        if name in self.before and self.before[name].url != self.volumes[name].url:
            return [f"Until now it is {self.before[name].url}. The files there stay, and are not copied."]
        return []


def _distances(volume: Volume, pools: list[PoolData]) -> list[str]:
    """A sentence for each pool on a bucket's cloud that has nodes outside its region."""
    cloud = cloud_of_bucket(volume.url)
    if not (cloud and volume.region):
        return []
    notes = []
    for pool in pools:
        regions = sorted({group["region"] for group in pool["groups"]} - {volume.region})
        if pool["cloud"] == cloud.name and regions:
            notes.append(f"Pool {pool['name']} has nodes in {', '.join(regions)}: traffic between regions is billed.")
    return notes
