"""Removes the folder of a node on a machine that stays on, when Pulumi deletes its resource."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping

from gpupool.catalog.kinds import HOSTS, LOCAL
from gpupool.clouds.provider import provider_for
from gpupool.node.host.environments.indexes import is_on

log = logging.getLogger(__name__)

FORCE = "GPUPOOL_FORCE"
"""Set for the engine when the user has agreed to give up nodes that go: by `--force`, or by hand for plain `pulumi`."""
STAYS_ON = " stays on "
"""In the remark about a host that was let go."""


def is_forced() -> bool:
    """Whether this run of the engine has that consent."""
    return is_on(os.environ.get(FORCE))


def retire(props: Mapping[str, object]) -> None:
    """End what runs from a node's folder, and remove it. `props` are those that the state has for the folder."""
    # Only a cluster's folder has its kind in the state. The others tell theirs by where they are.
    kind = str(props.get("kind") or (HOSTS if props.get("host") else LOCAL))
    log.info("Removing the node at %s on %s", props["root"], props.get("host") or "this machine")
    provider_for(kind).retire(props)
