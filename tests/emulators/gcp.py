"""Google Cloud on loopback: all the services that gpupool uses, behind one port."""

import copy
import json
import threading
import traceback
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.emulators import Emulator, Instance, Request, plugin_environment, request_body
from tests.emulators.gcp_artifacts import Artifacts
from tests.emulators.gcp_compute import Compute
from tests.emulators.gcp_discovery import Refusal, Violation, api
from tests.emulators.gcp_iam import Iam, launch_permissions
from tests.emulators.gcp_rules import last, path_of
from tests.emulators.gcp_secrets import Secrets
from tests.emulators.gcp_storage import Storage
from tests.emulators.gcp_xml import JSON_PATHS, XmlReply, XmlStorage, action_of, refusal_reply

PROJECT = "my-project"
USER_TOKEN = "test"
THROTTLED = (
    "Quota exceeded for quota metric 'Queries' and limit 'Queries per minute' of service "
    "'compute.googleapis.com' for consumer 'project_number:1234567890'."
)


@dataclass
class GoogleRequest(Request):
    path: str = ""
    values: dict = field(default_factory=dict, repr=False)
    query: dict = field(default_factory=dict, repr=False)
    content: bytes = field(default=b"", repr=False)
    is_users: bool = True
    """The user has sent it, and no node."""


class AnswerLost(Exception):
    """The request was carried out, and the client is not to hear of it."""


