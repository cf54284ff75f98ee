"""Finds what gpupool made on AWS by its tags, and removes it without Pulumi's state."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from gpupool.clouds.aws.instances import instances_of, tagged
from gpupool.clouds.aws.schedules import HEAD_SUFFIX, backstop_role_name, disable_schedule, schedule_name, schedules_of
from gpupool.clouds.aws.session import AwsError, AwsSession, tags_of
from gpupool.clouds.errors import unless_absent
from gpupool.clouds.scan import CloudResource, ResourceScan, list_price
from gpupool.clouds.tags import ID_TAG, UNSAVED_TAG
from gpupool.errors import ProvisionError
from gpupool.placement.ceiling import ADDRESS_USD_PER_HOUR
from gpupool.util.log import ignoring

REMOVAL_SECONDS = 1200
# In the order of removal. For each kind: the listing, the key of its id, and the call that deletes one.
_NETWORK = {
    "address": ("addresses", "AllocationId", "release_address"),
    "launch template": ("launch_templates", "LaunchTemplateId", "delete_launch_template"),
    "placement group": ("placement_groups", "GroupName", "delete_placement_group"),
    "security group": ("security_groups", "GroupId", "delete_security_group"),
    "subnet": ("subnets", "SubnetId", "delete_subnet"),
    "gateway": ("internet_gateways", "InternetGatewayId", "delete_internet_gateway"),
    "network": ("vpcs", "VpcId", "delete_vpc"),
}
_HELD_BY_INSTANCES = ("placement group", "security group", "subnet", "gateway", "network")
_ORDER = ["instance", "schedule", "reservation", *_NETWORK, "secret", "instance profile", "role", "bucket"]


def _ours(found: list[CloudResource], stack_id: str | None) -> list[CloudResource]:
    return [each for each in found if ID_TAG in each.tags and stack_id in (None, each.tags[ID_TAG])]


def _instances(session: AwsSession, region: str, stack_id: str | None) -> list[CloudResource]:
    return [each.found() for each in instances_of(session, region, stack_id) if each.state != "ending"]


def _with_their_tags(found: list[CloudResource]) -> list[CloudResource]:
    """The same resources, with each schedule tagged as its instance is. That tells whose it is."""
    tags = {
        f"default/{schedule_name(each.tags[ID_TAG], each.id)}": each.tags for each in found if each.kind == "instance"
    }
    return [replace(each, tags=tags[each.id]) if each.id in tags else each for each in found]


def instances_and_schedules(session: AwsSession, region: str, stack_id: str) -> list[CloudResource]:
    """A stack's running and stopped instances in a region, and its schedules."""
    return _with_their_tags([*_instances(session, region, stack_id), *schedules_of(session, region, stack_id)])


def _secrets(session: AwsSession, region: str, stack_id: str | None) -> list[CloudResource]:
    named = [{"Key": "name", "Values": [f"gpupool-{stack_id or ''}"]}]
    listed = session.call("secretsmanager", region, "list_secrets", Filters=named).get("SecretList", [])
    return [CloudResource("aws", "secret", each["ARN"], region, tags_of(each)) for each in listed]


def _reservations(session: AwsSession, region: str, stack_id: str | None) -> list[CloudResource]:
    found = []
    # Reservations cannot be filtered by tag.
    for each in session.call("ec2", region, "describe_capacity_reservations").get("CapacityReservations", []):
        if each["State"] in ("active", "pending", "scheduled"):
            price = list_price("aws", each["InstanceType"])
            idle = price and price * each["AvailableInstanceCount"]
            made = each.get("CreateDate") or each.get("StartDate")
            started = made.timestamp() if made else None
            name = each["CapacityReservationId"]
            found.append(CloudResource("aws", "reservation", name, region, tags_of(each), idle, started))
    return found


def _networks(session: AwsSession, region: str, stack_id: str | None) -> list[CloudResource]:
    found = []
    for kind, (listing, key, _) in _NETWORK.items():
        reply = session.call("ec2", region, f"describe_{listing}", Filters=tagged(stack_id))
        for each in reply.get(listing.title().replace("_", ""), []):
            idle = ADDRESS_USD_PER_HOUR if kind == "address" and not each.get("AssociationId") else 0
            found.append(CloudResource("aws", kind, each[key], region, tags_of(each), idle))
    return found


