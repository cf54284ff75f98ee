"""Ends a cloud node when it is idle or past its deadline, and passes on the cloud's notices.

It is a single file, which user-data installs as a service, and it needs no other part of gpupool to work.
It shares these files with the agent, in the node's folder:

    limits.json  the deadline and the idle timeout      lease   touched while the pool is in use
    setup        written when set-up is over            notice  why the cloud is about to stop the node
    ending       why the node is about to end           saved   the agent has put its results away
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import hashlib
import hmac
import json
import os
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

SETUP_SECONDS = 3600
SAVE_SECONDS = 600
# An update of a schedule resets each of these that it leaves out.
SCHEDULE_FIELDS = (
    *("ScheduleExpression", "ScheduleExpressionTimezone", "FlexibleTimeWindow", "Target"),
    *("State", "ActionAfterCompletion", "Description"),
)
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url: str, method: str = "GET", **headers: str) -> str:
    request = urllib.request.Request(url, None, {k.replace("_", "-"): v for k, v in headers.items()}, method=method)
    with _direct.open(request, timeout=10) as reply:
        return reply.read().decode()


def metadata(cloud: str, path: str) -> str:
    if cloud == "gcp":
        host = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal")
        return fetch(f"http://{host}/computeMetadata/v1/{path}", Metadata_Flavor="Google")
    base = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://169.254.169.254").rstrip("/")
    token = fetch(f"{base}/latest/api/token", "PUT", X_aws_ec2_metadata_token_ttl_seconds="60")
    return fetch(f"{base}/latest/meta-data/{path}", X_aws_ec2_metadata_token=token)


def google_token() -> str:
    return json.loads(metadata("gcp", "instance/service-accounts/default/token"))["access_token"]


def sign_v4(
    method: str, url: str, region: str, service: str, keys: dict[str, str], payload_hash: str, now: float
) -> dict[str, str]:
    """The headers that sign a request to AWS. The URL must be in canonical form: quoted, with its query sorted."""
    parts, stamp = urlsplit(url), time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now))
    headers = {"host": parts.netloc, "x-amz-content-sha256": payload_hash, "x-amz-date": stamp}
    if keys.get("Token"):
        headers["x-amz-security-token"] = keys["Token"]
    listed = "".join(f"{name}:{value}\n" for name, value in headers.items())
    request = "\n".join([method, parts.path, parts.query, listed, ";".join(headers), payload_hash])
    scope = [stamp[:8], region, service, "aws4_request"]
    text = f"AWS4-HMAC-SHA256\n{stamp}\n{'/'.join(scope)}\n{hashlib.sha256(request.encode()).hexdigest()}"
    signed = f"AWS4{keys['SecretAccessKey']}".encode()
    for step in [*scope, text]:
        signed = hmac.digest(signed, step.encode(), "sha256")
    proof = f"SignedHeaders={';'.join(headers)}, Signature={signed.hex()}"
    credential = "/".join([keys["AccessKeyId"], *scope])
    return {**headers, "Authorization": f"AWS4-HMAC-SHA256 Credential={credential}, {proof}"}


def modified(path: Path | str) -> float:
    try:
        return os.stat(path).st_mtime
    except OSError:
        return 0.0


def first_limits(lifetime: float | None, idle_seconds: float | None) -> dict[str, Any]:
    now = time.time()
    deadline = lifetime and now + lifetime
    return {"format": 1, "started": now, "deadline": deadline, "extension": 0, "idle_seconds": idle_seconds}


def reason_to_end(root: Path, limits: dict[str, Any], now: float, settled: float) -> str | None:
    """`settled` is the earliest moment from which idle time counts."""
    if limits["deadline"] and now >= limits["deadline"] + limits["extension"]:
        return "its ttl or budget ran out"
    if limits["idle_seconds"] and now >= max(settled, modified(root / "lease")) + limits["idle_seconds"]:
        return "it was idle"
    return None


def cloud_notice(cloud: str, spot: bool) -> str | None:
    """Why the cloud is about to stop this node: `spot`, `maintenance` or None. OSError if it does not say."""
    if cloud == "aws":
        # This item is missing, which is an error, until there is a notice.
        return "spot" if spot and metadata(cloud, "spot/instance-action") else None
    if spot and metadata(cloud, "instance/preempted").strip() == "TRUE":
        return "spot"
    if metadata(cloud, "instance/maintenance-event").strip() == "TERMINATE_ON_HOST_MAINTENANCE":
        return "maintenance"
    return None


def pass_on_notice(root: Path, cloud: str, spot: bool) -> None:
    """Keep the agent's `notice` file in step with the cloud."""
    with contextlib.suppress(OSError):
        if notice := cloud_notice(cloud, spot):
            give(root / "notice", notice)
        else:
            # After maintenance GCP starts the node again, with the same disk.
            (root / "notice").unlink(missing_ok=True)


def agent_runs(root: Path) -> bool:
    try:
        with open(root / "agent.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def end(cloud: str) -> None:
    """On AWS shutting down terminates. On GCP it leaves the disk billing, so it is the last resort."""
    if cloud == "gcp":
        api = os.environ.get("GOOGLE_COMPUTE_CUSTOM_ENDPOINT", "https://compute.googleapis.com/compute/v1/")
        for attempt in range(8):
            try:
                zone = metadata(cloud, "instance/zone").rpartition("/")[2]
                project, name = metadata(cloud, "project/project-id"), metadata(cloud, "instance/name")
                url = f"{api}projects/{project}/zones/{zone}/instances/{name}"
                if "error" not in json.loads(fetch(url, "DELETE", Authorization=f"Bearer {google_token()}")):
                    time.sleep(300)
                    break
            except (OSError, ValueError) as error:
                print("Could not delete this instance:", error, flush=True)
            time.sleep(2**attempt)
    subprocess.run(["poweroff"], check=False)


def give(path: Path, text: str) -> None:
    """Write a file for the agent. A full disk must not keep the node alive."""
    with contextlib.suppress(OSError):
        draft, owner = path.with_suffix(".draft"), path.parent.stat()
        draft.write_text(text)
        os.chown(draft, owner.st_uid, owner.st_gid)
        draft.replace(path)


def watch(root: Path, settings: dict[str, Any]) -> str:
    limits = first_limits(settings["lifetime"], settings["idle_seconds"])
    if not (root / "limits.json").exists():
        give(root / "limits.json", json.dumps(limits))
    while True:
        with contextlib.suppress(OSError, ValueError, TypeError):
            limits.update(json.loads((root / "limits.json").read_text()))
        pass_on_notice(root, settings["cloud"], settings["spot"])
        # Typing or output in any terminal counts as use.
        if (typed := max(map(modified, glob.glob("/dev/pts/[0-9]*")), default=0)) > modified(root / "lease"):
            give(root / "lease", "")
            with contextlib.suppress(OSError):
                os.utime(root / "lease", (typed, typed))
        settled = modified(root / "setup") or limits["started"] + SETUP_SECONDS
        if reason := reason_to_end(root, limits, time.time(), settled):
            return reason
        time.sleep(2)


def main(settings_path: str) -> None:
    settings = json.loads(Path(settings_path).read_text())
    root = Path(settings["root"])
    reason = watch(root, settings)
    print("Ending this node:", reason, flush=True)
    give(root / "ending", reason)
    patience = time.monotonic() + SAVE_SECONDS
    while agent_runs(root) and not (root / "saved").exists() and time.monotonic() < patience:
        time.sleep(0.5)
    end(settings["cloud"])


if __name__ == "__main__":
    main(sys.argv[1])
