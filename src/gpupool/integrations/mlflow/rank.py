"""MLflow's part in starting a rank."""

from __future__ import annotations

import os
from pathlib import Path

from gpupool.integrations.mlflow.store import IN_OUTPUT, own_store


def before_rank(output: Path, rank: int) -> None:
    """Point the rank at a store of its own, if the job tracks in its output folder."""
    if IN_OUTPUT in os.environ:
        os.environ["MLFLOW_TRACKING_URI"] = own_store(output, rank)