class Gcp(Emulator):
    name = "gcp"

    def __init__(self, host="127.0.0.1"):
        super().__init__()
        self.host = host
        self.iam = Iam()
        self.compute = Compute(self.strikes, self.iam, lambda *captured: self.on_capture(*captured))
        self.containers = Artifacts(self.iam)
        self.secrets = Secrets(self.iam)
        self.storage = Storage(self.iam)
        self.xml_storage = XmlStorage(self.storage)
        self.violations = []
        """Requests that do not fit the published API, and faults of the emulator itself."""
        self._lock = threading.RLock()
        self._given = set()

    def __enter__(self):
        self._server = _Server((self.host, 0), _Handler)
        self._server.cloud = self
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    @property
    def env(self):
        url = f"http://127.0.0.1:{self.port}"
        return {
            **plugin_environment(),
            "GOOGLE_PROJECT": PROJECT,
            "GOOGLE_OAUTH_ACCESS_TOKEN": USER_TOKEN,
            "GOOGLE_COMPUTE_CUSTOM_ENDPOINT": f"{url}/compute/v1/",
            "GOOGLE_ARTIFACT_REGISTRY_CUSTOM_ENDPOINT": f"{url}/v1/",
            "GOOGLE_IAM_CUSTOM_ENDPOINT": f"{url}/v1/",
            "GOOGLE_IAM_BETA_CUSTOM_ENDPOINT": f"{url}/v1/",
            "GOOGLE_RESOURCE_MANAGER_CUSTOM_ENDPOINT": f"{url}/v1/",
            "GOOGLE_SECRET_MANAGER_CUSTOM_ENDPOINT": f"{url}/v1/",
            "GOOGLE_SERVICE_USAGE_CUSTOM_ENDPOINT": f"{url}/v1/",
            "GOOGLE_STORAGE_CUSTOM_ENDPOINT": f"{url}/storage/v1/",
            "STORAGE_EMULATOR_HOST": url,
        }

    def instances(self):
        """An instance's id is its path, `projects/P/zones/Z/instances/NAME`."""
        with self._lock:
            return [
                Instance(
                    id=path_of(each["selfLink"]),
                    zone=last(each["zone"]),
                    machine_type=last(each["machineType"]),
                    user_data={i["key"]: i["value"] for i in each["metadata"].get("items", [])}.get("user-data"),
                    public_ip=(each["networkInterfaces"][0].get("accessConfigs") or [{}])[0].get("natIP"),
                    private_ip=each["networkInterfaces"][0]["networkIP"],
                    tags=each.get("labels", {}),
                    raw=self.compute.inserts.get(path_of(each["selfLink"])),
                    image=self.compute.own_image_of(each),
                )
                for each in self.compute.listing("instances")
            ]

    def metadata(self, instance, path):
        """What the instance's metadata server says, or None. Its token does only what its account may."""
        token = "account:" + instance.raw["serviceAccounts"][0]["email"]
        return {
            "instance/service-accounts/default/token": json.dumps({"access_token": token}),
            "instance/name": last(instance.id),
            "instance/zone": f"projects/1234567890/zones/{instance.zone}",
            "instance/preempted": "FALSE",
            "project/project-id": PROJECT,
        }.get(path.removeprefix("/computeMetadata/v1/"))

    def shut_down(self, instance):
        """A guest's poweroff only stops it."""
        with self._lock:
            self.compute.set_status(self.compute.get(instance.id), "TERMINATED")

    def start(self, instance_id):
        with self._lock:
            self.compute.set_status(self.compute.get(instance_id), "RUNNING")

    def terminate(self, instance_id):
        with self._lock:
            self.compute.delete(instance_id)

    def create_foreign_bucket(self, name, region, is_open):
        """A bucket of another project's."""
        self.storage.create_bucket({"name": name, "location": region})
        self.storage.foreign[name] = is_open

    def new_image(self):
        self.compute.image_version += 1

    def clear_faults(self):
        super().clear_faults()
        self.compute.stock.clear()

    def _listing(self):
        with self._lock:
            buckets = [f"buckets/{name}" for name in self.storage.buckets]
            return {*self.compute.resources, *self.iam.listing(), *self.secrets.secrets, *buckets}

    def keep(self):
        """Count all that exists now as the user's own, which `leftovers` leaves out."""
        self._given = self._listing()

    def leftovers(self):
        return sorted(self._listing() - self._given)

    def serve(self, verb, url, headers, content):
        token = headers.get("Authorization", "").removeprefix("Bearer ")
        if not url.path.startswith(JSON_PATHS):
            return self._serve_xml(verb, url, token, headers, content)
        service, name = self._service(url.path)
        method, values = api(name).route(verb, url.path)
        query = dict(parse_qsl(url.query))
        body = json.loads(content) if content and "uploadType" not in query else None
        api(name).check(method, values, query, body)
        region = values.get("region") or values.get("zone", "")[:-2] or None
        action = "serviceusage.quotas.get" if name == "serviceusage" else method["id"]
        request = GoogleRequest(action, region, body, url.path, values, query, content, token == USER_TOKEN)
        self.record(request)
        with self._lock:
            self._authorize(token, request)
            if service is self.compute and self.strikes("throttle", region, [values.get("zone")]):
                raise Refusal(403, "rateLimitExceeded", THROTTLED)
            if request.action.startswith("storage.objects.") and self.strikes("bucket"):
                raise Refusal(503, "backendError", "The service is unavailable.")
            if service is self.compute and self.strikes("denied", region):
                raise Refusal(403, "forbidden", f"Required '{action}' permission")
            reply = copy.deepcopy(service.handle(request))
        if self.loses_answer(action):
            raise AnswerLost
        return reply

    def _serve_xml(self, verb, url, token, headers, content):
        bucket, _, key = map(unquote, url.path[1:].partition("/"))
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        values = {"bucket": bucket, "object": key}
        action = action_of(verb, key, query)
        request = GoogleRequest(action, None, None, url.path, values, query, content, token == USER_TOKEN)
        try:
            self.record(request)
            with self._lock:
                self._authorize(token, request)
                if self.strikes("bucket"):
                    raise Refusal(503, "backendError", "The service is unavailable.")
                return self.xml_storage.handle(verb, request, headers)
        except Violation:
            raise
        except Refusal as refusal:
            return refusal_reply(refusal)

    def _service(self, path):
        if path.startswith("/compute/"):
            return self.compute, "compute"
        if path.startswith("/v1beta1/"):
            return self.compute.meter, "serviceusage"
        if not path.startswith("/v1/"):
            return self.storage, "storage"
        if path.split("/")[4:5] == ["locations"]:
            return self.containers, "artifactregistry"
        if path.split("/")[4:5] == ["secrets"]:
            return self.secrets, "secretmanager"
        return self.iam, "iam" if path.count("/") > 3 else "cloudresourcemanager"

    def registry_lets_in(self, user, password, host, name, writes):
        """Whether Artifact Registry would serve a request about an image, or with no `name` a check of the login."""
        email = password.removeprefix("account:")
        if user != "oauth2accesstoken" or not (password == USER_TOKEN or email in self.iam.accounts):
            return False
        if not name:
            return True
        project, repository = name.split("/")[:2]
        path = f"projects/{project}/locations/{host.removesuffix('-docker.pkg.dev')}/repositories/{repository}"
        permission = f"artifactregistry.repositories.{'upload' if writes else 'download'}Artifacts"
        if password == USER_TOKEN:
            self.record(Request(permission, None, {}))
        allowed = password == USER_TOKEN or self.iam.allows(email, permission, path)
        return allowed and path in self.containers.repositories

    def _authorize(self, token, request):
        if token == USER_TOKEN:
            return
        email = token.removeprefix("account:")
        if email not in self.iam.accounts:
            raise Refusal(401, "authError", "Request had invalid authentication credentials.")
        key = request.values.get("object") or request.query.get("name")
        for permission, target in _permissions(request):
            if not self.iam.allows(email, permission, target, key):
                raise Refusal(403, "forbidden", f"Required '{permission}' permission for '{target}'")


