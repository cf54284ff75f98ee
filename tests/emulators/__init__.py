"""Clouds on loopback, which the real engine and the real providers talk to."""

import importlib.metadata
import os
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path

from tests.provision import TOOLS

STAND_INS = Path(__file__).parent / "plugins"
FAULT_KINDS = ("stock", "quota", "throttle", "delete", "bucket", "denied")


def real_plugin(cloud):
    """The folder of Pulumi's own plugin for the installed SDK, where `pulumi plugin install` put one."""
    folder = f"plugins/resource-{cloud}-v{importlib.metadata.version(f'pulumi-{cloud}')}"
    candidates = [TOOLS / "pulumi" / folder, Path.home() / ".pulumi" / folder]
    return next((path for path in candidates if (path / f"pulumi-resource-{cloud}").exists()), None)


def plugin_environment():
    """Variables under which the engine finds a plugin for each cloud: Pulumi's own, or else the stand-in."""
    real = [folder for folder in map(real_plugin, ("aws", "gcp")) if folder]
    first = [*map(str, real), str(STAND_INS)]
    rest = [folder for folder in os.environ["PATH"].split(os.pathsep) if folder not in first]
    return {
        "PATH": os.pathsep.join(first + rest),
        "STAND_IN_PYTHON": sys.executable,
        "TERRAFORM_PROVIDERS": str(TOOLS / "engine" / "plugins"),
    }


def request_body(handler):
    """The body of the request that a handler of http.server is serving."""
    if handler.headers.get("Transfer-Encoding") != "chunked":
        return handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
    chunks = []
    while size := int(handler.rfile.readline(), 16):
        chunks.append(handler.rfile.read(size + 2)[:size])
    handler.rfile.readline()
    return b"".join(chunks)


@dataclass
class Instance:
    id: str
    zone: str
    machine_type: str
    user_data: str = field(repr=False)
    public_ip: str | None
    private_ip: str
    tags: dict
    raw: dict = field(repr=False)
    """The request that made it."""
    image: str | None = None
    """The name of the account's own image that it booted from, if it did."""


@dataclass
class Request:
    action: str
    """As the cloud's permissions name it: `ec2:RunInstances`, `compute.instances.insert`."""
    region: str | None
    body: dict = field(repr=False)


@dataclass
class Fault:
    kind: str
    zone: str | None = None
    region: str | None = None
    times: int | None = None


class Emulator:
    """What the emulators share: the record of requests, a hook on each, and injected faults."""

    def __init__(self):
        self.requests = []
        self.on_request = None
        """Called with each Request before it is served."""
        self.answers_to_lose = set()
        """Actions whose next request is carried out, and whose connection then breaks in place of the answer."""
        self.on_capture = lambda instance_id, image: None
        """Called when an instance's disk becomes an image."""
        self._faults = []
        self._faults_lock = threading.Lock()

    def fail(self, kind, zone=None, region=None, times=None):
        """Refuse matching requests, `times` times or until `clear_faults`."""
        assert kind in FAULT_KINDS, kind
        self._faults.append(Fault(kind, zone, region, times))

    def clear_faults(self):
        self._faults = []

    def record(self, request):
        self.requests.append(request)
        if hook := self.on_request:
            hook(request)

    def loses_answer(self, action):
        """Whether the answer to this request is lost. That of the next is not."""
        with self._faults_lock:
            lost = action in self.answers_to_lose
            self.answers_to_lose.discard(action)
            return lost

    def strikes(self, kind, region=None, zones=()):
        """Whether a fault applies to this request, which uses it up once. `zones` are one zone's names."""
        with self._faults_lock:
            for fault in self._faults:
                here = fault.region in (None, region) and fault.zone in (None, *zones)
                if fault.kind == kind and here and fault.times != 0:
                    fault.times = fault.times and fault.times - 1
                    return True
        return False
