"""What ends a node from AWS's side: a schedule that terminates it, which its watchdog keeps moving on."""

from __future__ import annotations

import json
import time

import pulumi
import pulumi_aws as aws

from gpupool.clouds.aws.instances import Ec2Instance
from gpupool.clouds.aws.network import AwsRegion
from gpupool.clouds.aws.schedules import backstop_role_name, schedule_name, schedule_prefix
from gpupool.clouds.context import ClusterContext, LocatedGroup
from gpupool.clouds.tags import ID_TAG, UNSAVED_TAG
from gpupool.node.watchdog import LEASE_SECONDS, SCHEDULE_TIME
from gpupool.protocol.ledger import OVERHEAD_SECONDS

TERMINATE = "arn:aws:scheduler:::aws-sdk:ec2:terminateInstances"
INSTANCES = "arn:aws:ec2:*:*:instance/*"
LEASE_TAG = "gpupool-lease"
"""On an instance that was launched with a watchdog that renews its lease."""


def allow(*statements: dict[str, object]) -> str:
    """A policy that allows these."""
    return json.dumps({"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **each} for each in statements]})


class BackstopSchedules:
    """Declares the role that a stack's schedules run under, and a schedule for each node."""

    def __init__(self, context: ClusterContext, home: AwsRegion, instances: list[Ec2Instance]) -> None:
        self.context = context
        self._from_earlier_release = {each.id for each in instances if LEASE_TAG not in each.tags}
        self._of_this_stack = {"StringEquals": {f"aws:ResourceTag/{ID_TAG}": context.id}}
        self.role = aws.iam.Role(
            context.name_of("aws.backstop-role"),
            name=backstop_role_name(context.id),
            path="/gpupool/",
            assume_role_policy=allow({"Principal": {"Service": "scheduler.amazonaws.com"}, "Action": "sts:AssumeRole"}),
            force_detach_policies=True,
            tags=context.tags(),
            opts=home.options(),
        )
        self.policy = aws.iam.RolePolicy(
            context.name_of("aws.backstop-policy"),
            name="terminate",
            role=self.role.name,
            policy=allow(
                {"Action": ["ec2:TerminateInstances"], "Resource": INSTANCES, "Condition": self._of_this_stack}
            ),
            opts=home.options(),
        )

    def node_policy(self) -> pulumi.Output[str]:
        """The policy that lets a node renew its lease, and stop itself when its disk has unsaved results."""
        schedules = f"arn:aws:scheduler:*:*:schedule/default/{schedule_prefix(self.context.id)}*"
        one_tag = {**self._of_this_stack, "ForAllValues:StringEquals": {"aws:TagKeys": [UNSAVED_TAG]}}
        return self.role.arn.apply(
            lambda role: allow(
                {"Action": ["scheduler:GetSchedule", "scheduler:UpdateSchedule"], "Resource": schedules},
                {"Action": ["iam:PassRole"], "Resource": role},
                {"Action": ["ec2:StopInstances"], "Resource": INSTANCES, "Condition": self._of_this_stack},
                {"Action": ["ec2:CreateTags"], "Resource": INSTANCES, "Condition": one_tag},
            )
        )

    def first_seconds(self, located: LocatedGroup) -> float:
        """How long a new node's first lease lasts. Under a profile of the user's own it may be the only one."""
        placement = self.context.placement
        if located.spec.instance_profile:
            return placement.backstop
        return min(LEASE_SECONDS, placement.lifetime_of(located.pool) + OVERHEAD_SECONDS)

    def schedule(
        self, name: str, located: LocatedGroup, region: AwsRegion, instance_id: pulumi.Output[str]
    ) -> pulumi.Resource:
        """Declare the schedule that terminates one instance when its lease runs out."""

        def first_expiry(instance: str) -> str:
            # Its watchdog knows nothing of leases, and the update that installs a new one may not reach it.
            earlier = instance in self._from_earlier_release
            seconds = self.context.placement.backstop if earlier else self.first_seconds(located)
            return time.strftime(SCHEDULE_TIME, time.gmtime(time.time() + seconds))

        return aws.scheduler.Schedule(
            name,
            name=instance_id.apply(lambda instance: schedule_name(self.context.id, instance)),
            schedule_expression=instance_id.apply(first_expiry),
            schedule_expression_timezone="UTC",
            flexible_time_window={"mode": "OFF"},
            action_after_completion="DELETE",
            target={
                "arn": TERMINATE,
                "role_arn": self.role.arn,
                "input": instance_id.apply(lambda instance: json.dumps({"InstanceIds": [instance]})),
            },
            # The engine would delete it before its node. One that outlasts its node deletes itself, or `down` does.
            opts=region.options(ignore_changes=["scheduleExpression", "state"], retain_on_delete=True),
        )
