"""What a service does on its node. A service is a job that does not keep its pool busy, such as Dask or Jupyter."""

import json
import os
from pathlib import Path

from gpupool.util.log import ignoring

ANNOUNCEMENT = "gpupool-service "


def announce(**ports: int) -> None:
    """Tell the client, through the job's log, which ports the service listens on."""
    print(f"\n{ANNOUNCEMENT}{json.dumps(ports)}", flush=True)


def count_as_use() -> None:
    """Keep the pool from going idle, since someone is using the service."""
    with ignoring("renewing the lease", OSError):
        Path(os.environ["GPUPOOL_LEASE_FILE"]).touch()
