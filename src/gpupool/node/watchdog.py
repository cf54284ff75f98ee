"""Ends a cloud node when it is idle or past its deadline, renews its backstop, and passes on the cloud's notices.

It is a single file, which user-data installs as a service, and it needs no other part of gpupool to work.
It shares these files with the agent, in the node's folder:

    limits.json  the deadline and the idle timeout      lease          touched while the pool is in use
    setup        written when set-up is over            notice         why the cloud is about to stop the node
    ending       why the node is about to end           saved          the agent has put its results away
    clock.json   what the node's time is anchored to    backstop.json  when AWS itself terminates the node
    heard        touched by each ping of the head that has launched the node
    keep         this disk has the only copy of results, and was stopped for their sake
"""

from __future__ import annotations

import calendar
import contextlib
import email.utils
import fcntl
import glob
import hashlib
import hmac
import http.client
import json
import os
import pwd
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict
from urllib.parse import urlencode, urlsplit

SETUP_SECONDS = 3600
UNUSABLE_SECONDS = 1800  # how long a node whose set-up failed or hung stays, for someone to look at
BOOT_SECONDS = 300
SAVE_SECONDS = 600
ENDING_SECONDS = SAVE_SECONDS + 120  # to save, and then to stop or delete the node
LEASE_SECONDS = 3600
RENEW_SECONDS = 300
HEADLESS_SECONDS = 300  # how long a launched node waits for its head, which may be rebooting
RESTART_SECONDS = 6  # a client that replaces an agent starts the next one sooner
UNSAVED_TAG = "gpupool-unsaved"
# An update of a schedule resets each of these that it leaves out.
SCHEDULE_FIELDS = (
    "ScheduleExpression",
    "ScheduleExpressionTimezone",
    "FlexibleTimeWindow",
    "Target",
    "State",
    "ActionAfterCompletion",
    "Description",
)
SCHEDULE_TIME = "at(%Y-%m-%dT%H:%M:%S)"
_FAILURES = (OSError, ValueError, KeyError, http.client.HTTPException)
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Settings(TypedDict):
    """What user-data tells the watchdog. `cloud_config.Watch` describes each."""

    cloud: str
    root: str
    spot: bool
    lifetime: float | None
    idle_seconds: float | None
    backstop_seconds: float | None
    capacity_ends: float | None
    schedule_prefix: str | None
    is_builder: bool
    is_head: bool
    is_launched: bool


class NodeLimits(TypedDict):
    """limits.json. Times are by the node's Clock, and `extend` cannot pass `latest`."""

    format: int
    started: float
    deadline: float | None
    extension: float
    latest: float | None
    idle_seconds: float | None


def fetch(url: str, method: str = "GET", body: bytes | None = None, **headers: str) -> str:
    """The body of a request's answer, with no proxy."""
    request = urllib.request.Request(url, body, {k.replace("_", "-"): v for k, v in headers.items()}, method=method)
    with _direct.open(request, timeout=10) as reply:
        return reply.read().decode()


def metadata(cloud: str, path: str) -> str:
    """An item from the cloud's metadata service."""
    if cloud == "gcp":
        host = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal")
        return fetch(f"http://{host}/computeMetadata/v1/{path}", Metadata_Flavor="Google")
    base = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://169.254.169.254").rstrip("/")
    token = fetch(f"{base}/latest/api/token", "PUT", X_aws_ec2_metadata_token_ttl_seconds="60")
    return fetch(f"{base}/latest/meta-data/{path}", X_aws_ec2_metadata_token=token)


def google_token() -> str:
    """The token of this node's service account on GCP."""
    return json.loads(metadata("gcp", "instance/service-accounts/default/token"))["access_token"]


def aws_keys() -> dict[str, str]:
    """The access keys of this node's role on AWS."""
    role = metadata("aws", "iam/security-credentials/").strip()
    return json.loads(metadata("aws", f"iam/security-credentials/{role}"))


def sign_v4(
    method: str, url: str, region: str, service: str, keys: dict[str, str], payload_hash: str, now: float
) -> dict[str, str]:
    """The headers that sign a request to AWS. The URL must be in canonical form: quoted, with its query sorted."""
    parts = urlsplit(url)
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now))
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
    """When a file was last changed, or 0."""
    try:
        return os.stat(path).st_mtime
    except OSError:
        return 0.0


