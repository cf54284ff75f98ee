"""A real container registry on loopback, behind a front that lets in whom an emulated cloud would."""

import base64
import contextlib
import http.client
import json
import re
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from tests.emulators import request_body
from tests.provision import REPOSITORY
from tests.support.processes import wait_for

MANIFESTS = "application/vnd.oci.image.manifest.v1+json, application/vnd.docker.distribution.manifest.v2+json"
REGISTRIES_CONF = REPOSITORY / "tests/emulators/host/etc/containers/registries.conf"


class Registry:
    def __init__(self, port):
        self.port = port
        self.pulls = []
        """The password with which each manifest was fetched."""

    def ask(self, verb, path, body=None, headers=()):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(verb, path, body, dict(headers))
            reply = connection.getresponse()
            return reply, reply.read()

    def names(self):
        return json.loads(self.ask("GET", "/v2/_catalog")[1])["repositories"]

    def images(self, name):
        """The digest, the tags and the size of each."""
        found = {}
        for tag in json.loads(self.ask("GET", f"/v2/{name}/tags/list")[1]).get("tags") or []:
            reply, text = self.ask("GET", f"/v2/{name}/manifests/{tag}", headers={"Accept": MANIFESTS})
            size = sum(layer["size"] for layer in json.loads(text)["layers"])
            found.setdefault((reply.headers["Docker-Content-Digest"], size), []).append(tag)
        return [(digest, tags, size) for (digest, size), tags in found.items()]

    def delete(self, name, digest):
        assert self.ask("DELETE", f"/v2/{name}/manifests/{digest}")[0].status == 202


def _front(registry, cloud):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            url, body = urlsplit(self.path), request_body(self)
            login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
            user, _, password = login.partition(":")
            named = re.match(r"/v2/(.+)/(manifests|blobs)/", url.path)
            writes = self.command not in ("GET", "HEAD")
            if not cloud.registry_lets_in(user, password, url.netloc, named and named[1], writes):
                denied = json.dumps({"errors": [{"code": "DENIED", "message": "not authorized"}]}).encode()
                return self._send(401, [("WWW-Authenticate", 'Basic realm="cloud"')], denied, len(denied))
            if named and named[2] == "manifests" and self.command == "GET":
                registry.pulls.append(password)
            headers = {name: ", ".join(self.headers.get_all(name)) for name in self.headers}
            headers.pop("Transfer-Encoding", None)
            reply, content = registry.ask(self.command, f"{url.path}?{url.query}", body, headers)
            kept = [pair for pair in reply.getheaders() if pair[0] not in ("Content-Length", "Transfer-Encoding")]
            self._send(reply.status, kept, content, reply.headers.get("Content-Length", len(content)))

        do_HEAD = do_POST = do_PUT = do_PATCH = do_GET

        def _send(self, status, headers, content, length):
            self.send_response(status)
            for name, value in [*headers, ("Content-Length", length)]:
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

        def log_message(self, *_):
            pass

    return ThreadingHTTPServer((cloud.host, 0), Handler)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def cloud_registry(cloud, folder, monkeypatch):
    """Stand a registry behind a cloud's API, and lead this machine's podman to it. `front_port` is for its hosts."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        registry = Registry(free.getsockname()[1])
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder / "registry")}, "delete": {"enabled": True}},
        "http": {"addr": f"127.0.0.1:{registry.port}", "relativeurls": True},
    }
    (folder / "registry" / "docker/registry/v2/repositories").mkdir(parents=True)
    (folder / "registry.yml").write_text(json.dumps(settings))
    with open(folder / "registry.log", "w") as log:
        server = subprocess.Popen(["docker-registry", "serve", folder / "registry.yml"], stdout=log, stderr=log)
    try:
        wait_for(lambda: _listens(registry.port), what="the registry to start")
        with _front(registry, cloud) as front:
            threading.Thread(target=front.serve_forever, daemon=True).start()
            registry.front_port = front.server_port
            cloud.containers.registry = registry
            monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(REGISTRIES_CONF))
            monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{front.server_port}")
            yield registry
            front.shutdown()
    finally:
        server.kill()
        server.wait()
