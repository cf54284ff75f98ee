"""An MLflow file store that travels in a job's output folder.

MLflow's file store is not safe for several writers, so each rank writes to its own, and they are merged at home.
"""

from __future__ import annotations

import json
import re
import shutil
from pathlib import Path

from gpupool.util.files import listing, write_whole

STORE = "mlruns"
BY_RANK = "mlruns-by-rank"
IN_OUTPUT = "GPUPOOL_MLFLOW_STORE"
"""The variable that is set for a job which has such a store."""


def own_store(output: Path, rank: int) -> str:
    """The URI of a rank's store, which starts as a copy of the job's. A retry goes on with it."""
    own = output / BY_RANK / str(rank)
    for name in listing(output / STORE, f"{STORE}/"):
        if not (own / name).exists():
            (own / name).parent.mkdir(parents=True, exist_ok=True)
            write_whole(own / name, [(output / name).read_bytes()], 0o644)
    return _relocate(own)


def merge(output: Path) -> None:
    """Make one store of the ranks' own. A metric gets every rank's values, and of other files the lowest counts."""
    metrics: dict[str, list[bytes]] = {}
    for own in sorted((output / BY_RANK).glob("[0-9]*"), key=lambda own: int(own.name), reverse=True):
        for name in listing(own):
            (output / name).parent.mkdir(parents=True, exist_ok=True)
            if re.match(rf"{STORE}/[^/]+/(models/)?[^/]+/metrics/", name):
                metrics.setdefault(name, []).insert(0, (own / name).read_bytes())
            else:
                (own / name).replace(output / name)
    for name, values in metrics.items():
        write_whole(output / name, values, 0o644)
    shutil.rmtree(output / BY_RANK, ignore_errors=True)
    _relocate(output)


def _relocate(output: Path) -> str:
    """Point a store, which records where its artifacts lie, at where it is now. Returns its URI."""
    store = (output / STORE).absolute()
    for meta in store.rglob("meta.yaml"):
        before = meta.read_text("utf-8")
        after = re.sub(
            rf"(?m)^(artifact_(?:uri|location): +)\"?\S*/{STORE}(/[^\s\"]*)\"?$",
            lambda match: match[1] + json.dumps(store.as_uri() + match[2]),
            before,
        )
        # Empty folders do not travel, and MLflow does not see a run that lacks one.
        for name in ("artifacts", "metrics", "params") if "artifact_uri:" in before else ():
            (meta.parent / name).mkdir(exist_ok=True)
        if after != before:
            write_whole(meta, [after.encode()], 0o644)
    return store.as_uri()
