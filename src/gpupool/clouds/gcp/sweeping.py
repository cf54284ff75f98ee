"""Finds what gpupool made on GCP, and removes it without Pulumi's state.

What can carry no labels has them in its description, as JSON.
"""

from __future__ import annotations

import contextlib
import datetime
import json
from collections.abc import Collection, Iterator, Sequence

from gpupool.clouds.errors import unless_absent
from gpupool.clouds.gcp.session import Described, GcpError, GcpSession
from gpupool.clouds.scan import CloudResource, ResourceScan, list_price
from gpupool.clouds.tags import HEAD_TAG, ID_TAG, UNSAVED_TAG
from gpupool.errors import ProvisionError
from gpupool.util.log import ignoring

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
    """The last part of a resource's link, which is its name."""
    return link.rpartition("/")[2]


def moment(stamp: str) -> float:
    """One of GCP's timestamps, in seconds since the epoch."""
    return datetime.datetime.fromisoformat(stamp.replace("Z", "+00:00")).timestamp()


def _tags(described: Described, stack_id: str | None) -> dict[str, str] | None:
    tags = described.get("labels", {})
    if ID_TAG not in tags:
        try:
            tags = json.loads(described.get("description", ""))
        except ValueError:
            return None  # gpupool did not write this description
    return tags if isinstance(tags, dict) and ID_TAG in tags and stack_id in (None, tags[ID_TAG]) else None


def belongs_to(described: Described, stack_id: str) -> bool:
    """Whether a resource carries a stack's id."""
    return _tags(described, stack_id) is not None


def _machine_price(shape: Described) -> float | None:
    card = (shape.get("guestAccelerators") or [{}])[0]
    kind = last(card.get("acceleratorType", "")) or None
    return list_price("gcp", last(shape["machineType"]), kind, card.get("acceleratorCount"))


def listed(session: GcpSession, kind: str, stack_id: str | None) -> Iterator[CloudResource]:
    """The Compute resources of one kind that one stack, or any, has in the project."""
    action = "list" if kind in ("firewall", "network") else "aggregatedList"
    for each in session.items(f"compute.{_COMPUTE[kind][0]}.{action}", project=session.project):
        tags = _tags(each, stack_id)
        if not tags or (kind == "disk" and each.get("users")):
            continue
        price = None if kind == "disk" else 0.0
        started = None
        if kind == "instance" and each["status"] not in STOPPED:
            price = _machine_price(each)
            started = moment(each["creationTimestamp"])
        elif kind == "reservation":
            held = each["specificReservation"]
            price = _machine_price(held["instanceProperties"])
            price = price and price * (int(held["count"]) - int(held.get("inUseCount", 0)))
            started = moment(each["creationTimestamp"])
        zone = last(each.get("zone", ""))
        region = zone[:-2] or last(each.get("region", "")) or None
        path = each["selfLink"][each["selfLink"].index("projects/") :]
        yield CloudResource("gcp", kind, path, region, tags, price, started, session.project, zone or None)


def find(session: GcpSession, stack_id: str | None) -> list[CloudResource]:
    """What one stack, or any, has in the project. Raises IncompleteScan."""
    project = session.project
    scan = ResourceScan()
    for kind in _COMPUTE:
        with scan.looking_at(f"each {kind} of {project}"):
            # One by one, so that the pages before a failure count.
            for found in listed(session, kind, stack_id):
                scan.found.append(found)
    accounts = session.items("iam.projects.serviceAccounts.list", "accounts", name=f"projects/{project}")
    buckets = session.items("storage.buckets.list", project=project, prefix="gpupool-")
    for kind, items in [("service account", accounts), ("bucket", buckets)]:
        with scan.looking_at(f"each {kind} of {project}"):
            for each in items:
                if tags := _tags(each, stack_id):
                    scan.found.append(CloudResource("gcp", kind, each["name"], None, tags, project=project))
    # A secret comes after its head's account and goes before it. So fixed pools need no Secret Manager.
    if any(map(_is_heads_account, scan.found)):
        with scan.looking_at(f"each secret of {project}"):
            for each in session.items("secretmanager.projects.secrets.list", "secrets", parent=f"projects/{project}"):
                if tags := _tags(each, stack_id):
                    path = f"projects/{project}/secrets/{last(each['name'])}"
                    scan.found.append(CloudResource("gcp", "secret", path, None, tags, project=project))
    return scan.result()