def write_for_owner(path: Path, text: str) -> None:
    """Write a file in the node's folder, for its owner. A full disk must not keep the node alive."""
    with contextlib.suppress(OSError):
        draft = path.with_name(f"{path.name}.{os.getpid()}.draft")
        owner = path.parent.stat()
        draft.write_text(text)
        if os.geteuid() == 0:
            os.chown(draft, owner.st_uid, owner.st_gid)
        draft.replace(path)


def _uptime() -> float:
    """Seconds since the boot, with sleep. On macOS the monotonic clock counts that."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Clock:
    """Seconds since the epoch, with no jumps: the wall clock is read once in a boot, and uptime counts from there."""

    def __init__(self, root: Path) -> None:
        self._offset = time.time() - _uptime()
        try:
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        except OSError:
            return
        try:
            self._offset = float(json.loads((root / "clock.json").read_text())[boot])
        except (*_FAILURES, TypeError):
            write_for_owner(root / "clock.json", json.dumps({boot: self._offset}))

    def now(self) -> float:
        """The time."""
        return _uptime() + self._offset


class LastUse:
    """When a node was last used, by its Clock. A file's time is by the wall clock, so it counts only when it is new."""

    def __init__(self, clock: Clock) -> None:
        self.at = 0.0
        self._clock = clock
        self._seen: dict[str, float] = {}

    def look_at(self, *paths: Path | str) -> float:
        """Count a change to any of these files as use, and return the last use."""
        for path in map(str, paths):
            stamp = modified(path)
            if stamp and stamp != self._seen.get(path):
                self._seen[path] = stamp
                self.at = max(self.at, self._clock.now() - max(time.time() - stamp, 0))
        return self.at


def earliest(*moments: float | None) -> float | None:
    """The first of the moments that are set."""
    return min((each for each in moments if each), default=None)


def latest_end(started: float, run_limit: float | None, capacity_ends: float | None) -> float | None:
    """The last moment from which a node can still end in good order, before the cloud takes it."""
    run_ends = started - BOOT_SECONDS + run_limit if run_limit else None
    taken = earliest(run_ends, capacity_ends)
    return taken - ENDING_SECONDS if taken else None


def first_limits(
    now: float, lifetime: float | None, idle_seconds: float | None, latest: float | None = None
) -> NodeLimits:
    """The limits of a node that starts `now`."""
    deadline = earliest(now + lifetime if lifetime else None, latest)
    return NodeLimits(format=1, started=now, deadline=deadline, extension=0, latest=latest, idle_seconds=idle_seconds)


def end_of(limits: NodeLimits) -> float | None:
    """When the node ends, whatever runs."""
    extended = limits["deadline"] + limits["extension"] if limits["deadline"] else None
    return earliest(extended, limits.get("latest"))


class LimitsFile:
    """Reads limits.json. While that is corrupt the last good limits hold, and a copy keeps them over a restart."""

    def __init__(self, root: Path, first: NodeLimits) -> None:
        self.path = root / "limits.json"
        self.copy = root / "limits.copy.json"
        self._good = first
        self._copied = ""

    def read(self) -> NodeLimits:
        """The last good limits."""
        for path in (self.path, self.copy):
            with contextlib.suppress(*_FAILURES, TypeError):
                text = path.read_text()
                stored = {"latest": None, **json.loads(text)}
                numbers = [stored["started"], stored["extension"]]
                numbers += [stored[key] or 0 for key in ("deadline", "latest", "idle_seconds")]
                if all(isinstance(each, (int, float)) for each in numbers):
                    self._good = json.loads(text)
                    if text != self._copied:
                        write_for_owner(self.copy, text)
                        self._copied = text
                    break
        return self._good


def reason_to_end(limits: NodeLimits, now: float, last_use: float) -> str | None:
    """Why the node must end now, if it must."""
    latest = limits.get("latest")
    if latest and now >= latest:
        return "the cloud was about to take it back"
    ends = end_of(limits)
    if ends and now >= ends:
        return "its ttl or budget ran out"
    if limits["idle_seconds"] and now >= last_use + limits["idle_seconds"]:
        return "it was idle"
    return None


