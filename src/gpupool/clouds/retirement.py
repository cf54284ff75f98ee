"""Removes the folder of a node on a machine that stays on, when Pulumi deletes its resource."""

from __future__ import annotations

import logging
from collections.abc import Mapping

from gpupool.catalog.kinds import HOSTS, LOCAL
from gpupool.clouds.provider import provider_for

log = logging.getLogger(__name__)

LET_HOSTS_GO = "GPUPOOL_LET_HOSTS_GO"
"""Set for the engine when the user has agreed to drop hosts that cannot be reached."""
STAYS_ON = " stays on "
"""In the remark about a host that was let go."""


def retire(props: Mapping[str, object]) -> None:
    """End what runs from a node's folder, and remove it. `props` are those that the state has for the folder."""
    # The state does not say which kind of pool a folder belongs to, only where it is.
    kind = HOSTS if props.get("host") else LOCAL
    log.info("Removing the node at %s on %s", props["root"], props.get("host") or "this machine")
    provider_for(kind).retire(props)
