"""Commands that need no stack."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from gpupool.cli.common import json_flag, print_json, print_table
from gpupool.cli.parsing import Command
from gpupool.util.units import show_usd

if TYPE_CHECKING:
    from gpupool.catalog.listing import InstanceType


def _cells(machine: InstanceType) -> list[object]:
    price = show_usd(machine["usd_per_hour"])
    return [
        f"{machine['gpus']:g} x {machine['gpu']}",
        machine["gpu_memory_gb"],
        machine["cpus"],
        f"{machine['memory_gb']:g}",
        machine["interconnect"],
        f"~{price}" if machine["estimate"] else price,
        machine["spot_usd_per_hour"] and show_usd(machine["spot_usd_per_hour"]),
        len(machine["regions"]),
        machine["note"] or "",
    ]


@click.command(cls=Command)
@click.argument("gpu", required=False, help="Only this GPU type.")
@click.option("--cloud", help="Only this cloud. Default: all.")
@click.option("--region", help="A region or a city code.")
@click.option("--count", type=int, help="GPUs in one machine.")
@json_flag
def gpus(gpu: str | None, cloud: str | None, region: str | None, count: int | None, as_json: bool) -> None:
    """List GPU machines and their prices."""
    from gpupool.catalog.kinds import CLOUDS
    from gpupool.catalog.listing import list_instance_types
    from gpupool.catalog.prices import refresh_in_background

    refresh_in_background()
    listed = {name: list_instance_types(name, count, gpu, region) for name in ([cloud] if cloud else CLOUDS)}
    if as_json:
        print_json(listed)
        return
    print_table(
        ["CLOUD", "MACHINE", "GPUS", "GB EACH", "VCPUS", "RAM", "INTERCONNECT", "USD/H", "SPOT", "REGIONS", "NOTE"],
        ([name, machine, *_cells(each)] for name, machines in listed.items() for machine, each in machines.items()),
    )
    dates = " and ".join(f"{each.price_date} ({each.title})" for each in CLOUDS.values())
    print(f"\nList prices are of {dates}. ~ marks another region's.")


@click.command(cls=Command)
@click.option("--image", is_flag=True, help="That of an image's file.")
def schema(image: bool) -> None:
    """Print the JSON Schema of a definition, for editors."""
    from gpupool.spec.schema import json_schema

    print_json(json_schema(image))