class Aws:
    """Requests to AWS under the node's own role. They go by AWS's clock, which the node's may not agree with."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.ahead = 0.0
        """How far AWS's clock is ahead of the node's."""

    def request(self, service: str, method: str, path: str, body: bytes = b"") -> str:
        """Make a signed request, and return its answer's body."""
        region = metadata("aws", "placement/region")
        keys = aws_keys()
        url = os.environ.get("AWS_ENDPOINT_URL", f"https://{service}.{region}.amazonaws.com").rstrip("/") + path
        now = self.clock.now() + self.ahead
        headers = sign_v4(method, url, region, service, keys, hashlib.sha256(body).hexdigest(), now)
        headers["Content-Type"] = "application/x-www-form-urlencoded" if service == "ec2" else "application/json"
        try:
            reply = _direct.open(urllib.request.Request(url, body or None, headers, method=method), timeout=10)
        except urllib.error.HTTPError as refusal:
            self._set_clock(refusal.headers["Date"])
            raise
        with reply:
            self._set_clock(reply.headers["Date"])
            return reply.read().decode()

    def _set_clock(self, date: str | None) -> None:
        if date:
            self.ahead = email.utils.parsedate_to_datetime(date).timestamp() - self.clock.now()

    def ec2(self, action: str, fields: dict[str, str]) -> None:
        """Call an action of EC2."""
        self.request("ec2", "POST", "/", urlencode({"Action": action, "Version": "2016-11-15", **fields}).encode())


class BackstopSchedule:
    """The schedule by which AWS terminates this node, unless the node keeps moving it on."""

    def __init__(self, root: Path, prefix: str, first_seconds: float, clock: Clock) -> None:
        self.aws = Aws(clock)
        self._prefix = prefix
        self._clock = clock
        self._path = root / "backstop.json"
        self._since = clock.now()
        self.expires = self._since - BOOT_SECONDS + first_seconds
        with contextlib.suppress(*_FAILURES, TypeError):
            self.expires = float(json.loads(self._path.read_text())["expires"])
        self.renewed = False
        self._end: float | None = None
        self._due = 0.0
        self._pause = 1.0

    def _update(self, moment: float | None, state: str | None) -> None:
        path = f"/schedules/{self._prefix}{metadata('aws', 'instance-id')}"
        schedule = json.loads(self.aws.request("scheduler", "GET", path))
        self.expires = calendar.timegm(time.strptime(schedule["ScheduleExpression"], SCHEDULE_TIME)) - self.aws.ahead
        kept = {key: schedule[key] for key in SCHEDULE_FIELDS if schedule.get(key)}
        kept["ClientToken"] = os.urandom(16).hex()  # as the SDKs send one
        if moment:
            kept["ScheduleExpression"] = time.strftime(SCHEDULE_TIME, time.gmtime(moment + self.aws.ahead))
        if state:
            kept["State"] = state
        self.aws.request("scheduler", "PUT", path, json.dumps(kept).encode())

    def move_to(self, moment: float) -> bool:
        """Set when AWS terminates the node, and return whether that worked."""
        denied = False
        moved = False
        try:
            # A node that was stopped starts with its schedule off. One that is being stopped must leave it so.
            self._update(moment, None if self.renewed else "ENABLED")
            self.expires = moment
            self.renewed = True
            moved = True
        except _FAILURES as error:
            print("Could not renew the backstop:", error, flush=True)
            denied = isinstance(error, urllib.error.HTTPError) and error.code == 403
        write_for_owner(self._path, json.dumps({"expires": self.expires, "denied": denied}))
        return moved

    def renew(self, end: float | None) -> None:
        """Move it on when due: every few minutes, at once when the node's `end` moves, and soon after a failure."""
        now = self._clock.now()
        if end != self._end:
            self._end = end
            self._due = now
            self._pause = 1.0
        if now < self._due:
            return
        moment = now + LEASE_SECONDS
        if end:
            moment = min(moment, end + ENDING_SECONDS)
        if self.move_to(moment):
            self._due = now + RENEW_SECONDS
            self._pause = 1.0
        else:
            self._due = now + self._pause
            self._pause = min(2 * self._pause, RENEW_SECONDS)

    @property
    def is_near(self) -> bool:
        """Whether it leaves little more than the time to save."""
        return self._clock.now() + SAVE_SECONDS + 60 >= self.expires

    @property
    def is_lapsing(self) -> bool:
        """Whether it is near for good. A watchdog that has just started may know only an old time."""
        return self.is_near and self._clock.now() > self._since + RENEW_SECONDS

    def disable(self) -> None:
        """Turn the schedule off."""
        self._update(None, "DISABLED")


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
    with contextlib.suppress(*_FAILURES):
        if notice := cloud_notice(cloud, spot):
            write_for_owner(root / "notice", notice)
        else:
            # After maintenance GCP starts the node again, with the same disk.
            (root / "notice").unlink(missing_ok=True)


