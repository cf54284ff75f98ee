"""Gives a job's folders paths that do not depend on the attempt or the node, since checkpoints record paths.

While a part runs, its output and working folders are moved to `runs/JOB.NODE_RANK/`. That lies beside the nodes' own
folders, so it is the same on all hosts whose logins have the same home. `run.json` there says where each goes back to.
"""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path

from gpupool.node.retire import RUN_FILE, RUNS, runs_of
from gpupool.util.files import read_cache, write_whole
from gpupool.util.log import ignoring

_RUN_FORMAT = 1


def _runs_folder(root: Path) -> Path:
    is_usable = os.access(root.parent, os.W_OK) and root.parent.stat().st_dev == root.stat().st_dev
    return (root.parent if is_usable else root) / RUNS


class StablePaths:
    """One part's folder in `runs/`. `homes` has the folders to move there, by the names that they get."""

    def __init__(self, root: Path, job: str, node_rank: int, homes: dict[str, Path]) -> None:
        self.path = _runs_folder(root) / f"{job}.{node_rank}"
        self._root = root
        self._homes = homes
        self._id = os.urandom(8).hex()

    def __enter__(self) -> StablePaths:
        self.path.parent.mkdir(0o700, exist_ok=True)
        # Where nodes share a disk, a lost node's attempt may still lie there. That node finds it when it comes back.
        try:
            self.path.mkdir()
        except FileExistsError:
            with ignoring("moving an earlier attempt's folders aside", FileNotFoundError):
                self.path.rename(f"{self.path}~{os.urandom(4).hex()}")
            self.path.mkdir()
        homes = {name: str(home) for name, home in self._homes.items()}
        run = {"format": _RUN_FORMAT, "id": self._id, "node": str(self._root), "homes": homes}
        write_whole(self.path / RUN_FILE, [json.dumps(run).encode()], durable=True)
        for name, home in self._homes.items():
            shutil.move(home, self.path / name)
        return self

    @property
    def is_taken_over(self) -> bool:
        """Whether a later attempt has its path by now."""
        return not self._is_own(self.path)

    def _is_own(self, run: Path) -> bool:
        return read_cache(run / RUN_FILE, dict[str, object]()).get("id") == self._id

    def __exit__(self, *_: object) -> None:
        for run in filter(self._is_own, self.path.parent.glob(f"{self.path.name}*")):
            _move_back(run)


def _move_back(run: Path) -> None:
    for name, home in json.loads((run / RUN_FILE).read_bytes())["homes"].items():
        if (run / name).exists():
            # A reader may have made an empty one.
            if os.path.lexists(home):
                with ignoring("making way for a job's folder", OSError):
                    os.rmdir(home)
            Path(home).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(run / name, home)
    shutil.rmtree(run, ignore_errors=True)


def move_all_back(root: Path) -> None:
    """Bring back the folders of the parts that a node was running when its agent died."""
    for run in runs_of(str(root)):
        with ignoring(f"moving {run} back", OSError):
            _move_back(Path(run))
