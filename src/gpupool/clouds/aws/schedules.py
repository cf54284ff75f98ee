"""The EventBridge Scheduler schedules that terminate nodes, as the account has them now.

A schedule can carry no tags, so its name holds the stack's id and the instance's.
"""

from __future__ import annotations

import re

from gpupool.clouds.aws.session import AwsError, AwsSession
from gpupool.clouds.scan import CloudResource
from gpupool.clouds.tags import ID_TAG
from gpupool.node.watchdog import SCHEDULE_FIELDS

HEAD_SUFFIX = ".head"
"""Ends the name of the role of a pool's head."""


def schedule_prefix(stack_id: str) -> str:
    """What the names of a stack's schedules start with."""
    return f"gpupool-{stack_id}-"


def schedule_name(stack_id: str, instance_id: str) -> str:
    """The name of the schedule that terminates an instance."""
    return schedule_prefix(stack_id) + instance_id


def backstop_role_name(stack_id: str) -> str:
    """The role that the schedules run under. A pool's label has no dot, so no pool's role has this name."""
    return f"gpupool-{stack_id}.backstop"


def schedules_of(session: AwsSession, region: str, stack_id: str | None) -> list[CloudResource]:
    """The schedules that one stack, or any, has in a region."""
    reply = session.call("scheduler", region, "list_schedules", NamePrefix=f"gpupool-{stack_id or ''}")
    found = []
    for each in reply.get("Schedules", []):
        if match := re.fullmatch("gpupool-([0-9a-f]{12})-i-[0-9a-f]+", each["Name"]):
            found.append(
                CloudResource("aws", "schedule", f"{each['GroupName']}/{each['Name']}", region, {ID_TAG: match[1]})
            )
    return found


def disable_schedule(session: AwsSession, instance: CloudResource) -> None:
    """Keep an instance's schedule, if it has one, from terminating it."""
    name = schedule_name(instance.tags[ID_TAG], instance.id)
    try:
        schedule = session.call("scheduler", instance.region, "get_schedule", Name=name)
    except AwsError as error:
        if error.is_absence:
            return
        raise
    kept = {key: schedule[key] for key in SCHEDULE_FIELDS if schedule.get(key)}
    session.call("scheduler", instance.region, "update_schedule", Name=name, **{**kept, "State": "DISABLED"})
