"""Proves that a node sees the first node's folder itself, and not another of the same name."""

from __future__ import annotations

import logging
import os
import secrets
import time
from pathlib import Path

from gpupool.node.host.sharing import mount_table
from gpupool.protocol.sharing import Probe
from gpupool.util.files import DRAFT, write_whole

log = logging.getLogger(__name__)

LAG_SECONDS = 3.0
"""How long a network file system gets to show a new file."""

_NETWORK_TYPES = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "wekafs", "panfs", "virtiofs", "fuse.")


def write_probe(folder: Path) -> Probe:
    """Put a file with a fresh secret in `folder`."""
    # No node can have cached the absence of a new name, and no copy of a job's files takes a draft.
    probe = Probe(str(folder / f"{DRAFT}{secrets.token_hex(8)}"), secrets.token_hex(16))
    write_whole(Path(probe.path), [probe.secret.encode()])
    return probe


def sees(probe: Probe) -> bool:
    """Whether this node finds the secret, in a folder that it may write."""
    path = Path(probe.path)
    deadline = time.monotonic() + LAG_SECONDS
    while True:
        try:
            _refresh_parents(path)
            return path.read_bytes() == probe.secret.encode() and os.access(path.parent, os.W_OK)
        except OSError as error:
            may_lag = isinstance(error, FileNotFoundError) and mount_table.type_at(path).startswith(_NETWORK_TYPES)
            if not may_lag or time.monotonic() > deadline:
                log.info("This node does not see the first node's folder: %s", error)
                return False
        time.sleep(0.1)


def _refresh_parents(path: Path) -> None:
    """Open each folder on the way, which makes NFS forget the names that it has cached as absent from it."""
    for folder in reversed(path.parents):
        if os.access(folder, os.R_OK):
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
