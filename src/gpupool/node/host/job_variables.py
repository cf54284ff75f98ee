"""The environment variables that a job's ranks get on one node."""

from __future__ import annotations

import os
from pathlib import Path

from gpupool.node import masking
from gpupool.node.data.cache_folder import LOCAL_DISK
from gpupool.node.job import breakpoints
from gpupool.protocol.nodes import Device, NodeSettings
from gpupool.protocol.parts import RunPart
from gpupool.protocol.request import Launcher
from gpupool.util import hardware
from gpupool.util.proxy import exempt_loopback


class JobVariables:
    """Works them out from the head's order for the part, and the node's settings."""

    def __init__(self, order: RunPart, settings: NodeSettings) -> None:
        self.order = order
        self.request = order.request
        self._settings = settings

    def asked(self) -> dict[str, str]:
        """The job's own variables and secrets, over the node's defaults."""
        variables = {**self._defaults(), **self.request.env, **self.order.secrets.job}
        return variables | self._proxy_exceptions(variables)

    def _defaults(self) -> dict[str, str]:
        """What the job's own `env` may override."""
        hosts, rank = self.order.hosts, self.order.node_rank
        variables = {"OMP_NUM_THREADS": "1"} if self.order.ranks[rank] > 1 else {}
        # With no `=`, NCCL takes eth1 for a prefix of eth10 too.
        if interface := hardware.interface_towards(hosts[rank - 1]):
            variables |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
        if ":" in hosts[0]:
            variables["NCCL_SOCKET_FAMILY"] = "AF_INET6"
        if self.request.launcher is Launcher.RAY:
            variables |= {"RAY_AUTH_MODE": "token", "RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0"}
            variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0" if hardware.is_loopback(hosts[0]) else "1"
        if self._settings.is_cloud_node:
            variables |= {"GPUPOOL_SCRATCH": LOCAL_DISK, "FI_EFA_USE_HUGE_PAGE": "0"}
            if os.path.isdir("/usr/local/cuda/bin") and self.request.environment["kind"] != "container":
                variables["CUDA_HOME"] = "/usr/local/cuda"
        return {name: value for name, value in variables.items() if name not in os.environ}

    def _proxy_exceptions(self, variables: dict[str, str]) -> dict[str, str]:
        """A proxy cannot reach loopback, or the job's other nodes."""
        before = {**os.environ, **variables}
        after = dict(before)
        exempt_loopback(after)
        changed = {name: value for name, value in after.items() if before.get(name) != value}
        peers = [host for host in self.order.hosts if not hardware.is_loopback(host)]
        if peers and "no_proxy" in after:
            names = [name for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy") if after.get(name, "*") != "*"]
            changed |= {name: ",".join([after[name], *peers]) for name in names}
        return changed

    def assigned(self, devices: list[Device], lease: Path) -> dict[str, str]:
        """What gpupool sets, whatever the job asks for."""
        variables = {
            **self.request.node_env.get(self._settings.name, {}),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, devices)),
            "GPUPOOL_JOB_ID": self.order.job,
            "GPUPOOL_ATTEMPT": str(self.order.attempt),
            "GPUPOOL_NODE": self._settings.name,
            "GPUPOOL_SLOTS": ",".join(self.order.slots),
            "GPUPOOL_LEASE_FILE": str(lease),
            breakpoints.VARIABLE: self._stops_at(),
        }
        if self.request.launcher is Launcher.RAY:
            variables["RAY_AUTH_TOKEN"] = self.order.token
        if self.request.masked:
            variables[masking.VARIABLE] = ",".join(self.request.masked)
        return variables

    def _stops_at(self) -> str:
        if not self.request.has_terminal:
            return ""
        return breakpoints.AT_EXCEPTIONS if self.request.pdb else breakpoints.AT_BREAKPOINTS
