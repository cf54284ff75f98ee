"""AWS on loopback: moto, behind a front that adds what moto lacks and keeps a record."""

import base64
import fnmatch
import functools
import gzip
import io
import json
import logging
import os
import re
import socket
import threading
from urllib.parse import parse_qsl
from xml.etree import ElementTree

from werkzeug.exceptions import ClientDisconnected
from werkzeug.serving import make_server
from werkzeug.test import run_wsgi_app
from werkzeug.wrappers import Request as Incoming
from werkzeug.wrappers import Response

from tests.emulators import Emulator, Instance, Request, plugin_environment
from tests.emulators.aws_ec2 import Ec2, Refusal, listed, xml
from tests.emulators.aws_ecr import Ecr
from tests.emulators.aws_images import Images
from tests.emulators.aws_scheduler import JsonRefusal, Scheduler, due_at, read_request, schedule_arn

ACCOUNT = "123456789012"
S3_ACTIONS = {
    "GET": "GetObject",
    "HEAD": "GetObject",
    "PUT": "PutObject",
    "POST": "PutObject",
    "DELETE": "DeleteObject",
}
logging.getLogger("werkzeug").setLevel(logging.ERROR)
os.environ["MOTO_EC2_LOAD_DEFAULT_AMIS"] = "false"


def backend(service, region):
    from moto.backends import get_backend

    return get_backend(service)[ACCOUNT][region]


def _holds_a_role(name):
    profile = backend("iam", "aws").instance_profiles.get(name)
    return bool(profile and profile.roles)


def _scheduler_role(arn):
    """The role of this ARN, if it exists and trusts the scheduler."""
    roles = [each for each in backend("iam", "aws").roles.values() if each.arn == arn]
    return next((each for each in roles if "scheduler.amazonaws.com" in each.assume_role_policy_document), None)


def _allows(roles, action, resource, tags=None):
    """Whether the roles' policies allow an action on a resource with these tags."""
    facts = {f"aws:ResourceTag/{key}": value for key, value in (tags or {}).items()}
    for rule in [rule for role in roles for text in role.policies.values() for rule in json.loads(text)["Statement"]]:
        conditions = rule.get("Condition", {}).get("StringEquals", {})
        met = all(facts.get(key) == value for key, value in conditions.items())
        patterns = [rule["Resource"]] if isinstance(rule["Resource"], str) else rule["Resource"]
        if met and action in rule["Action"] and any(fnmatch.fnmatchcase(resource, each) for each in patterns):
            return True
    return False


class S3Refusal(Refusal):
    def response(self):
        return Response(xml({"Error": {"Code": self.code, "Message": str(self)}}), self.status, content_type="text/xml")


def _denial(service):
    if service == "ec2":
        return Refusal("UnauthorizedOperation", "You are not authorized to perform this operation.", 403)
    if service in ("scheduler", "ecr"):
        return JsonRefusal("AccessDeniedException", "You are not authorized to perform this operation.", 403)
    return S3Refusal("AccessDenied", "Access Denied", 403)


def _iam_arn(kind, name, path=None):
    """IAM judges a request for something that does not exist by an ARN with no path."""
    iam = backend("iam", "aws")
    held = iam.roles if kind == "role" else iam.instance_profiles
    path = path or next((each.path for each in held.values() if each.name == name), "/")
    return f"arn:aws:iam::{ACCOUNT}:{kind}{path}{name}"


def _repository_arn(region, name):
    return f"arn:aws:ecr:{region}:{ACCOUNT}:repository/{name}"


def _permissions(service, action, fields):
    """What a request needs, as pairs of an action and a resource. None is a resource that is not checked."""
    resource = None
    if service == "iam" and "InstanceProfileName" in fields:
        resource = _iam_arn("instance-profile", fields["InstanceProfileName"], fields.get("Path"))
    elif service == "iam" and "RoleName" in fields:
        resource = _iam_arn("role", fields["RoleName"], fields.get("Path"))
    elif service == "scheduler" and "Name" in fields:
        resource = schedule_arn("region", fields["Name"])
    elif service == "ecr" and "repositoryName" in fields:
        resource = _repository_arn("region", fields["repositoryName"])
    yield f"{service}:{action}", resource
    if service == "scheduler" and "Target" in fields:
        yield "iam:PassRole", fields["Target"]["RoleArn"]
    if action == "AddRoleToInstanceProfile":
        yield "iam:PassRole", _iam_arn("role", fields["RoleName"])
    if fields.get("InstanceMarketOptions.MarketType") == "spot":
        # An account's first spot request makes this role, with the caller's rights.
        role = _iam_arn("role", "AWSServiceRoleForEC2Spot", "/aws-service-role/spot.amazonaws.com/")
        yield "iam:CreateServiceLinkedRole", role


