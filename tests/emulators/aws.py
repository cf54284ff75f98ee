"""AWS on loopback: moto, behind a front that adds what moto lacks and keeps a record."""

import base64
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

from werkzeug.exceptions import ClientDisconnected
from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.test import run_wsgi_app
from werkzeug.wrappers import Request as Incoming
from werkzeug.wrappers import Response

from tests.emulators import Emulator, Instance, Request, aws_iam, plugin_environment
from tests.emulators.aws_ec2 import Ec2, Refusal, xml
from tests.emulators.aws_ecr import Ecr
from tests.emulators.aws_iam import ACCOUNT, allows, backend
from tests.emulators.aws_images import Images
from tests.emulators.aws_scheduler import JsonRefusal, Scheduler, due_at, read_request

logging.getLogger("werkzeug").setLevel(logging.ERROR)
os.environ["MOTO_EC2_LOAD_DEFAULT_AMIS"] = "false"


def _scheduler_role(arn):
    """The role of this ARN, if it exists and trusts the scheduler."""
    roles = [each for each in backend("iam", "aws").roles.values() if each.arn == arn]
    return next((each for each in roles if "scheduler.amazonaws.com" in each.assume_role_policy_document), None)


class S3Refusal(Refusal):
    def response(self):
        return Response(xml({"Error": {"Code": self.code, "Message": str(self)}}), self.status, content_type="text/xml")


def _denial(service):
    if service == "ec2":
        return Refusal("UnauthorizedOperation", "You are not authorized to perform this operation.", 403)
    if service in ("scheduler", "ecr", "secretsmanager"):
        return JsonRefusal("AccessDeniedException", "You are not authorized to perform this operation.", 403)
    return S3Refusal("AccessDenied", "Access Denied", 403)


class WholeAnswers(WSGIRequestHandler):
    """Sends an answer's headers and body in one write, if they fit in the buffer.

    AWS's Go SDK can close its own connection when headers come before its sender has run again, as on a busy loopback.
    It then loses what it has not read yet, and repeats the request: github.com/aws/aws-sdk-go-v2/issues/2737.
    """

    wbufsize = io.DEFAULT_BUFFER_SIZE

    def handle_expect_100(self):
        goes_on = super().handle_expect_100()
        self.wfile.flush()
        return goes_on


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
        self._server = make_server(self.host, 0, self._serve, threaded=True, request_handler=WholeAnswers)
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

    def client(self, service, region="us-east-1", key="admin"):
        """For a test's own requests, which the manual need not allow. An instance's id is the key of its role."""
        import boto3
        from botocore.config import Config

        keys = {"aws_access_key_id": key, "aws_secret_access_key": "test"}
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
                if role and all(
                    allows([role], "ec2:TerminateInstances", *aws_iam.existing(key[0], it)) for it in names
                ):
                    for each, _ in self.ec2.live():
                        if each.id in names:
                            self.ec2.end(each)
                if schedule["ActionAfterCompletion"] == "DELETE":
                    del self.scheduler.schedules[key]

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
            regions = {each.region for each in self.requests if each.action == "secretsmanager:CreateSecret"}
            named += [f"secret/{name}" for region in regions for name in backend("secretsmanager", region).secrets]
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
                    self.needed.update(aws_iam.permissions(service, action, fields))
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
        if action == "RemoveRoleFromInstanceProfile" and not aws_iam.roles_of_profile(fields["InstanceProfileName"]):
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
        needed = [(action, aws_iam.repository_arn(region, name)) for action in actions if name]
        with self._lock:
            if key == "test":
                self.needed.update(needed)
            return key == "test" or all(allows(self._roles_of(key), *each) for each in needed)

    def _roles_of(self, key):
        raw = next((raw for each, raw in self.ec2.live() if each.id == key), {})
        return aws_iam.roles_of_profile(raw.get("IamInstanceProfile.Name"))

    def _node_may(self, key, service, action, region, fields):
        """A node's key is its instance's id, and may do what its role's policy says."""
        if service == "ecr":
            needed = [(f"ecr:{action}", "*")]
        elif service == "s3":
            needed = aws_iam.s3_permissions(action, fields)
        elif service == "ec2":
            needed = aws_iam.ec2_permissions(action, region, fields)
        else:
            needed = [(name, resource or "*") for name, resource in aws_iam.permissions(service, action, fields)]
        roles = self._roles_of(key)
        return all(allows(roles, *each) for each in needed)
