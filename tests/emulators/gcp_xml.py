"""Cloud Storage's XML API, as far as obstore speaks it: objects, uploads in parts, and listings."""

import email.utils
import hashlib
import re
import secrets
from dataclasses import dataclass, field
from xml.sax.saxutils import escape

from tests.emulators.gcp_discovery import Violation, not_found

JSON_PATHS = ("/compute/", "/v1/", "/v1beta1/", "/storage/", "/upload/", "/download/")
LEAST_PART_BYTES = 5 << 20


@dataclass
class XmlReply:
    content: bytes = b""
    headers: dict = field(default_factory=dict)
    status: int = 200


def _document(name, content):
    return f"<?xml version='1.0' encoding='UTF-8'?><{name}>{content}</{name}>".encode()


def _element(name, text):
    return f"<{name}>{escape(str(text))}</{name}>"


def _etag(content):
    return f'"{hashlib.md5(content).hexdigest()}"'


def refusal_reply(refusal):
    return XmlReply(_document("Error", _element("Message", refusal)), status=refusal.status)


def action_of(verb, key, query):
    """The JSON API's name for a request, by which it is recorded, allowed and made to fail."""
    if not key:
        if (verb, query.get("list-type")) != ("GET", "2"):
            raise Violation(f"The emulator has no {verb} of a bucket with {query}")
        return "storage.objects.list"
    if verb in ("PUT", "POST") or "uploadId" in query:
        return "storage.objects.insert"
    return {"GET": "storage.objects.get", "DELETE": "storage.objects.delete"}[verb]


class XmlStorage:
    """Another way into the objects of a `Storage`."""

    def __init__(self, storage):
        self.storage = storage
        self.uploads = {}
        """The parts of each upload that is neither complete nor aborted."""

    def handle(self, verb, request):
        bucket, key, query = request.values["bucket"], request.values["object"], request.query
        if bucket not in self.storage.buckets:
            raise not_found(bucket)
        if not key:
            return self._list(bucket, query)
        if "uploads" in query:
            upload = secrets.token_hex(8)
            self.uploads[upload] = {}
            return XmlReply(_document("InitiateMultipartUploadResult", _element("UploadId", upload)))
        if "uploadId" in query:
            return self._continue_upload(verb, bucket, key, request)
        if verb == "PUT":
            self.storage.store(bucket, key, request.content)
            return XmlReply(headers={"ETag": _etag(request.content)})
        content = self.storage.read(bucket, key)
        if verb == "DELETE":
            self.storage.delete(bucket, key)
            return XmlReply(status=204)
        return XmlReply(content, {"ETag": _etag(content), "Last-Modified": email.utils.formatdate(usegmt=True)})

    def _continue_upload(self, verb, bucket, key, request):
        upload = request.query["uploadId"]
        if upload not in self.uploads:
            raise not_found(upload)
        if verb == "PUT":
            self.uploads[upload][request.query["partNumber"]] = request.content
            return XmlReply(headers={"ETag": _etag(request.content)})
        received = self.uploads.pop(upload)
        if verb == "DELETE":
            return XmlReply(status=204)
        parts = [received[number] for number in re.findall(r"<PartNumber>(\d+)<", request.content.decode())]
        if any(len(part) < LEAST_PART_BYTES for part in parts[:-1]):
            raise Violation("Only the last part of an upload may be smaller than 5 MiB")
        self.storage.store(bucket, key, b"".join(parts))
        return XmlReply(_document("CompleteMultipartUploadResult", _element("ETag", f'"{upload}"')))

    def _list(self, bucket, query):
        after = query.get("continuation-token") or query.get("start-after", "")
        page = self.storage.list(bucket, {"prefix": query.get("prefix", ""), "pageToken": after})
        content = ""
        for item in page.get("items", []):
            fields = {"Key": item["name"], "Size": item["size"], "LastModified": item["updated"]}
            content += f"<Contents>{''.join(_element(*each) for each in fields.items())}</Contents>"
        if "nextPageToken" in page:
            content += _element("NextContinuationToken", page["nextPageToken"])
        return XmlReply(_document("ListBucketResult", content))