def _permissions(request):
    """What a request needs, as pairs of a permission and a resource."""
    action, target = request.action, path_of(request.path)
    project = "/".join(target.split("/")[:2])
    if action in ("compute.instances.insert", "compute.instances.bulkInsert"):
        zone = f"{project}/zones/{request.values['zone']}"
        names = request.body.get("perInstanceProperties") or [request.body["name"]]
        properties = request.body.get("instanceProperties", request.body)
        return [each for name in names for each in launch_permissions(zone, name, properties)]
    if action == "compute.instances.aggregatedList":
        return [("compute.instances.list", project)]
    if action.startswith("secretmanager."):
        verb = action.rpartition(".")[2].replace("addVersion", "add")
        return [(f"secretmanager.versions.{verb}", "/".join(target.partition(":")[0].split("/")[:4]))]
    if "bucket" in request.values:
        target = f"buckets/{request.values['bucket']}"
    target = target.removesuffix("/" + action.rpartition(".")[2])  # as in INSTANCE/setLabels
    for method, permission in {"objects.insert": "objects.create", ".patch": ".update", ".wait": ".get"}.items():
        action = action.replace(method, permission)
    return [(action, target)]


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """Tests kill clients in the middle of a request."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        cloud, status, content = self.server.cloud, 200, request_body(self)
        if len(content) < int(self.headers.get("Content-Length", 0)):
            self.close_connection = True
            return
        try:
            reply = cloud.serve(self.command, urlsplit(self.path), self.headers, content)
        except AnswerLost:
            self.close_connection = True
            return
        except Refusal as refusal:
            status, reply = refusal.status, refusal.body
            if isinstance(refusal, Violation):
                cloud.violations.append(str(refusal))
        except Exception:
            cloud.violations.append(traceback.format_exc())
            status, reply = 400, Violation(cloud.violations[-1]).body
        if isinstance(reply, XmlReply):
            self._send(reply.status, reply.headers, reply.content)
            return
        is_media = isinstance(reply, bytes)
        payload = reply if is_media else b"" if reply is None else json.dumps(reply).encode()
        kind = "application/octet-stream" if is_media else "application/json"
        self._send(204 if reply is None else status, {"Content-Type": kind}, payload)

    def _send(self, status, headers, payload):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(payload)

    do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def log_message(self, *_):
        pass
