"""Cloud Storage's JSON API: buckets, their policies, and objects uploaded in one request."""

import base64
import datetime
import hashlib
import re
import secrets
from dataclasses import dataclass

from tests.emulators.gcp_discovery import Refusal, Violation, exists, not_found
from tests.emulators.gcp_rules import check_labels

PAGE = 5  # short, so that a client that reads only the first page is found out


def _now():
    return datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds")


@dataclass(frozen=True)
class Version:
    """An object as it was written."""

    content: bytes
    md5: bytes
    etag: str
    updated: str

    @classmethod
    def of(cls, content, in_parts=False):
        """The ETag of an object that was uploaded in parts is not its MD5."""
        md5 = hashlib.md5(content).digest()
        return cls(content, md5, f'"{secrets.token_hex(16) if in_parts else md5.hex()}"', _now())


class Storage:
    def __init__(self, iam):
        self.iam = iam
        self.buckets = {}
        self.objects = {}
        """Bucket name to object name to content."""
        self.custom_times = {}
        """By bucket name and object name, for the objects that have one."""
        self.foreign = {}
        """The buckets of other projects, each with whether its owner has opened it to everyone."""
        self._versions = {}

    def create_bucket(self, body):
        name = body["name"]
        if not re.fullmatch(r"(?!goog)[a-z0-9][-_.a-z0-9]{1,61}[a-z0-9]", name) or "google" in name:
            raise Violation(f"Invalid bucket name: {name!r}")
        if name in self.buckets:
            raise exists(name)
        check_labels(body.get("labels"))
        self.objects[name] = {}
        self.buckets[name] = {
            "storageClass": "STANDARD",
            **body,
            "id": name,
            "location": body.get("location", "US").upper(),
            "projectNumber": "1234567890",
            "selfLink": f"https://www.googleapis.com/storage/v1/b/{name}",
            "timeCreated": _now(),
        }
        return self.buckets[name]

    def handle(self, request):
        _, kind, action = request.action.split(".")
        if request.action == "storage.buckets.insert":
            return self.create_bucket(request.body)
        if request.action == "storage.buckets.list":
            prefix = request.query.get("prefix", "")
            own = [name for name in self.buckets if name.startswith(prefix) and name not in self.foreign]
            return {"items": [self.buckets[name] for name in own]}
        name = request.values["bucket"]
        if name not in self.buckets:
            raise not_found(name)
        if not self.foreign.get(name, True):
            raise Refusal(403, "forbidden", f"The caller does not have {request.action} access to the bucket.")
        if kind == "objects":
            return self._object(action, name, request)
        if kind == "anywhereCaches":
            return {}
        if action.endswith("IamPolicy"):
            uniform = self.buckets[name].get("iamConfiguration", {}).get("uniformBucketLevelAccess", {}).get("enabled")
            if not uniform and any("condition" in each for each in (request.body or {}).get("bindings") or []):
                raise Violation("Conditions need uniform bucket-level access")
            return self.iam.policy(f"buckets/{name}", request.body)
        if action == "delete":
            if self.objects[name]:
                raise Refusal(409, "conflict", "The bucket you tried to delete is not empty.")
            del self.buckets[name], self.objects[name]
            self.iam.policies.pop(f"buckets/{name}", None)
            return None
        if action == "patch":
            self.buckets[name].update(request.body)
        return self.buckets[name]

    def store(self, bucket, name, content, in_parts=False):
        self.objects[bucket][name] = content
        self.custom_times.pop((bucket, name), None)
        self._versions[bucket, name] = Version.of(content, in_parts)

    def version(self, bucket, name):
        """An object's current version. A test may have put its content straight into `objects`."""
        content = self.read(bucket, name)
        known = self._versions.get((bucket, name))
        if known is None or known.content is not content:
            self._versions[bucket, name] = Version.of(content)
        return self._versions[bucket, name]

    def read(self, bucket, name):
        if name not in self.objects[bucket]:
            raise not_found(f"{bucket}/{name}")
        return self.objects[bucket][name]

    def delete(self, bucket, name):
        del self.objects[bucket][name]
        self._versions.pop((bucket, name), None)
        self.custom_times.pop((bucket, name), None)

    def _object(self, action, bucket, request):
        query = request.query
        if action == "list":
            return self.list(bucket, query)
        if action == "insert":
            if query.get("uploadType") != "media":
                raise Violation("The emulator takes only uploadType=media")
            self.store(bucket, query["name"], request.content)
            return self._describe(bucket, query["name"])
        name = request.values["object"]
        content = self.read(bucket, name)
        if action == "delete":
            self.delete(bucket, name)
            return None
        if action == "patch" and "customTime" in request.body:
            self.custom_times[bucket, name] = request.body["customTime"]
            return self._describe(bucket, name)
        if action != "get":
            raise Violation(f"The emulator has no {request.action}")
        return content if query.get("alt") == "media" else self._describe(bucket, name)

    def _describe(self, bucket, name):
        version = self.version(bucket, name)
        return {
            "bucket": bucket,
            "name": name,
            "size": str(len(version.content)),
            "md5Hash": base64.b64encode(version.md5).decode(),
            "updated": version.updated,
            **({"customTime": self.custom_times[bucket, name]} if (bucket, name) in self.custom_times else {}),
        }

    def list(self, bucket, query, page_size=PAGE):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        entries = set()
        for name in self.objects[bucket]:
            if name.startswith(prefix):
                folder, found, _ = name[len(prefix) :].partition(delimiter or "\0")
                entries.add(prefix + folder + found)
        entries = sorted(entry for entry in entries if entry > query.get("pageToken", ""))
        page = entries[:page_size]
        reply = {
            "items": [self._describe(bucket, name) for name in page if name in self.objects[bucket]],
            "prefixes": [name for name in page if name not in self.objects[bucket]],
            "nextPageToken": page[-1] if entries[page_size:] else None,
        }
        return {key: value for key, value in reply.items() if value}