def _s3_permissions(verb, fields):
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


class Aws(Emulator):
    name = "aws"

    def __init__(self, host="127.0.0.1"):
        from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app

        super().__init__()
        self.host, self.moto = host, DomainDispatcherApplication(create_backend_app)
        ec2_of = functools.partial(backend, "ec2")
        self.images = Images(ec2_of, lambda *captured: self.on_capture(*captured))
        self.ec2 = Ec2(self.strikes, ec2_of, self.images)
        self.containers = Ecr()
        self.scheduler = Scheduler(_scheduler_role)
        self.violations, self.quotas = [], {}
        self.default_quotas = {}
        """Those that were never applied to the account, which GetServiceQuota does not know."""
        self.needed = set()
        """Each permission that the user's requests took, as its action and, within IAM, its resource."""
        self.foreign = {}
        """The buckets of other accounts, each with whether its owner has opened it to everyone."""
        self._given, self._lock = set(), threading.RLock()

    def __enter__(self):
        self._server = make_server(self.host, 0, self._serve, threaded=True)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        from moto.core.base_backend import BackendDict

        self._server.shutdown()
        BackendDict.reset()

    @property
    def env(self):
        keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
        return {**plugin_environment(), **keys, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}"}

    def client(self, service, region="us-east-1"):
        """For a test's own requests, which the manual's policy need not allow."""
        import boto3
        from botocore.config import Config

        keys = {"aws_access_key_id": "admin", "aws_secret_access_key": "test"}
        url = f"http://127.0.0.1:{self.port}"
        return boto3.client(service, region, endpoint_url=url, config=Config(proxies={}), **keys)

    def instances(self):
        with self._lock:
            return [
                Instance(
                    id=each.id,
                    zone=raw["Placement.AvailabilityZone"],
                    machine_type=each.instance_type,
                    user_data=gzip.decompress(base64.b64decode(raw["UserData"])).decode() if "UserData" in raw else "",
                    public_ip=each.public_ip,
                    private_ip=each.private_ip,
                    tags={tag["key"]: tag["value"] for tag in each.get_tags()},
                    raw=raw,
                    image=raw.get("image"),
                )
                for each, raw in self.ec2.live()
                if each.state == "running"
            ]

    def terminate(self, instance_id):
        with self._lock:
            self.ec2.end(next(each for each, _ in self.ec2.live() if each.id == instance_id))

    def stop(self, instance_id):
        with self._lock:
            next(each for each, _ in self.ec2.live() if each.id == instance_id).stop()

    def finish_ending(self):
        with self._lock:
            self.ec2.finish_ending()

    def shut_down(self, instance):
        """What a guest's poweroff leads to. A one-time spot instance cannot stop."""
        if instance.raw.get("InstanceInitiatedShutdownBehavior") == "terminate" or self.ec2.is_spot(instance.raw):
            self.terminate(instance.id)

    def start(self, instance_id):
        with self._lock:
            next(each for each, _ in self.ec2.live() if each.id == instance_id).start()

    def backstop(self, instance):
        """When an enabled schedule will terminate an instance, or None."""
        with self._lock:
            enabled = [each for each in self.scheduler.schedules.values() if each["State"] == "ENABLED"]
            return min((due_at(each) for each in enabled if instance.id in each["Target"]["Input"]), default=None)

    def run_backstops(self, now):
        """Carry out the schedules that are due by `now`, as far as their roles allow."""
        with self._lock:
            for key, schedule in [*self.scheduler.schedules.items()]:
                if schedule["State"] != "ENABLED" or due_at(schedule) > now:
                    continue
                target = schedule["Target"]
                assert target["Arn"] == "arn:aws:scheduler:::aws-sdk:ec2:terminateInstances"
                role, names = _scheduler_role(target["RoleArn"]), json.loads(target["Input"])["InstanceIds"]
                if role and all(self._may_touch([role], "ec2:TerminateInstances", key[0], name) for name in names):
                    for name in names:
                        self.terminate(name)
                if schedule["ActionAfterCompletion"] == "DELETE":
                    del self.scheduler.schedules[key]

    def _may_touch(self, roles, action, region, instance_id):
        for each, raw in self.ec2.live():
            if each.id == instance_id and raw["Placement.AvailabilityZone"][:-1] == region:
                tags = {tag["key"]: tag["value"] for tag in each.get_tags()}
                return _allows(roles, action, f"arn:aws:ec2:{region}:{ACCOUNT}:instance/{instance_id}", tags)
        return False

    def create_foreign_bucket(self, name, region, is_open):
        """A bucket of another account's."""
        from moto.backends import get_backend

        get_backend("s3")["210987654321"]["aws"].create_bucket(name, region)
        self.foreign[name] = is_open

    def new_image(self):
        self.ec2.image_version += 1

    def clear_faults(self):
        super().clear_faults()
        self.ec2.stock.clear()
        self.ec2.scripts.clear()

    def _listing(self):
        with self._lock:
            iam = backend("iam", "aws")
            named = [*(f"role/{role.name}" for role in iam.roles.values()), *iam.instance_profiles]
            named += [f"schedule/{name}" for _, name in self.scheduler.schedules]
            return {*self.ec2.listing(), *named, *(f"buckets/{name}" for name in backend("s3", "aws").buckets)}

    def keep(self):
        """Count all that exists now as the user's own, which `leftovers` leaves out."""
        self._given = self._listing()

    def leftovers(self):
        return sorted(self._listing() - self._given)

    def metadata(self, instance, path):
        """What the instance's metadata service says, or None."""
        keys = {"AccessKeyId": instance.id, "SecretAccessKey": "test", "Token": "test"}
        return {
            "/latest/api/token": "token",
            "/latest/meta-data/instance-id": instance.id,
            "/latest/meta-data/placement/region": instance.zone[:-1],
            "/latest/meta-data/iam/security-credentials/": "role",
            "/latest/meta-data/iam/security-credentials/role": json.dumps(keys),
        }.get(path)

    def _serve(self, environ, start_response):
        incoming = Incoming(environ)
        try:
            content = incoming.get_data()
        except ClientDisconnected:
            return S3Refusal("IncompleteBody", "The body is shorter than its length.").response()(
                environ, start_response
            )
        signed = re.search(r"Credential=([^/]+)/\d+/([^/]+)/([^/]+)/", incoming.headers.get("Authorization", ""))
        key, region, service = signed.groups() if signed else ("", "", "")
        if target := incoming.headers.get("X-Amz-Target"):
            action, fields = target.partition(".")[2], json.loads(content)
        elif service == "scheduler":
            action, fields = read_request(incoming, content)
        elif service == "s3":
            action, fields = incoming.method, {"path": incoming.path, "query": incoming.query_string, "body": content}
            fields["owner"] = incoming.headers.get("X-Amz-Expected-Bucket-Owner")
        else:
            fields = dict(parse_qsl(content.decode(), keep_blank_values=True))
            action = fields.get("Action")

        def forward(changed=None):
            return self._forward(environ, content if changed is None else changed)

        self.record(Request(f"{service}:{action}", region, fields))
        with self._lock:
            try:
                if service in ("ec2", "scheduler") and self.strikes("denied", region):
                    raise _denial(service)
                if key not in ("test", "admin") and not self._node_may(key, service, action, region, fields):
                    raise _denial(service)
                if key == "test":
                    self.needed.update(_permissions(service, action, fields))
                if service == "ecr":
                    response = self.containers.handle(action, region, fields, key)
                else:
                    response = self._answer(service, action, region, fields, forward)
            except Refusal as refusal:
                response = refusal.response()
        if self.loses_answer(f"{service}:{action}"):
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        return response(environ, start_response)

    def _forward(self, environ, content):
        environ = {**environ, "wsgi.input": io.BytesIO(content), "CONTENT_LENGTH": str(len(content))}
        environ.pop("werkzeug.request", None)
        environ.pop("HTTP_TRANSFER_ENCODING", None)
        # An S3 key may hold a newline, which moto's routes do not match.
        environ["PATH_INFO"] = environ["PATH_INFO"].replace("\n", "%0A")
        body, status, headers = run_wsgi_app(self.moto, environ, buffered=True)
        # No bytes for a HEAD: they would overwrite the length that its answer states.
        response = Response([] if environ["REQUEST_METHOD"] == "HEAD" else b"".join(body), status, headers)
        if response.status_code == 500:
            self.violations.append(f"moto failed on {content[:300]}")
            response.status_code = 400
        return response

    def _answer(self, service, action, region, fields, forward):
        if service == "ec2":
            return self.ec2.handle(action, region, fields, forward)
        if service == "scheduler":
            return self.scheduler.handle(action, region, fields)
        if service == "s3":
            return self._s3(action, fields, forward)
        if action == "RemoveRoleFromInstanceProfile" and not _holds_a_role(fields["InstanceProfileName"]):
            # The provider repeats a request whose answer it lost, and moto would crash.
            error = xml({"Error": {"Code": "NoSuchEntity", "Message": "The profile holds no such role."}})
            return Response(f"<ErrorResponse>{error}</ErrorResponse>", 404, content_type="text/xml")
        if action == "GetParameter" and re.fullmatch(
            r"/aws/service/(canonical|deeplearning)/.*/ami-id", fields["Name"]
        ):
            reply = {"Parameter": {"Name": fields["Name"], "Value": self.ec2.image(region, fields["Name"])}}
        elif action == "GetAWSDefaultServiceQuota":
            reply = {"Quota": {"Value": self.default_quotas[fields["QuotaCode"]]}}
        elif action == "GetServiceQuota" and fields["QuotaCode"] in self.default_quotas:
            error = {"__type": "NoSuchResourceException", "Message": "The specified resource does not exist."}
            return Response(json.dumps(error), 400, content_type="application/x-amz-json-1.1")
        elif action == "GetServiceQuota":
            reply = {"Quota": {"Value": self.quotas.get(fields["QuotaCode"], 10_000)}}
        else:
            return forward()
        return Response(json.dumps(reply), content_type="application/x-amz-json-1.1")

    def _s3(self, action, fields, forward):
        """The provider tags a bucket as it creates it, and reads the tags through S3 Control."""
        s3 = backend("s3", "aws")
        if fields["path"].startswith("/v20180820/tags/"):
            tags = s3.get_bucket_tagging(fields["path"].rpartition(":")[2])["Tags"]
            items = "".join(f"<Tag>{xml(tag)}</Tag>" for tag in tags)
            return Response(f"<ListTagsForResourceResult><Tags>{items}</Tags></ListTagsForResourceResult>")
        bucket = fields["path"].split("/")[1]
        if bucket in self.foreign and (fields["owner"] == ACCOUNT or not self.foreign[bucket]):
            denial = _denial("s3").response()
            denial.headers["x-amz-bucket-region"] = s3.get_bucket(bucket).region_name
            return denial
        about_objects = fields["path"].strip("/").count("/") or b"list-type" in fields["query"]
        if about_objects and self.strikes("bucket"):
            raise S3Refusal("ServiceUnavailable", "Please try again.", 503)
        response = forward()
        if fields["body"].startswith(b"<CreateBucketConfiguration") and b"<Tag>" in fields["body"]:
            pairs = re.findall("<Key>(.*?)</Key><Value>(.*?)</Value>", fields["body"].decode())
            s3.put_bucket_tagging(fields["path"][1:], dict(pairs))
        return response

    def registry_lets_in(self, user, password, host, name, writes):
        """Whether ECR would serve a request about a repository, or with no `name` one that only checks the login."""
        key, region = self.containers.holders.get(password), host.split(".")[3]
        if user != "AWS" or not key or (name and (region, name) not in self.containers.repositories):
            return False
        pushing = ["ecr:InitiateLayerUpload", "ecr:UploadLayerPart", "ecr:CompleteLayerUpload", "ecr:PutImage"]
        actions = pushing if writes else ["ecr:BatchGetImage", "ecr:GetDownloadUrlForLayer"]
        needed = [(action, _repository_arn(region, name)) for action in actions if name]
        with self._lock:
            if key == "test":
                self.needed.update(needed)
            return key == "test" or all(_allows(self._roles_of(key), *each) for each in needed)

    def _roles_of(self, key):
        raw = next((raw for each, raw in self.ec2.live() if each.id == key), {})
        profile = backend("iam", "aws").instance_profiles.get(raw.get("IamInstanceProfile.Name"))
        return profile.roles if profile else []

    def _node_may(self, key, service, action, region, fields):
        """A node's key is its instance's id, and may do what its role's policy says."""
        roles = self._roles_of(key)
        if service == "ecr":
            return _allows(roles, f"ecr:{action}", "*")
        if service == "s3":
            return all(_allows(roles, *needed) for needed in _s3_permissions(action, fields))
        if service == "scheduler":
            return all(_allows(roles, *needed) for needed in _permissions(service, action, fields))
        names = listed(fields, "(InstanceId|ResourceId)")
        return bool(names) and all(self._may_touch(roles, f"{service}:{action}", region, name) for name in names)