def _regional(session: AwsSession, region: str, stack_id: str | None, with_secrets: bool) -> ResourceScan:
    scan = ResourceScan()
    listings = {"instances": _instances, "reservations": _reservations, "networks": _networks}
    listings["schedules"] = schedules_of
    if with_secrets:
        listings["secrets"] = _secrets
    for what, listing in listings.items():
        with scan.looking_at(f"{what} in {region}"):
            scan.found += _ours(listing(session, region, stack_id), stack_id)
    scan.found = _with_their_tags(scan.found)
    return scan


def _bucket(session: AwsSession, name: str, stack_id: str | None) -> CloudResource:
    region = session.bucket_region(name)
    # A bucket is tagged only after it is made, so the stack that asks knows its own by name.
    tags = {ID_TAG: stack_id} if stack_id else {}
    try:
        tags |= tags_of(session.call("s3", region, "get_bucket_tagging", Bucket=name), "TagSet")
    except AwsError as error:
        if error.code != "NoSuchTagSet":
            raise
    return CloudResource("aws", "bucket", name, region, tags)


def _global(session: AwsSession, stack_id: str | None) -> ResourceScan:
    scan = ResourceScan()
    prefix = f"gpupool-{stack_id or ''}"
    for kind, listing, key in [("instance profile", "instance_profile", "InstanceProfile"), ("role", "role", "Role")]:
        with scan.looking_at(f"{kind}s"):
            listed = session.call("iam", None, f"list_{listing}s", PathPrefix="/gpupool/").get(f"{key}s", [])
            for name in [each[f"{key}Name"] for each in listed if each[f"{key}Name"].startswith(prefix)]:
                with unless_absent():
                    tags = tags_of(session.call("iam", None, f"get_{listing}", **{f"{key}Name": name})[key])
                    scan.found.append(CloudResource("aws", kind, name, None, tags))
    with scan.looking_at("buckets"):
        for name in [each["Name"] for each in session.call("s3", None, "list_buckets").get("Buckets", [])]:
            if name.startswith(prefix) and re.fullmatch("gpupool-[0-9a-f]{12}", name):
                with scan.looking_at(f"bucket {name}"), unless_absent():
                    scan.found.append(_bucket(session, name, stack_id))
    scan.found = _ours(scan.found, stack_id)
    return scan


def all_regions(session: AwsSession, scan: ResourceScan) -> list[str]:
    """The account's regions. If they cannot be listed there is none, and `scan` is told."""
    with scan.looking_at("the list of regions"):
        return [each["RegionName"] for each in session.call("ec2", None, "describe_regions")["Regions"]]
    return []


def find(session: AwsSession, stack_id: str | None, regions: Sequence[str] | None) -> list[CloudResource]:
    """What one stack, or any, has in these regions (None is all) and globally. Raises IncompleteScan."""
    scan = ResourceScan()
    if regions is None:
        regions = all_regions(session, scan)
    everywhere = _global(session, stack_id)
    # A secret comes after its head's role and goes before it. So fixed pools need no right to list secrets.
    has_head = any(each.kind == "role" and each.id.endswith(HEAD_SUFFIX) for each in everywhere.found)
    with ThreadPoolExecutor(8) as threads:
        parts = [*threads.map(lambda region: _regional(session, region, stack_id, has_head), regions)]
    for part in [*parts, everywhere]:
        scan.found += part.found
        scan.causes |= part.causes
    return scan.result()


