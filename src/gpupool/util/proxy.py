"""Keeps requests to this machine's own ports away from the user's proxy."""

from __future__ import annotations

import os
from collections.abc import MutableMapping

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def exempt_loopback(env: MutableMapping[str, str] = os.environ) -> None:
    """Add loopback to `no_proxy` in `env`, if it names a proxy.

    gRPC, boto3 and requests send even loopback's traffic to a proxy, and take exceptions only from the environment.
    """
    if not any(name.lower() in ("http_proxy", "https_proxy", "all_proxy", "grpc_proxy") for name in env):
        return
    exempt = _hosts(env.get("no_proxy", "")) + _hosts(env.get("NO_PROXY", ""))
    # `*` means every host only where it stands alone.
    exempt = ["*"] if "*" in exempt else [*exempt, *_LOOPBACK]
    # Programs differ in which spelling they read first.
    env["no_proxy"] = env["NO_PROXY"] = ",".join(dict.fromkeys(exempt))
    # gRPC reads this one first, and does not know `*`.
    if "no_grpc_proxy" in env or exempt == ["*"]:
        env["no_grpc_proxy"] = ",".join(dict.fromkeys([*_hosts(env.get("no_grpc_proxy", "")), *_LOOPBACK]))


def _hosts(text: str) -> list[str]:
    return [host.strip() for host in text.split(",") if host.strip()]
