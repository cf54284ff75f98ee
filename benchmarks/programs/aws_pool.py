"""The resources of a 100-node pool, written out by hand, for the preview to be measured against."""

import base64
import json
import os

import pulumi
import pulumi_aws as aws

tags = {"team": "bench", "stack": "big", "pool": "train", "owner": "me"}
on = pulumi.ResourceOptions(provider=aws.Provider("aws", region="us-east-2", max_retries=3))
parameter = "/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
expiry = {"id": "expire", "enabled": True, "expiration": {"days": 30}}
aws.s3.Bucket("results", bucket="results", lifecycle_rules=[expiry], tags=tags, opts=on)


def policy(**statement):
    return json.dumps({"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **statement}]})


trust = policy(Principal={"Service": "ec2.amazonaws.com"}, Action="sts:AssumeRole")
role = aws.iam.Role("role", assume_role_policy=trust, tags=tags, opts=on)
aws.iam.RolePolicy("policy", role=role.name, policy=policy(Action="s3:*", Resource="arn:aws:s3:::results/*"), opts=on)
profile = aws.iam.InstanceProfile("profile", role=role.name, tags=tags, opts=on)
vpc = aws.ec2.Vpc("vpc", cidr_block="10.77.0.0/16", tags=tags, opts=on)
gateway = aws.ec2.InternetGateway("gateway", vpc_id=vpc.id, tags=tags, opts=on)
routes = [{"cidr_block": "0.0.0.0/0", "gateway_id": gateway.id}]
aws.ec2.DefaultRouteTable("routes", default_route_table_id=vpc.default_route_table_id, routes=routes, opts=on)
subnet = aws.ec2.Subnet("subnet", vpc_id=vpc.id, cidr_block="10.77.0.0/20", availability_zone="us-east-2a", opts=on)
anything = {"protocol": "-1", "from_port": 0, "to_port": 0, "self": True}
ssh = {"protocol": "tcp", "from_port": 22, "to_port": 22, "cidr_blocks": ["0.0.0.0/0"]}
firewall = aws.ec2.SecurityGroup("firewall", vpc_id=vpc.id, ingress=[ssh, anything], egress=[anything], opts=on)
nodes = [
    aws.ec2.Instance(
        f"node-{index}",
        ami=f"resolve:ssm:{parameter}",
        instance_type="g6.xlarge",
        availability_zone="us-east-2a",
        subnet_id=subnet.id,
        vpc_security_group_ids=[firewall.id],
        associate_public_ip_address=True,
        iam_instance_profile=profile.name,
        instance_initiated_shutdown_behavior="terminate",
        metadata_options={"http_tokens": "required", "http_endpoint": "enabled"},
        root_block_device={"volume_size": 200, "volume_type": "gp3", "throughput": 500, "encrypted": True},
        user_data_base64=pulumi.Output.secret(base64.b64encode(os.urandom(4500)).decode()),
        tags=tags,
        volume_tags=tags,
        opts=on,
    )
    for index in range(100)
]

trust = policy(Principal={"Service": "scheduler.amazonaws.com"}, Action="sts:AssumeRole")
backstop = aws.iam.Role("backstop", assume_role_policy=trust, tags=tags, opts=on)
terminate = policy(Action="ec2:TerminateInstances", Resource="arn:aws:ec2:*:*:instance/*")
aws.iam.RolePolicy("terminate", role=backstop.name, policy=terminate, opts=on)
renew = backstop.arn.apply(lambda arn: policy(Action="iam:PassRole", Resource=arn))
aws.iam.RolePolicy("renew", role=role.name, policy=renew, opts=on)
for index, node in enumerate(nodes):
    aws.scheduler.Schedule(
        f"schedule-{index}",
        name=node.id,
        schedule_expression="at(2100-01-01T00:00:00)",
        schedule_expression_timezone="UTC",
        flexible_time_window={"mode": "OFF"},
        action_after_completion="DELETE",
        target={
            "arn": "arn:aws:scheduler:::aws-sdk:ec2:terminateInstances",
            "role_arn": backstop.arn,
            "input": pulumi.Output.json_dumps({"InstanceIds": [node.id]}),
        },
        opts=on,
    )
pulumi.export("nodes", [{"host": node.public_ip, "private": node.private_ip, "id": node.id} for node in nodes])