def _delete(session: AwsSession, each: CloudResource) -> None:
    def call(service: str, action: str, **arguments: object) -> Any:
        return session.call(service, each.region, action, **arguments)

    def detach(service: str, action: str, **arguments: object) -> None:
        # boto3 repeats a request that got no answer. The repeat finds nothing, and the deletion must still go on.
        with unless_absent():
            call(service, action, **arguments)

    if each.kind == "instance":
        call("ec2", "terminate_instances", InstanceIds=[each.id])
        # An open request counts against the spot quota until EC2 gets round to closing it.
        for instance in session.instances(each.region, InstanceIds=[each.id]):
            if request := instance.get("SpotInstanceRequestId"):
                call("ec2", "cancel_spot_instance_requests", SpotInstanceRequestIds=[request])
    elif each.kind == "schedule":
        group, _, name = each.id.partition("/")
        call("scheduler", "delete_schedule", GroupName=group, Name=name)
    elif each.kind == "secret":
        call("secretsmanager", "delete_secret", SecretId=each.id, ForceDeleteWithoutRecovery=True)
    elif each.kind == "reservation":
        call("ec2", "cancel_capacity_reservation", CapacityReservationId=each.id)
    elif each.kind == "instance profile":
        for role in call("iam", "get_instance_profile", InstanceProfileName=each.id)["InstanceProfile"]["Roles"]:
            detach("iam", "remove_role_from_instance_profile", InstanceProfileName=each.id, RoleName=role["RoleName"])
        call("iam", "delete_instance_profile", InstanceProfileName=each.id)
    elif each.kind == "role":
        for policy in call("iam", "list_role_policies", RoleName=each.id).get("PolicyNames", []):
            detach("iam", "delete_role_policy", RoleName=each.id, PolicyName=policy)
        call("iam", "delete_role", RoleName=each.id)
    elif each.kind == "bucket":
        keys = [{"Key": item["Key"]} for item in call("s3", "list_objects_v2", Bucket=each.id).get("Contents", [])]
        for start in range(0, len(keys), 1000):
            call("s3", "delete_objects", Bucket=each.id, Delete={"Objects": keys[start : start + 1000]})
        call("s3", "delete_bucket", Bucket=each.id)
    else:
        if each.kind == "gateway":
            for gateway in call("ec2", "describe_internet_gateways", InternetGatewayIds=[each.id])["InternetGateways"]:
                for attached in gateway["Attachments"]:
                    detach("ec2", "detach_internet_gateway", InternetGatewayId=each.id, VpcId=attached["VpcId"])
        elif each.kind == "address":
            # One on a node that is still ending cannot be released as it is.
            for address in call("ec2", "describe_addresses", AllocationIds=[each.id])["Addresses"]:
                if association := address.get("AssociationId"):
                    # It may have just lapsed. If not, the release says so.
                    with ignoring("taking an address off its node", AwsError):
                        call("ec2", "disassociate_address", AssociationId=association)
        _, key, action = _NETWORK[each.kind]
        call("ec2", action, **{key: each.id})


def _await_termination(session: AwsSession, found: list[CloudResource]) -> None:
    """Wait for the ending instances that may stand in these. GPU instances take minutes."""
    deadline = time.monotonic() + REMOVAL_SECONDS
    for region, stack_id in {(each.region, each.tags[ID_TAG]) for each in found if each.region}:
        while any(each.state == "ending" for each in instances_of(session, region, stack_id)):
            if time.monotonic() > deadline:
                return
            time.sleep(3)


def _backstop_of(instance: CloudResource) -> set[str]:
    """The ids of the schedule and the role that would end an instance."""
    stack_id = instance.tags[ID_TAG]
    return {f"default/{schedule_name(stack_id, instance.id)}", backstop_role_name(stack_id)}


def remove(session: AwsSession, found: Sequence[CloudResource]) -> None:
    """Delete these in a workable order. After a failure it goes on, and raises at the end."""
    failures = []
    still_needed: set[str] = set()
    for kind in _ORDER:
        for each in [each for each in found if each.kind == kind and each.id not in still_needed]:
            try:
                with unless_absent():
                    _delete(session, each)
            except AwsError as error:
                failures.append(f"{each}: {error}")
                if kind == "instance":
                    still_needed |= _backstop_of(each)
        if kind == "address":
            try:
                _await_termination(session, [each for each in found if each.kind in _HELD_BY_INSTANCES])
            except AwsError as error:
                failures.append(f"what ending instances stand in: {error}")
    if failures:
        raise ProvisionError("Could not remove " + "\n".join(failures))


def stop(session: AwsSession, found: Sequence[CloudResource]) -> None:
    """Tag the instances among these as unsaved, and stop them. After a failure it goes on, and raises at the end."""
    failures = []
    tag = {"Key": UNSAVED_TAG, "Value": "true"}
    for each in [each for each in found if each.kind == "instance"]:
        try:
            session.call("ec2", each.region, "create_tags", Resources=[each.id], Tags=[tag])
            session.call("ec2", each.region, "stop_instances", InstanceIds=[each.id])
            # Last, so that an instance that cannot stop, as a spot one cannot, keeps its backstop.
            disable_schedule(session, each)
        except AwsError as error:
            failures.append(f"{each}: {error}")
    if failures:
        raise ProvisionError("Could not stop " + "\n".join(failures))
