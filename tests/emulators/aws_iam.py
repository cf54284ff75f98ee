"""IAM's judgement of a request: which permissions it takes, and whether a role's policies give them."""

import fnmatch
import json
import re
from urllib.parse import parse_qsl
from xml.etree import ElementTree

from tests.emulators.aws_ec2 import listed, tag_set
from tests.emulators.aws_scheduler import schedule_arn

ACCOUNT = "123456789012"
S3_ACTIONS = {
    "GET": "GetObject",
    "HEAD": "GetObject",
    "PUT": "PutObject",
    "POST": "PutObject",
    "DELETE": "DeleteObject",
}


def backend(service, region):
    from moto.backends import get_backend

    return get_backend(service)[ACCOUNT][region]


def _as_list(value):
    return [value] if isinstance(value, str) else value


def _meets(operator, fact, wanted):
    if operator == "ForAllValues:StringEquals":
        return set(fact or []) <= set(wanted)
    if operator == "StringLike":
        return fact is not None and any(fnmatch.fnmatchcase(fact, each) for each in wanted)
    assert operator == "StringEquals", f"The emulator has no {operator}"
    return fact in wanted


def _holds(condition, facts):
    tests = [(operator, key, wanted) for operator, keys in condition.items() for key, wanted in keys.items()]
    return all(_meets(operator, facts.get(key), _as_list(wanted)) for operator, key, wanted in tests)


def allows(roles, action, resource, facts=None):
    """Whether the roles' policies allow an action on a resource. `facts` are the request's condition keys."""
    rules = [rule for role in roles for text in role.policies.values() for rule in json.loads(text)["Statement"]]
    return any(
        action in rule["Action"]
        and any(fnmatch.fnmatchcase(resource, each) for each in _as_list(rule["Resource"]))
        and _holds(rule.get("Condition", {}), facts or {})
        for rule in rules
    )


def roles_of_profile(name):
    profile = backend("iam", "aws").instance_profiles.get(name)
    return profile.roles if profile else []


def _ec2_arn(region, kind, name="*"):
    return f"arn:aws:ec2:{region}:{ACCOUNT}:{kind}/{name}"


def _facts(key, tags):
    return {f"aws:{key}/{each['key']}": each["value"] for each in tags}


def existing(region, name):
    """The ARN of an EC2 resource, and its condition keys. A spot request has the tags of its instance."""
    kinds = {"i": "instance", "sir": "spot-instances-request", "eipalloc": "elastic-ip", "eni": "network-interface"}
    tags = backend("ec2", region).tags.get(name.replace("sir-", "i-"), {})
    facts = {f"aws:ResourceTag/{key}": value for key, value in tags.items()}
    return _ec2_arn(region, kinds[name.partition("-")[0]], name), facts


def _launch_permissions(region, fields):
    """RunInstances is judged once for each thing that it uses or makes."""
    tags = {kind: tag_set(fields, kind) for key, kind in fields.items() if key.endswith(".ResourceType")}
    instance = _facts("RequestTag", tags.get("instance", [])) | {"ec2:InstanceType": fields["InstanceType"]}
    yield "ec2:RunInstances", _ec2_arn(region, "instance"), instance
    used = [("image", fields["ImageId"]), ("volume", "*"), ("network-interface", "*")]
    used += [("subnet", value) for key, value in fields.items() if key.endswith("SubnetId")]
    used += [("security-group", each) for each in listed(fields, r"(NetworkInterface\.\d+\.)?SecurityGroupId")]
    if template := fields.get("LaunchTemplate.LaunchTemplateId"):
        used.append(("launch-template", template))
    if group := fields.get("Placement.GroupName"):
        used.append(("placement-group", group))
    for kind, name in used:
        yield "ec2:RunInstances", _ec2_arn(region, kind, name), {}
    for kind in tags:
        yield "ec2:CreateTags", _ec2_arn(region, kind), {"ec2:CreateAction": "RunInstances"}
    for role in roles_of_profile(fields.get("IamInstanceProfile.Name")):
        yield "iam:PassRole", role.arn, {}


