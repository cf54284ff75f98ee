"""Cloud Storage's XML API, as far as obstore speaks it: objects, uploads in parts, and listings."""

import datetime
import email.utils
import hashlib
import re
import secrets
from dataclasses import dataclass, field
from xml.sax.saxutils import escape

from tests.emulators.gcp_discovery import Refusal, Violation, not_found
from tests.emulators.gcp_storage import PAGE

JSON_PATHS = ("/compute/", "/v1/", "/v1beta1/", "/storage/", "/upload/", "/download/")
LEAST_PART_BYTES = 5 << 20
MOST_KEYS = 1000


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


def _bytes_asked(header, size):
    """The start and the end of a Range header's bytes. One that runs over the object's end is cut short."""
    match = re.fullmatch(r"bytes=(\d+)-(\d*)|bytes=-(\d+)", header)
    if not match:
        raise Violation(f"The emulator has no Range {header!r}")
    first, last, suffix = match.groups()
    start = max(size - int(suffix), 0) if suffix else int(first)
    end = min(int(last) + 1, size) if last else size
    if start >= end:
        raise Refusal(416, "requestedRangeNotSatisfiable", "The requested range cannot be satisfied.")
    return start, end


def _download(version, asked):
    """The reply to a GET or a HEAD with the headers `asked`."""
    wanted = [each.strip() for each in asked.get("If-Match", "*").split(",")]
    if "*" not in wanted and version.etag not in wanted:
        raise Refusal(412, "conditionNotMet", "A precondition did not hold.")
    modified = email.utils.format_datetime(datetime.datetime.fromisoformat(version.updated), usegmt=True)
    headers = {"ETag": version.etag, "Last-Modified": modified, "Accept-Ranges": "bytes"}
    if "Range" not in asked:
        return XmlReply(version.content, headers)
    size = len(version.content)
    start, end = _bytes_asked(asked["Range"], size)
    return XmlReply(version.content[start:end], {**headers, "Content-Range": f"bytes {start}-{end - 1}/{size}"}, 206)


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
    return {"GET": "storage.objects.get", "HEAD": "storage.objects.get", "DELETE": "storage.objects.delete"}[verb]


class XmlStorage:
    """Another way into the objects of a `Storage`."""

    def __init__(self, storage):
        self.storage = storage
        self.uploads = {}
        """The parts of each upload that is neither complete nor aborted."""

    def handle(self, verb, request, headers):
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
            return XmlReply(headers={"ETag": self.storage.version(bucket, key).etag})
        version = self.storage.version(bucket, key)
        if verb == "DELETE":
            self.storage.delete(bucket, key)
            return XmlReply(status=204)
        return _download(version, headers)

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
        self.storage.store(bucket, key, b"".join(parts), in_parts=True)
        etag = self.storage.version(bucket, key).etag
        return XmlReply(_document("CompleteMultipartUploadResult", _element("ETag", etag)))

    def _list(self, bucket, query):
        after = query.get("continuation-token") or query.get("start-after", "")
        # Only the first page is short: it finds out a client that reads no further, and a long listing stays fast.
        size = min(MOST_KEYS if "continuation-token" in query else PAGE, int(query.get("max-keys", MOST_KEYS)))
        asked = {"prefix": query.get("prefix", ""), "delimiter": query.get("delimiter"), "pageToken": after}
        page = self.storage.list(bucket, asked, size)
        content = ""
        for item in page.get("items", []):
            etag = self.storage.version(bucket, item["name"]).etag
            fields = {"Key": item["name"], "Size": item["size"], "LastModified": item["updated"], "ETag": etag}
            content += f"<Contents>{''.join(_element(*each) for each in fields.items())}</Contents>"
        for prefix in page.get("prefixes", []):
            content += f"<CommonPrefixes>{_element('Prefix', prefix)}</CommonPrefixes>"
        if "nextPageToken" in page:
            content += _element("NextContinuationToken", page["nextPageToken"])
        return XmlReply(_document("ListBucketResult", content))
