"""What a release stored, as scripts/record_release.py keeps it and as tests bring it back.

A sample is a folder with `project/`, `home/` (gpupool's) and, for a cloud, `requests.jsonl`: the requests that made the
stack's resources. Sending them to a fresh emulator makes those resources again, under the same ids.
"""

import http.client
import io
import json
import shutil
import sys
import threading
from unittest import mock
from urllib.parse import urlsplit

from werkzeug.wrappers import Request

from tests.emulators.aws import Aws
from tests.emulators.gcp import USER_TOKEN, Gcp

# What stands in a sample's JSON files for the folder that it was recorded in, and for the interpreter.
ROOT, PYTHON = "@ROOT@", "@PYTHON@"
MOTO_IDS = "moto.ec2.utils.random_id"
_AWS_HEADERS = ("content-type", "x-amz-target")


class RecordedGcp(Gcp):
    """A GCP emulator that keeps each request that changed something. Its ids are names, so they repeat."""

    def __init__(self):
        super().__init__()
        self.recording = []

    def serve(self, verb, url, token, content):
        with self._lock:
            reply = super().serve(verb, url, token, content)
            if verb != "GET":
                headers = {"Authorization": f"Bearer {USER_TOKEN}"}
                self.recording.append(_entry(verb, url.geturl(), headers, content, []))
        return reply


class RecordedAws(Aws):
    """An AWS emulator that keeps each request that changed something, with the random ids that moto drew for it."""

    def __init__(self):
        from moto.ec2.utils import random_id

        super().__init__()
        self.recording = []
        self._drawn = []
        self._one_at_a_time = threading.Lock()
        self._random_id = random_id
        self._patch = mock.patch(MOTO_IDS, self._draw)

    def __enter__(self):
        self._patch.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._patch.stop()
        super().__exit__(*error)

    def _draw(self, *arguments, **options):
        self._drawn.append(self._random_id(*arguments, **options))
        return self._drawn[-1]

    def _serve(self, environ, start_response):
        incoming = Request(environ)
        content = incoming.get_data()
        environ["wsgi.input"] = io.BytesIO(content)
        statuses = []

        def note_status(status, *rest):
            statuses.append(int(status.split()[0]))
            return start_response(status, *rest)

        with self._one_at_a_time:
            self._drawn = []
            reply = super()._serve(environ, note_status)
            action = self.requests[-1].action.partition(":")[2]
            only_reads = action.lower().startswith(("describe", "get", "list", "head")) and not self._drawn
            if statuses[0] < 400 and not only_reads:
                headers = {name: text for name, text in incoming.headers if name.lower() in _AWS_HEADERS}
                # The emulator reads the key, the region and the service from here, and checks no signature.
                headers["Authorization"] = incoming.headers["Authorization"].partition(",")[0]
                self.recording.append(_entry(incoming.method, environ["RAW_URI"], headers, content, self._drawn))
        return reply


def _entry(verb, url, headers, content, ids):
    parts = urlsplit(url)
    path = f"{parts.path}?{parts.query}" if parts.query else parts.path
    return {"verb": verb, "path": path, "headers": headers, "body": content.decode(), "ids": ids}


def replay(sample, cloud):
    """Make a sample's resources in an empty emulator."""
    from moto.ec2.utils import random_id

    for line in (sample / "requests.jsonl").read_text().splitlines():
        request = json.loads(line)

        def recorded_id(prefix="", size=17, ids=request["ids"]):
            found = next((each for each in ids if each.rpartition("-")[0] == prefix), None)
            return ids.pop(ids.index(found)) if found else random_id(prefix, size)

        connection = http.client.HTTPConnection("127.0.0.1", cloud.port)
        with mock.patch(MOTO_IDS, recorded_id):
            connection.request(request["verb"], request["path"], request["body"].encode(), request["headers"])
            reply = connection.getresponse()
        assert reply.status < 400, f"The emulator refuses what the release sent: {reply.read()}"
        connection.close()
    cloud.requests.clear()


def restore(sample, project):
    """Put a sample's project and home where the `project` fixture has its own."""
    root = project.parent
    shutil.copytree(sample / "project", project, dirs_exist_ok=True, copy_function=shutil.copyfile)
    shutil.copytree(sample / "home", root / "home", copy_function=shutil.copyfile)
    for path in (root / "home").rglob("*"):
        if path.is_file():
            content = path.read_bytes().replace(f"{ROOT}/project".encode(), bytes(project))
            content = content.replace(ROOT.encode(), bytes(root))
            path.write_bytes(content.replace(PYTHON.encode(), sys.executable.encode()))