def ec2_permissions(action, region, fields):
    """What a request to EC2 needs, as triples of an action, a resource and the condition keys."""
    if action == "RunInstances":
        spot_role = [each for each in permissions("ec2", action, fields) if each[0].startswith("iam:")]
        return [*_launch_permissions(region, fields), *spot_role]
    named = r"(InstanceId|ResourceId|SpotInstanceRequestId)\.\d+|AllocationId|NetworkInterfaceId"
    names = [value for key, value in fields.items() if re.fullmatch(named, key)]
    if action.startswith("Describe") or not names:
        return [(f"ec2:{action}", "*", {})]
    new_tags = {"aws:TagKeys": [value for key, value in fields.items() if re.fullmatch(r"Tag\.\d+\.Key", key)]}
    return [(f"ec2:{action}", arn, facts | new_tags) for arn, facts in (existing(region, name) for name in names)]


def _iam_arn(kind, name, path=None):
    """IAM judges a request for something that does not exist by an ARN with no path."""
    iam = backend("iam", "aws")
    held = iam.roles if kind == "role" else iam.instance_profiles
    path = path or next((each.path for each in held.values() if each.name == name), "/")
    return f"arn:aws:iam::{ACCOUNT}:{kind}{path}{name}"


def repository_arn(region, name):
    return f"arn:aws:ecr:{region}:{ACCOUNT}:repository/{name}"


def permissions(service, action, fields):
    """What a request needs, as pairs of an action and a resource. None is a resource that is not checked."""
    resource = None
    if service == "iam" and "InstanceProfileName" in fields:
        resource = _iam_arn("instance-profile", fields["InstanceProfileName"], fields.get("Path"))
    elif service == "iam" and "RoleName" in fields:
        resource = _iam_arn("role", fields["RoleName"], fields.get("Path"))
    elif service == "scheduler" and "Name" in fields:
        resource = schedule_arn("region", fields["Name"])
    elif service == "ecr" and "repositoryName" in fields:
        resource = repository_arn("region", fields["repositoryName"])
    elif service == "secretsmanager" and fields.keys() & {"SecretId", "Name"}:
        name = fields.get("SecretId") or fields["Name"]
        resource = name if name.startswith("arn:") else f"arn:aws:secretsmanager:region:{ACCOUNT}:secret:{name}"
    yield f"{service}:{action}", resource
    if action == "CreateSecret" and fields.get("Tags"):
        yield "secretsmanager:TagResource", resource
    if service == "scheduler" and "Target" in fields:
        yield "iam:PassRole", fields["Target"]["RoleArn"]
    if action == "AddRoleToInstanceProfile":
        yield "iam:PassRole", _iam_arn("role", fields["RoleName"])
    if fields.get("InstanceMarketOptions.MarketType") == "spot":
        # An account's first spot request makes this role, with the caller's rights.
        role = _iam_arn("role", "AWSServiceRoleForEC2Spot", "/aws-service-role/spot.amazonaws.com/")
        yield "iam:CreateServiceLinkedRole", role


def s3_permissions(verb, fields):
    """What a request to S3 needs, as pairs of an action and a resource."""
    bucket, _, key = fields["path"][1:].partition("/")
    arn = f"arn:aws:s3:::{bucket}"
    query = dict(parse_qsl(fields["query"].decode(), keep_blank_values=True))
    if key and verb == "DELETE" and "uploadId" in query:
        return [("s3:AbortMultipartUpload", f"{arn}/{key}")]
    if key:
        return [(f"s3:{S3_ACTIONS[verb]}{'Tagging' if 'tagging' in query else ''}", f"{arn}/{key}")]
    if "delete" in query:
        keys = ElementTree.fromstring(fields["body"]).iterfind(".//{*}Key")
        return [("s3:DeleteObject", f"{arn}/{each.text}") for each in keys]
    if verb == "HEAD" or (verb == "GET" and (not query or query.keys() & {"list-type", "prefix"})):
        return [("s3:ListBucket", arn)]
    return [("s3:*", arn)]  # the bucket's own settings
