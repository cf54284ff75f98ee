"""Creates a conda environment. It runs as a script, with py-rattler, given a prefix and a recipe."""

import asyncio
import json
import os
import sys
from typing import Any

import rattler


async def create(prefix: str, recipe: dict[str, Any]) -> None:
    # The solver picks GPU builds where it is told of a driver, and CPU builds where it is not.
    virtual = [each.into_generic() for each in rattler.VirtualPackage.detect()]
    virtual = [each for each in virtual if each.name.normalized != "__cuda"]
    if recipe["cuda"]:
        version = rattler.Version(recipe["cuda"])
        virtual.append(rattler.GenericVirtualPackage(rattler.PackageName("__cuda"), version, "0"))  # type: ignore[arg-type]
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
