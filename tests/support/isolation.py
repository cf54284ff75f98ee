"""Keeps tests and benchmarks off the network and out of the user's own settings."""

import ctypes
import os
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

from tests.provision import TOOLS

CLONE_NEWNET = 0x40000000
USERS_OWN = ("GPUPOOL_", "PULUMI_", "AWS_", "GOOGLE_", "CLOUDSDK_", "MLFLOW_", "DATABRICKS_", "SSH_AUTH_SOCK")
USERS_OWN += ("PIP_", "UV_")


def leave_network():
    """Move this thread, and all that it starts, into a network that has only loopback."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "Cannot make a network namespace: run as root, as `make test` does")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def hear_ctrl_c():
    """Restore SIGINT, which a shell ignores for a background command and so for every process that it starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def use_dead_proxy():
    """Set a proxy that refuses everything, with no exception for loopback, as many companies' machines have."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(http_proxy="http://127.0.0.1:9", https_proxy="http://127.0.0.1:9")
    # For the requests that the tests make themselves. gpupool does not use this opener.
    urllib.request.install_opener(urllib.request.build_opener(urllib.request.ProxyHandler({})))


def signals_folder():
    """The one folder that the client and every SSH host can write."""
    return Path(os.environ["GPUPOOL_SSH_CONFIG"]).parents[1] / "signals"


def use_scratch_settings(folder):
    """Point gpupool and Pulumi at `folder`, and turn off every look-up and report."""
    for name in [name for name in os.environ if name.startswith(USERS_OWN)]:
        del os.environ[name]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    path = [Path(sys.executable).parent, TOOLS / "engine" / "bin", os.environ["PATH"]]
    Path(folder, "ssh").mkdir(parents=True, exist_ok=True)
    Path(folder, "ssh", "config").write_text(f"UserKnownHostsFile {folder}/ssh/known_hosts\n")
    os.environ.update(
        GPUPOOL_SSH_CONFIG=f"{folder}/ssh/config",
        PATH=os.pathsep.join(map(str, path)),
        GPUPOOL_HOME=f"{folder}/home",
        PIP_CONFIG_FILE=os.devnull,
        GPUPOOL_PRICES="offline",
        PULUMI_HOME=f"{folder}/pulumi",
        PULUMI_SKIP_UPDATE_CHECK="true",
        PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION="true",
        AWS_EC2_METADATA_DISABLED="true",
        NO_GCE_CHECK="true",
        RAY_USAGE_STATS_ENABLED="0",
        MLFLOW_DISABLE_TELEMETRY="true",
        DO_NOT_TRACK="true",
    )
    signals_folder().mkdir(exist_ok=True)
