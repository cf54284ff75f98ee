"""JupyterLab, as it runs on a node."""

import json
import os
import subprocess
import sys
import time
import urllib.request
from typing import Any

from gpupool.integrations.service import announce, count_as_use
from gpupool.util.hardware import free_port
from gpupool.util.log import ignoring

_OPTIONS = [
    *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--ServerApp.port_retries=0", "--log-level=WARN"),
    *("--LabApp.news_url=", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"),
]


def jupyter() -> None:
    """Run JupyterLab, with the token in JUPYTER_TOKEN. Its activity counts as use of the pool."""
    port = free_port()
    server = subprocess.Popen([sys.executable, "-m", "jupyterlab", f"--port={port}", *_OPTIONS])
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.addheaders = [("Authorization", f"token {os.environ['JUPYTER_TOKEN']}")]

    def get(path: str) -> Any:
        return json.load(opener.open(f"http://127.0.0.1:{port}/api/{path}?no_track_activity=1", timeout=30))

    last = None
    while server.poll() is None:
        with ignoring("asking JupyterLab for its activity", OSError):
            activity = get("status")["last_activity"]
            if last is None:
                announce(jupyter=port)
            if activity != last or any(kernel["execution_state"] == "busy" for kernel in get("kernels")):
                count_as_use()
            last = activity
        time.sleep(0.2 if last is None else 2)
    if server.returncode:
        raise RuntimeError("JupyterLab ended. Is jupyterlab installed in the pool's environment?")
