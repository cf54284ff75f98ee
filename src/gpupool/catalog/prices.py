"""Regional and spot prices, from gpuhunt. They are shown, and never steer placement.

Run as a module, this refreshes the cache.
"""

from __future__ import annotations

import functools
import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpupool.catalog.kinds import CLOUDS, cloud_of
from gpupool.catalog.machine import Machine
from gpupool.catalog.regions import region_of_zone
from gpupool.util.files import modified
from gpupool.util.home import home, write_private

if TYPE_CHECKING:
    import gpuhunt

log = logging.getLogger(__name__)

REFRESH_SECONDS = 86400
STALE_SECONDS = 14 * 86400
FORMAT = 1


@dataclass(frozen=True)
class Price:
    """What a machine costs an hour. None is unknown."""

    usd: float | None
    estimate: bool = False
    """It is another region's."""


def _key(cloud: str, machine_type: str, card: str | None, gpus: float, region: str, spot: bool) -> str:
    attached = ""
    if machine_type.startswith(cloud_of(cloud).attached_gpu_types):
        attached = f"+{gpus:g}x{(card or '').lower()}"
    return f"{cloud} {machine_type}{attached} {region} {'spot' if spot else 'on-demand'}"


@functools.lru_cache(1)
def _cached(path: str, _version: float) -> dict[str, float]:
    try:
        with open(path) as file:
            stored = json.load(file)
        if stored["format"] == FORMAT and time.time() - stored["at"] < STALE_SECONDS:
            return stored["prices"]
    except FileNotFoundError:
        pass
    except (OSError, ValueError, KeyError, TypeError) as error:
        log.info("Using list prices, since %s cannot be read: %r", path, error)
    return {}


def current_price(machine: Machine, region: str, spot: bool = False) -> Price:
    """A machine's price in a region: the cached one, or else for on-demand the catalog's list price."""
    key = _key(machine.cloud, machine.name, machine.gpu, machine.gpus, region, spot)
    path = str(home() / "prices.json")
    if usd := _cached(path, modified(path)).get(key):
        return Price(usd)
    if spot or machine.usd_per_hour is None:
        return Price(None)
    return Price(machine.usd_per_hour, estimate=region != machine.price_region)


def refresh_in_background() -> None:
    """Start a refresh of the prices, at most once a day whether or not it works. The next plan shows the result."""
    stamp = home() / "prices.tried"
    if os.environ.get("GPUPOOL_PRICES") == "offline":
        return
    if time.time() - modified(stamp) > REFRESH_SECONDS:
        log.info("Refreshing the prices in the background")
        stamp.touch()
        null = subprocess.DEVNULL
        command = [sys.executable, "-m", "gpupool.catalog.prices"]
        subprocess.Popen(command, stdin=null, stdout=null, stderr=null, start_new_session=True)


def _store(offers: Iterable[gpuhunt.CatalogItem]) -> None:
    prices: dict[str, float] = {}
    for offer in offers:
        region = region_of_zone(offer.provider, offer.location) or offer.location
        key = _key(offer.provider, offer.instance_name, offer.gpu_name, offer.gpu_count, region, offer.spot)
        # Of a region's zones, the dearest.
        prices[key] = max(offer.price, prices.get(key, 0))
    write_private(home() / "prices.json", json.dumps({"format": FORMAT, "at": time.time(), "prices": prices}))


if __name__ == "__main__":
    import gpuhunt

    _store(gpuhunt.query(provider=list(CLOUDS), min_gpu_count=1))
