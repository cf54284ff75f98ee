"""Creates a conda environment. It runs as a script, with py-rattler, given a prefix and a recipe."""

import asyncio
import json
import os
import sys
from typing import TypedDict

import rattler


class CondaRecipe(TypedDict):
    """What to install. `cuda` is the driver's version, if there is one."""

    channels: list[str]
    dependencies: list[str]
    cuda: str | None


async def create(prefix: str, recipe: CondaRecipe) -> None:
    """Solve the recipe and install it in `prefix`."""
    # The solver picks GPU builds where it is told of a driver, and CPU builds where it is not.
    virtual = [each.into_generic() for each in rattler.VirtualPackage.detect()]
    virtual = [each for each in virtual if each.name.normalized != "__cuda"]
    if recipe["cuda"]:
        version = rattler.Version(recipe["cuda"])
        virtual.append(rattler.GenericVirtualPackage(rattler.PackageName("__cuda"), version, rattler.BuildString("0")))
    channels = [os.path.expandvars(channel) for channel in recipe["channels"]]
    # As in conda, a later channel serves a package when an earlier one has no version that fits.
    priority = rattler.ChannelPriority.Flexible
    records = await rattler.solve(channels, recipe["dependencies"], virtual_packages=virtual, channel_priority=priority)
    await rattler.install(records, prefix, show_progress=False, execute_link_scripts=True)


if __name__ == "__main__":
    try:
        asyncio.run(create(sys.argv[1], json.loads(sys.argv[2])))
        status = 0
    except Exception as error:
        print(error, flush=True)
        status = 1
    # rattler's threads can crash an interpreter that is shutting down.
    os._exit(status)
