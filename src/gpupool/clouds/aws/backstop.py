"""What ends a node from AWS's side: a schedule that terminates it, which its watchdog keeps moving on."""

from __future__ import annotations

import json
import time

import pulumi
import pulumi_aws as aws

from gpupool.clouds.aws.instances import Instance
from gpupool.clouds.aws.network import Region
from gpupool.clouds.aws.schedules import backstop_role_name, schedule_name, schedule_prefix
from gpupool.clouds.context import Context, Placed
from gpupool.clouds.contract import ID_TAG, UNSAVED_TAG
from gpupool.node.watchdog import LEASE_SECONDS, SCHEDULE_TIME
from gpupool.placement.ceiling import OVERHEAD_SECONDS

_TERMINATE = "arn:aws:scheduler:::aws-sdk:ec2:terminateInstances"
_INSTANCES = "arn:aws:ec2:*:*:instance/*"
LEASE_TAG = "gpupool-lease"
"""On an instance that was launched with a watchdog that renews its lease."""


def _allow(*statements: dict[str, object]) -> str:
    return json.dumps({"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **each} for each in statements]})


class Backstop:
    """Declares the role that a stack's schedules run under, and a schedule for each node."""

    def __init__(self, context: Context, home: Region, instances: list[Instance]) -> None:
        self.context = context
        self._from_earlier_release = {each.id for each in instances if LEASE_TAG not in each.tags}
        self._of_this_stack = {"StringEquals": {f"aws:ResourceTag/{ID_TAG}": context.id}}
        self.role = aws.iam.Role(
            context.name_of("aws.backstop-role"),
            name=backstop_role_name(context.id),
            path="/gpupool/",
            assume_role_policy=_allow(
                {"Principal": {"Service": "scheduler.amazonaws.com"}, "Action": "sts:AssumeRole"}
            ),
            force_detach_policies=True,
            tags=context.tags(),
            opts=home.options(),
        )
        self.policy = aws.iam.RolePolicy(
            context.name_of("aws.backstop-policy"),
            name="terminate",
            role=self.role.name,
            policy=_allow(
                {"Action": ["ec2:TerminateInstances"], "Resource": _INSTANCES, "Condition": self._of_this_stack}
            ),
            opts=home.options(),
        )

    def node_policy(self) -> pulumi.Output[str]:
        """Lets a node renew its lease, and stop itself when its disk has results that are not saved."""
        schedules = f"arn:aws:scheduler:*:*:schedule/default/{schedule_prefix(self.context.id)}*"
        one_tag = {**self._of_this_stack, "ForAllValues:StringEquals": {"aws:TagKeys": [UNSAVED_TAG]}}
        return self.role.arn.apply(
            lambda role: _allow(
                {"Action": ["scheduler:GetSchedule", "scheduler:UpdateSchedule"], "Resource": schedules},
                {"Action": ["iam:PassRole"], "Resource": role},
                {"Action": ["ec2:StopInstances"], "Resource": _INSTANCES, "Condition": self._of_this_stack},
                {"Action": ["ec2:CreateTags"], "Resource": _INSTANCES, "Condition": one_tag},
            )
        )

    def first_seconds(self, placed: Placed) -> float:
        """How long a new node's first lease lasts. Under a profile of the user's own it may be the only one."""
        placement = self.context.placement
        if placed.spec.instance_profile:
            return placement.backstop
        return min(LEASE_SECONDS, placement.lifetime + OVERHEAD_SECONDS)

    def schedule(self, name: str, placed: Placed, region: Region, instance_id: pulumi.Output[str]) -> pulumi.Resource:
        def first_expiry(instance: str) -> str:
            # Its watchdog knows nothing of leases, and the update that installs a new one may not reach it.
            earlier = instance in self._from_earlier_release
            seconds = self.context.placement.backstop if earlier else self.first_seconds(placed)
            return time.strftime(SCHEDULE_TIME, time.gmtime(time.time() + seconds))

        return aws.scheduler.Schedule(
            name,
            name=instance_id.apply(lambda instance: schedule_name(self.context.id, instance)),
            schedule_expression=instance_id.apply(first_expiry),
            schedule_expression_timezone="UTC",
            flexible_time_window={"mode": "OFF"},
            action_after_completion="DELETE",
            target={
                "arn": _TERMINATE,
                "role_arn": self.role.arn,
                "input": instance_id.apply(lambda instance: json.dumps({"InstanceIds": [instance]})),
            },
            # The engine would delete it before its node. One that outlasts its node deletes itself, or `down` does.
            opts=region.options(ignore_changes=["scheduleExpression", "state"], retain_on_delete=True),
        )
