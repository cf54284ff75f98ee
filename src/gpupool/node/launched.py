"""The agent of a node that a head has launched. No client reaches it, and it ends when its head stays away."""

from __future__ import annotations

import logging
import os
import shutil
import time
from pathlib import Path
from typing import NoReturn

from gpupool.node.agent import Agent, serve
from gpupool.node.bootstrap import short_folder, socket_path
from gpupool.node.retire import CACHE_LINK
from gpupool.protocol.codec import encode, read_stored
from gpupool.protocol.nodes import JOINED, MemberInfo, NodeSettings
from gpupool.protocol.wire import LAUNCH_PROTOCOL
from gpupool.util.files import write_json

log = logging.getLogger(__name__)

# Longer than a network disk takes to show the head a new file.
FIRST_CONTACT_SECONDS = 120


class LaunchedAgent(Agent):
    """A worker only. SIGTERM is its notice: it ends once its jobs have saved."""

    def __init__(self, root: Path, socket_path: str) -> None:
        super().__init__(root, socket_path)
        self._started = time.monotonic()

    def start(self) -> None:
        """Listen, and say where in a file that the head looks for."""
        worker, settings = self.worker, self.worker.settings
        self.server.listen_to_peers(settings)
        info = MemberInfo(
            name=worker.name,
            id=self.root.name,
            host=settings.host,
            port=self.server.port,
            slots=worker.slots,
            real_gpus=len(worker.share.devices),
            usd_per_hour=settings.usd_per_hour,
            launch_protocol=LAUNCH_PROTOCOL,
        )
        write_json(self.root / JOINED, encode(info))

    def on_sigterm(self) -> None:
        """Take no more work, and have the jobs stopped."""
        self.worker.take_notice()
        if not self.worker.parts:
            self.quit.set()

    def do_chores(self) -> None:
        """Tidy up, and end if there is nothing more to wait for."""
        worker = self.worker
        worker.starter.tidy()
        worker.workdirs.tidy()
        if not worker.parts and (worker.leaving or self._is_headless()):
            log.info("This node %s.", worker.leaving.message if worker.leaving else "ends, since it has no head")
            self.quit.set()

    def _is_headless(self) -> bool:
        head, heard = self.worker.settings.head, self.server.last_pinged
        due = heard + head.patience if head and heard else self._started + FIRST_CONTACT_SECONDS
        return time.monotonic() > due and not self.server.live_heads()

    def finish(self) -> None:
        """Remove what it has on the machine's own disks, which nobody else could."""
        super().finish()
        shutil.rmtree(os.path.realpath(self.root / CACHE_LINK), ignore_errors=True)


def settings_of(root: Path) -> NodeSettings:
    """The settings that the head has left in a node's folder."""
    settings = read_stored(NodeSettings, root / "settings.json")
    if settings is None:
        raise SystemExit(f"This machine does not see {root}. Put the pool's `folder` on a disk that all nodes share.")
    return settings


def run(root: Path, settings: NodeSettings) -> NoReturn:
    """Be a node's agent, with the settings that its allocator has completed on the machine itself."""
    os.chdir(root)
    if settings.is_on_cluster:
        # torch runs code from this folder. Its own choice is one in /tmp that another user could make first.
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{short_folder()}/torchinductor")
    write_json(root / "settings.json", encode(settings))
    serve(root, socket_path(str(root)), LaunchedAgent)