def _is_heads_account(found: CloudResource) -> bool:
    return found.kind == "service account" and HEAD_TAG in found.tags


def _without(policy: Described, emails: Collection[str]) -> Described | None:
    """A policy with these accounts taken out. None if it has none of them."""
    members = {f"serviceAccount:{email}" for email in emails}
    bindings = policy.get("bindings", [])
    if not any(members.intersection(binding["members"]) for binding in bindings):
        return None
    rest = [
        {**binding, "members": [each for each in binding["members"] if each not in members]} for binding in bindings
    ]
    return {**policy, "bindings": [binding for binding in rest if binding["members"]]}


def _revoke_grants(session: GcpSession, email: str) -> None:
    """Take an account out of the buckets' policies, which would keep its name after it is deleted."""
    for bucket in [each["name"] for each in session.items("storage.buckets.list", project=session.project)]:
        # What is left by a failure here grants nothing, and must not keep the account alive.
        with ignoring(f"revoking a grant on the bucket {bucket}", GcpError):
            policy = session.call("storage.buckets.getIamPolicy", bucket=bucket, optionsRequestedPolicyVersion=3)
            if rest := _without(policy, [email]):
                session.call("storage.buckets.setIamPolicy", bucket=bucket, body=rest)


def _revoke_project_grants(session: GcpSession, emails: Collection[str]) -> None:
    """The same for the project's own policy, which only a pool that sizes itself has grants in."""
    with ignoring("revoking grants on the project", GcpError):
        asked = {"options": {"requestedPolicyVersion": 3}}
        policy = session.call("cloudresourcemanager.projects.getIamPolicy", resource=session.project, body=asked)
        if rest := _without(policy, emails):
            session.call("cloudresourcemanager.projects.setIamPolicy", resource=session.project, body={"policy": rest})


def _delete(session: GcpSession, each: CloudResource) -> Described | None:
    """Start to delete a resource. Returns the operation to wait for, if there is one."""
    if each.kind == "service account":
        _revoke_grants(session, last(each.id))
        session.call("iam.projects.serviceAccounts.delete", name=each.id)
    elif each.kind == "secret":
        session.call("secretmanager.projects.secrets.delete", name=each.id)
    elif each.kind == "bucket":
        for item in [*session.items("storage.objects.list", bucket=each.id)]:
            # A request that got no answer is repeated, and then finds nothing. The bucket must still go.
            with unless_absent():
                session.call("storage.objects.delete", bucket=each.id, object=item["name"])
        session.call("storage.buckets.delete", bucket=each.id)
    else:
        collection, one = _COMPUTE[each.kind]
        parts = each.id.split("/")
        scope = {} if parts[2] == "global" else {parts[2][:-1]: parts[3]}
        return session.call(f"compute.{collection}.delete", project=parts[1], **scope, **{one: parts[-1]})
    return None


def remove(session: GcpSession, found: Sequence[CloudResource]) -> None:
    """Delete these in a workable order. After a failure it goes on, and raises at the end."""
    failures = []

    @contextlib.contextmanager
    def noting(each: CloudResource) -> Iterator[None]:
        try:
            with unless_absent():
                yield
        except GcpError as error:
            failures.append(f"{each}: {error}")

    if any(map(_is_heads_account, found)):
        _revoke_project_grants(session, [last(each.id) for each in found if each.kind == "service account"])
    for kind in [*_COMPUTE, "secret", "service account", "bucket"]:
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


def stop(session: GcpSession, found: Sequence[CloudResource]) -> None:
    """Label the instances among these as unsaved, and stop them. After a failure it goes on, and raises at the end."""
    failures = []
    stopping = []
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
