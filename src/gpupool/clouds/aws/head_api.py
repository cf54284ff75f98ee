"""What a pool's head asks of AWS, in its own region. `aws/range.py` declares the role that allows just this."""

from __future__ import annotations

import base64
import functools
import gzip
import http.client
import json
import os
import re
import time
import urllib.error
import uuid
from collections.abc import Mapping
from urllib.parse import urlencode
from urllib.request import Request
from xml.etree import ElementTree

from gpupool.clouds.aws import error_patterns
from gpupool.clouds.tags import ID_TAG, LAUNCH_TAG, POOL_TAG, UNSAVED_TAG
from gpupool.node import watchdog
from gpupool.node.aws_signing import sign
from gpupool.node.head.cloud.api import CloudApi, CloudRefusal, Instance, InstanceState, LaunchRequest, RefusalKind
from gpupool.protocol.scaling import CloudRange
from gpupool.util.web import opener

ANSWER_SECONDS = 60
LAUNCH_TOKEN = "<launch>"
"""Stands in a template's tags for the token of a launch."""
STATES: dict[str, InstanceState] = {
    "pending": "running",
    "running": "running",
    "stopping": "stopped",
    "stopped": "stopped",
    "shutting-down": "ending",
}
"""The states of an instance that is not terminated yet."""
# The order matters: AWS sends a lack of stock as a 5xx, and throttling as a `LimitExceeded`.
_KINDS: list[tuple[str, RefusalKind]] = [
    (error_patterns.OVER_CPU_QUOTA, "quota"),
    (f"{error_patterns.OUT_OF_STOCK}|InsufficientFreeAddressesInSubnet", "stock"),
    (error_patterns.OVER_ANY_QUOTA, "quota"),
    (error_patterns.DENIED, "denied"),
    ("|".join(error_patterns.TRANSIENT.values()), "transient"),
]


class AwsRefusal(CloudRefusal):
    """`code` is AWS's name for the error."""

    def __init__(self, code: str, message: str, status: int) -> None:
        kinds = (kind for pattern, kind in _KINDS if re.search(pattern, f"{code}: {message} StatusCode: {status}"))
        kind: RefusalKind = next(kinds, "other")
        # What it says of stock is a paragraph of advice, and a denial ends in a page of ciphertext.
        said = message.partition(" Encoded authorization")[0]
        super().__init__(f"out of stock ({code})" if kind == "stock" else f"{code}: {said}", kind)
        self.code = code


def _refusal_of(error: urllib.error.HTTPError) -> AwsRefusal:
    """EC2 answers in XML, and the other services in JSON, with the code in a header or in the body."""
    body = error.read().decode(errors="replace")
    code = re.search(r'(?:<Code>|"__type": ?")([\w.]+)', body)
    message = re.search(r'(?:<Message>|"[Mm]essage": ?")([^<"]*)', body)
    named = code[1] if code else error.headers.get("x-amzn-ErrorType", "").partition(":")[0]
    return AwsRefusal(named, message[1] if message else body[:300], error.code)


def _instance_of(item: ElementTree.Element) -> Instance:
    tags = {tag.findtext("{*}key"): tag.findtext("{*}value", "") for tag in item.findall("{*}tagSet/{*}item")}
    return Instance(
        id=item.findtext("{*}instanceId", ""),
        launch=tags[LAUNCH_TAG],
        state=STATES.get(item.findtext("{*}instanceState/{*}name", ""), "ending"),
        private_host=item.findtext("{*}privateIpAddress"),
        public_host=item.findtext("{*}ipAddress"),
        has_unsaved_results=UNSAVED_TAG in tags,
        spot_request=item.findtext("{*}spotInstanceRequestId"),
        interface=_first_interface(item),
    )


def _first_interface(item: ElementTree.Element) -> str | None:
    for card in item.findall("{*}networkInterfaceSet/{*}item"):
        if card.findtext("{*}attachment/{*}deviceIndex") == "0":
            return card.findtext("{*}networkInterfaceId")
    return None