def agent_runs(root: Path) -> bool:
    """Whether an agent holds the node's lock."""
    try:
        with open(root / "agent.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _unusable_since(root: Path, started: float, last_use: float) -> float | None:
    """From when a failed or hung set-up counts against the node. None if it went well."""
    try:
        return last_use if (root / "setup").read_text().strip() == "failed" else None
    except OSError:
        return max(last_use, started + SETUP_SECONDS)


def watch(root: Path, settings: Settings, backstop: BackstopSchedule | None = None) -> str:
    """Watch the node until it must end, and return why."""
    clock = Clock(root)
    cloud = settings["cloud"]
    run_limit = settings.get("backstop_seconds") if cloud == "gcp" else None
    latest = latest_end(clock.now(), run_limit, settings.get("capacity_ends"))
    stored = LimitsFile(root, first_limits(clock.now(), settings["lifetime"], settings["idle_seconds"], latest))
    if not stored.path.exists():
        write_for_owner(stored.path, json.dumps(stored.read()))
    use = LastUse(clock)
    terminals = LastUse(clock)
    head = LastUse(clock)
    use.at = head.at = agent_seen = clock.now()  # someone who starts a stopped node needs time to reach it
    while True:
        limits = stored.read()
        pass_on_notice(root, cloud, settings["spot"])
        # Typing or output in any terminal counts as use. Through the lease, the agent tells the rest of the pool.
        typed = terminals.look_at(*glob.glob("/dev/pts/[0-9]*"))
        if typed > use.look_at(root / "lease", root / "setup"):
            use.at = typed
            stamp = time.time() - (clock.now() - typed)
            write_for_owner(root / "lease", "")
            with contextlib.suppress(OSError):
                os.utime(root / "lease", (stamp, stamp))
        unusable = _unusable_since(root, limits["started"], use.at)
        if reason := reason_to_end(limits, clock.now(), unusable or use.at):
            return reason
        if unusable and clock.now() >= unusable + UNUSABLE_SECONDS:
            return "its set-up failed or hung"
        heard = unusable or head.look_at(root / "heard", root / "setup")
        if settings.get("is_launched") and clock.now() >= heard + HEADLESS_SECONDS:
            return "its head was gone"
        if not (settings.get("is_head") and (root / "agent.command").exists()) or agent_runs(root):
            agent_seen = clock.now()
        elif clock.now() >= agent_seen + RESTART_SECONDS:
            start_agent(root)
            agent_seen = clock.now()
        if backstop:
            backstop.renew(end_of(limits))
            if backstop.is_lapsing:
                return "it could not renew its backstop, by which AWS was about to terminate it"
        time.sleep(2)


def has_unsaved_results(root: Path) -> bool:
    """Whether this disk has something that the stack's bucket lacks, or is being kept for want of a bucket."""
    if (root / "saved").exists():
        return False
    if (root / "keep").exists():
        return True
    # Settings that cannot be read may name one.
    with contextlib.suppress(*_FAILURES, TypeError):
        if not json.loads((root / "settings.json").read_text())["storage"]:
            return False
    folders = [each for pattern in ("jobs/*", "parts/*") for each in root.glob(pattern) if each.is_dir()]
    return not all((folder / "archived").exists() for folder in folders)


def start_agent(root: Path) -> bool:
    """Run the command that the last agent left, as the folder's owner."""
    try:
        owner = pwd.getpwuid(root.stat().st_uid)
        subprocess.Popen(
            json.loads((root / "agent.command").read_text()),
            cwd=root,
            env={**os.environ, "HOME": owner.pw_dir, "USER": owner.pw_name},
            user=owner.pw_uid,
            group=owner.pw_gid,
            extra_groups=os.getgrouplist(owner.pw_name, owner.pw_gid),
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
    except (*_FAILURES, TypeError) as error:
        print("Could not start the agent:", error, flush=True)
        return False
    return True


def wait_until_saved(root: Path) -> None:
    """Give the agent time to save results, and start one if none runs."""
    give_up_at = time.monotonic() + SAVE_SECONDS
    next_start = 0.0
    while not (root / "saved").exists() and time.monotonic() < give_up_at:
        if not agent_runs(root) and time.monotonic() >= next_start:
            if not (has_unsaved_results(root) and start_agent(root)):
                return
            next_start = time.monotonic() + 15
        time.sleep(0.5)


def _retry(what: str, request: Callable[[], object], attempts: int = 5) -> bool:
    for attempt in range(attempts):
        try:
            request()
            return True
        except _FAILURES as error:
            print(f"Could not {what}:", error, flush=True)
        time.sleep(2**attempt)
    return False


def _ask_gcp(method: str, action: str = "", body: object = None) -> str:
    """A request about this instance."""
    api = os.environ.get("GOOGLE_COMPUTE_CUSTOM_ENDPOINT", "https://compute.googleapis.com/compute/v1/")
    zone = metadata("gcp", "instance/zone").rpartition("/")[2]
    project = metadata("gcp", "project/project-id")
    name = metadata("gcp", "instance/name")
    url = f"{api}projects/{project}/zones/{zone}/instances/{name}{action}"
    data = json.dumps(body).encode() if body else None
    reply = fetch(url, method, data, Authorization=f"Bearer {google_token()}", Content_Type="application/json")
    if error := json.loads(reply).get("error"):
        raise OSError(error)
    return reply


def _label_as_unsaved() -> None:
    instance = json.loads(_ask_gcp("GET"))
    labels = {**instance["labels"], UNSAVED_TAG: "true"}
    _ask_gcp("POST", "/setLabels", {"labels": labels, "labelFingerprint": instance["labelFingerprint"]})


def _stop_on_aws(backstop: BackstopSchedule) -> bool:
    def ask(action: str, key: str, more: dict[str, str]) -> None:
        backstop.aws.ec2(action, {key: metadata("aws", "instance-id"), **more})

    _retry("disable the backstop", backstop.disable)
    tag = {"Tag.1.Key": UNSAVED_TAG, "Tag.1.Value": "true"}
    _retry("tag this instance", lambda: ask("CreateTags", "ResourceId.1", tag))
    return _retry("stop this instance", lambda: ask("StopInstances", "InstanceId.1", {}))


def end(settings: Settings, keep_disk: bool, backstop: BackstopSchedule | None) -> None:
    """Delete the node, or only stop it. Powering off, the last resort, terminates on AWS and stops on GCP."""
    under_way = False
    if settings["cloud"] == "gcp" and keep_disk:
        _retry("label this instance", _label_as_unsaved)
    elif settings["cloud"] == "gcp":
        under_way = _retry("delete this instance", lambda: _ask_gcp("DELETE"), attempts=8)
        if not under_way and settings.get("is_builder"):
            # It costs little until its run limit. Stopped, it would have none, and its disk would bill for ever.
            return
    elif keep_disk and backstop and not settings["spot"]:  # a one-time spot instance cannot stop
        under_way = _stop_on_aws(backstop)
    if under_way:
        time.sleep(300)
    subprocess.run(["poweroff"], check=False)


def main(settings_path: str) -> None:
    """Watch the node, and then end it."""
    settings: Settings = json.loads(Path(settings_path).read_text())
    root = Path(settings["root"])
    clock = Clock(root)
    backstop = None
    if prefix := settings.get("schedule_prefix"):
        backstop = BackstopSchedule(root, prefix, settings["backstop_seconds"] or LEASE_SECONDS, clock)
    try:
        # A node that was stopped on its way out, and is started again, takes up from there.
        reason = (root / "ending").read_text()
    except OSError:
        reason = watch(root, settings, backstop)
    print("Ending this node:", reason, flush=True)
    with contextlib.suppress(OSError):
        (root / "saved").unlink()
    write_for_owner(root / "ending", reason)
    if backstop and (backstop.is_near or not backstop.renewed):
        backstop.move_to(clock.now() + ENDING_SECONDS)
    wait_until_saved(root)
    end(settings, has_unsaved_results(root), backstop)


if __name__ == "__main__":
    main(sys.argv[1])
