"""Finds what gpupool made on GCP, and removes it without Pulumi's state.

What can carry no labels has them in its description, as JSON.
"""

from __future__ import annotations

import contextlib
import datetime
import json
from collections.abc import Iterator, Sequence
from typing import Any

from gpupool.clouds.contract import ID_TAG, UNSAVED_TAG, Found, Survey, list_price
from gpupool.clouds.gcp.session import GcpError, Session
from gpupool.errors import ProvisionError

# In the order of removal: each kind's collection, and its name for one of them.
_COMPUTE = {
    "instance": ("instances", "instance"),
    "disk": ("disks", "disk"),
    "reservation": ("reservations", "reservation"),
    "placement policy": ("resourcePolicies", "resourcePolicy"),
    "firewall": ("firewalls", "firewall"),
    "subnet": ("subnetworks", "subnetwork"),
    "network": ("networks", "network"),
}
# Stopped, or on the way there. TERMINATED is GCP's word for stopped: only the disk bills.
STOPPED = ("PENDING_STOP", "STOPPING", "STOPPED", "TERMINATED", "SUSPENDING", "SUSPENDED", "DEPROVISIONING")


def last(link: str) -> str:
    return link.rpartition("/")[2]


def moment(stamp: str) -> float:
    return datetime.datetime.fromisoformat(stamp.replace("Z", "+00:00")).timestamp()


def _tags(described: dict[str, Any], stack_id: str | None) -> dict[str, str] | None:
    tags = described.get("labels", {})
    if ID_TAG not in tags:
        with contextlib.suppress(ValueError):
            tags = json.loads(described.get("description", ""))
    return tags if isinstance(tags, dict) and ID_TAG in tags and stack_id in (None, tags[ID_TAG]) else None


def belongs_to(described: dict[str, Any], stack_id: str) -> bool:
    return _tags(described, stack_id) is not None


def _machine_price(shape: dict[str, Any]) -> float | None:
    card = (shape.get("guestAccelerators") or [{}])[0]
    kind = last(card.get("acceleratorType", "")) or None
    return list_price("gcp", last(shape["machineType"]), kind, card.get("acceleratorCount"))


def listed(session: Session, kind: str, stack_id: str | None) -> Iterator[Found]:
    action = "list" if kind in ("firewall", "network") else "aggregatedList"
    for each in session.items(f"compute.{_COMPUTE[kind][0]}.{action}", project=session.project):
        if not (tags := _tags(each, stack_id)) or (kind == "disk" and each.get("users")):
            continue
        price, started = None if kind == "disk" else 0.0, None
        if kind == "instance" and each["status"] not in STOPPED:
            price, started = _machine_price(each), moment(each["creationTimestamp"])
        elif kind == "reservation":
            held = each["specificReservation"]
            price = _machine_price(held["instanceProperties"])
            price = price and price * (int(held["count"]) - int(held.get("inUseCount", 0)))
            started = moment(each["creationTimestamp"])
        zone = last(each.get("zone", ""))
        region = zone[:-2] or last(each.get("region", "")) or None
        path = each["selfLink"][each["selfLink"].index("projects/") :]
        yield Found("gcp", kind, path, region, tags, price, started, session.project, zone or None)


def find(session: Session, stack_id: str | None) -> list[Found]:
    project, survey = session.project, Survey()
    for kind in _COMPUTE:
        with survey.looking_at(f"each {kind} of {project}"):
            # One by one, so that the pages before a failure count.
            for found in listed(session, kind, stack_id):
                survey.found.append(found)
    accounts = session.items("iam.projects.serviceAccounts.list", "accounts", name=f"projects/{project}")
    buckets = session.items("storage.buckets.list", project=project, prefix="gpupool-")
    for kind, items in [("service account", accounts), ("bucket", buckets)]:
        with survey.looking_at(f"each {kind} of {project}"):
            for each in items:
                if tags := _tags(each, stack_id):
                    survey.found.append(Found("gcp", kind, each["name"], None, tags, project=project))
    return survey.result()


def _revoke_grants(session: Session, email: str) -> None:
    """A bucket's policy would keep the name of an account that is deleted."""
    member = f"serviceAccount:{email}"
    for bucket in [each["name"] for each in session.items("storage.buckets.list", project=session.project)]:
        # What is left by a failure here grants nothing, and must not keep the account alive.
        with contextlib.suppress(GcpError):
            policy = session.call("storage.buckets.getIamPolicy", bucket=bucket, optionsRequestedPolicyVersion=3)
            if holding := [binding for binding in policy.get("bindings", []) if member in binding["members"]]:
                for binding in holding:
                    binding["members"].remove(member)
                policy["bindings"] = [binding for binding in policy["bindings"] if binding["members"]]
                session.call("storage.buckets.setIamPolicy", bucket=bucket, body=policy)


def _delete(session: Session, each: Found) -> dict[str, Any] | None:
    """The operation to wait for, if there is one."""
    if each.kind == "service account":
        _revoke_grants(session, last(each.id))
        session.call("iam.projects.serviceAccounts.delete", name=each.id)
    elif each.kind == "bucket":
        for item in [*session.items("storage.objects.list", bucket=each.id)]:
            session.call("storage.objects.delete", bucket=each.id, object=item["name"])
        session.call("storage.buckets.delete", bucket=each.id)
    else:
        (collection, one), parts = _COMPUTE[each.kind], each.id.split("/")
        scope = {} if parts[2] == "global" else {parts[2][:-1]: parts[3]}
        return session.call(f"compute.{collection}.delete", project=parts[1], **scope, **{one: parts[-1]})
    return None


def remove(session: Session, found: Sequence[Found]) -> None:
    failures = []

    @contextlib.contextmanager
    def noting(each: Found) -> Iterator[None]:
        try:
            yield
        except GcpError as error:
            if error.status != 404:
                failures.append(f"{each}: {error}")

    for kind in [*_COMPUTE, "service account", "bucket"]:
        started = []
        for each in [each for each in found if each.kind == kind]:
            with noting(each):
                started.append((each, _delete(session, each)))
        for each, operation in started:
            with noting(each):
                if operation:
                    session.finish(operation)
    if failures:
        raise ProvisionError("Could not remove " + "\n".join(failures))


def stop(session: Session, found: Sequence[Found]) -> None:
    failures, stopping = [], []
    for each in [each for each in found if each.kind == "instance"]:
        _, project, _, zone, _, name = each.id.split("/")
        which = {"project": project, "zone": zone, "instance": name}
        try:
            instance = session.call("compute.instances.get", **which)
            labels = {**instance["labels"], UNSAVED_TAG: "true"}
            body = {"labels": labels, "labelFingerprint": instance["labelFingerprint"]}
            session.finish(session.call("compute.instances.setLabels", **which, body=body))
            stopping.append((each, session.call("compute.instances.stop", **which, discardLocalSsd=True)))
        except GcpError as error:
            failures.append(f"{each}: {error}")
    for each, operation in stopping:
        try:
            session.finish(operation)
        except GcpError as error:
            failures.append(f"{each}: {error}")
    if failures:
        raise ProvisionError("Could not stop " + "\n".join(failures))