class KindApi(CloudApi):
    """EC2, EventBridge Scheduler and Secrets Manager. botocore has checked and spelled out each template's request."""

    # EC2 allows 5 launches at once in a region, and then 2 a second.
    launch_pause = 0.6
    listing_lag = 120

    def __init__(self) -> None:
        self._opener = opener()

    @functools.cached_property
    def _region(self) -> str:
        return watchdog.metadata("aws", "placement/region")

    def _send(self, service: str, method: str, path: str, body: bytes, headers: Mapping[str, str]) -> bytes:
        try:
            endpoint = os.environ.get("AWS_ENDPOINT_URL", f"https://{service}.{self._region}.amazonaws.com")
            request = Request(endpoint.rstrip("/") + path, body or None, dict(headers), method=method)
            signed = sign(request, service, self._region, watchdog.aws_keys())
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise CloudRefusal(f"the head's metadata service gave no credentials: {error}", "transient") from None
        try:
            with self._opener.open(signed, timeout=ANSWER_SECONDS) as reply:
                return reply.read()
        except urllib.error.HTTPError as error:
            raise _refusal_of(error) from None
        except (OSError, http.client.HTTPException) as error:
            raise CloudRefusal(f"AWS did not answer: {error}", "transient") from None

    def _ec2(self, action: str, fields: Mapping[str, object]) -> ElementTree.Element:
        body = urlencode({**fields, "Action": action, "Version": "2016-11-15"}).encode()
        headers = {"Content-Type": "application/x-www-form-urlencoded"}
        return ElementTree.fromstring(self._send("ec2", "POST", "/", body, headers))

    def _schedule(self, pool: CloudRange, instance: Instance, method: str, fields: object, unless: str) -> None:
        path = f"/schedules/{pool.details['schedule_prefix']}{instance.id}"
        body = json.dumps(fields).encode() if fields else b""
        try:
            self._send("scheduler", method, path, body, {"Content-Type": "application/json"})
        except AwsRefusal as refusal:
            if refusal.code != unless:
                raise

    def _secrets_manager(self, action: str, fields: Mapping[str, str]) -> bytes:
        headers = {"Content-Type": "application/x-amz-json-1.1", "X-Amz-Target": f"secretsmanager.{action}"}
        return self._send("secretsmanager", "POST", "/", json.dumps(fields).encode(), headers)

    def launch(self, pool: CloudRange, request: LaunchRequest) -> list[str]:
        """RunInstances, with as many at least as at most."""
        template = request.template
        given: dict[str, object] = json.loads(template.request)
        fields = {key: request.launch if value == LAUNCH_TOKEN else value for key, value in given.items()}
        fields["MinCount"] = fields["MaxCount"] = request.count
        fields["ClientToken"] = f"{pool.stack_id}-{request.launch}-{request.number}"
        fields["UserData"] = base64.b64encode(gzip.compress(request.user_data.encode(), mtime=0)).decode()
        if template.placement and request.count > 1:
            fields["Placement.GroupName"] = template.placement
        reply = self._ec2("RunInstances", fields)
        return sorted(item.findtext("{*}instanceId", "") for item in reply.findall("{*}instancesSet/{*}item"))

    def instances(self, pool: CloudRange) -> list[Instance]:
        """DescribeInstances, which has those that ended in the last hour too."""
        filters = {f"tag:{ID_TAG}": pool.stack_id, f"tag:{POOL_TAG}": pool.label, "tag-key": LAUNCH_TAG}
        fields: dict[str, object] = {"MaxResults": 1000}
        for number, (name, value) in enumerate(filters.items(), 1):
            fields |= {f"Filter.{number}.Name": name, f"Filter.{number}.Value.1": value}
        found: list[Instance] = []
        while True:
            page = self._ec2("DescribeInstances", fields)
            found += map(_instance_of, page.findall("{*}reservationSet/{*}item/{*}instancesSet/{*}item"))
            if not (token := page.findtext("{*}nextToken")):
                return found
            fields["NextToken"] = token

    def end(self, instance: Instance) -> None:
        """TerminateInstances."""
        self._ec2("TerminateInstances", {"InstanceId.1": instance.id})

    def equip(self, pool: CloudRange, instance: Instance, node: str) -> None:
        """Give it its backstop, and its Elastic IP if it has several network cards and so no address of its own."""
        due = time.gmtime(time.time() + float(pool.details["first_lease_seconds"]))
        schedule = {
            "ClientToken": str(uuid.uuid4()),
            "ScheduleExpression": time.strftime(watchdog.SCHEDULE_TIME, due),
            "ScheduleExpressionTimezone": "UTC",
            "FlexibleTimeWindow": {"Mode": "OFF"},
            "ActionAfterCompletion": "DELETE",
            "Target": {
                "Arn": pool.details["backstop_target"],
                "RoleArn": pool.details["backstop_role"],
                "Input": json.dumps({"InstanceIds": [instance.id]}),
            },
        }
        self._schedule(pool, instance, "POST", schedule, unless="ConflictException")
        if (address := pool.details.get(f"address {node}")) and not instance.public_host:
            # The last node of its name may still be shutting down.
            fields = {"AllocationId": address, "NetworkInterfaceId": instance.interface, "AllowReassociation": "true"}
            self._ec2("AssociateAddress", fields)

    def clear_up(self, pool: CloudRange, instance: Instance) -> None:
        """Delete its backstop, and cancel its spot request, which would count against the quota for a while."""
        self._schedule(pool, instance, "DELETE", None, unless="ResourceNotFoundException")
        if instance.spot_request:
            self._ec2("CancelSpotInstanceRequests", {"SpotInstanceRequestId.1": instance.spot_request})

    def read_secret(self, pool: CloudRange) -> str | None:
        """GetSecretValue."""
        try:
            return json.loads(self._secrets_manager("GetSecretValue", {"SecretId": pool.secret}))["SecretString"]
        except AwsRefusal as refusal:
            if refusal.code != "ResourceNotFoundException":
                raise
            return None

    def write_secret(self, pool: CloudRange, text: str) -> None:
        """PutSecretValue."""
        fields = {"SecretId": pool.secret, "SecretString": text, "ClientRequestToken": str(uuid.uuid4())}
        self._secrets_manager("PutSecretValue", fields)
