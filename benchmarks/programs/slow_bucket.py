"""As much of S3 as copying files needs, in memory, with each answer held back for so many seconds. It prints its port.

A real server would take the cores from what is measured. This one checks no signature and computes no checksum, so
its ETags are random. `GET /-/counts` and `GET /-/digests?prefix=` tell what it has served and what it holds, and
`DELETE /-/objects?prefix=` frees its memory.
"""

import bisect
import collections
import hashlib
import json
import os
import socketserver
import sys
import threading
import time
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

PAGE = 1000
# One time in the two forms that S3 has.
LISTED_TIME, HEADER_TIME = "2026-01-01T00:00:00.000Z", "Thu, 01 Jan 2026 00:00:00 GMT"


@dataclass
class Stored:
    parts: list[bytes]
    metadata: dict[str, str] = field(default_factory=dict)
    etag: str = field(default_factory=lambda: f'"{os.urandom(12).hex()}"')

    @property
    def size(self):
        return sum(map(len, self.parts))

    def between(self, start, end):
        for part in self.parts:
            if start < len(part) and end > 0:
                yield memoryview(part)[max(start, 0) : end]
            start, end = start - len(part), end - len(part)

    def digest(self):
        digest = hashlib.sha256()
        for part in self.parts:
            digest.update(part)
        return digest.hexdigest()


def xml(name, inner="", **fields):
    return f"<{name}>{''.join(f'<{tag}>{escape(str(text))}</{tag}>' for tag, text in fields.items())}{inner}</{name}>"


def reply(text="", status=200, **headers):
    return status, headers, [text.encode()]


class Bucket:
    """Each method answers with a status, headers and the body's parts."""

    def __init__(self):
        self.objects, self.keys, self.uploads = {}, [], {}
        self.counts = collections.Counter()

    def answer(self, verb, key, query, headers, body):
        self.counts["requests"] += 1
        metadata = {name: value for name, value in headers.items() if name.startswith("x-amz-meta-")}
        if not key:
            return self.list(query) if verb == "GET" else reply()
        if "tagging" in query:
            return reply()
        if "uploads" in query:
            self.uploads[upload := os.urandom(8).hex()] = {}, metadata
            return reply(xml("InitiateMultipartUploadResult", UploadId=upload))
        if "uploadId" in query:
            return self.go_on_with_upload(verb, key, query, body)
        if verb == "PUT":
            return reply(ETag=self.store(key, Stored([body], metadata)))
        if key not in self.objects:
            return reply(xml("Error", Code="NoSuchKey"), 404)
        if verb == "DELETE":
            del self.objects[key], self.keys[bisect.bisect_left(self.keys, key)]
            return reply(status=204)
        return self.read(verb, key, headers.get("range"))

    def store(self, key, stored):
        if key not in self.objects:
            bisect.insort(self.keys, key)
        self.objects[key] = stored
        return stored.etag

    def go_on_with_upload(self, verb, key, query, body):
        if verb == "PUT":
            self.uploads[query["uploadId"]][0][int(query["partNumber"])] = body
            return reply(ETag=Stored([]).etag)
        parts, metadata = self.uploads.pop(query["uploadId"])
        if verb == "DELETE":
            return reply(status=204)
        etag = self.store(key, Stored([parts[number] for number in sorted(parts)], metadata))
        return reply(xml("CompleteMultipartUploadResult", ETag=etag))

    def read(self, verb, key, stretch):
        stored = self.objects[key]
        headers = {"ETag": stored.etag, "Last-Modified": HEADER_TIME, **stored.metadata}
        start, end = 0, stored.size
        if stretch:
            first, last = stretch.removeprefix("bytes=").split("-")
            start, end = int(first), min(int(last or end) + 1, end)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{stored.size}"
        if verb == "GET":
            top = key.partition("/")[0]
            self.counts.update({f"GETs of {top}": 1, f"bytes of {top}": end - start})
        return 206 if stretch else 200, headers, [*stored.between(start, end)]

    def list(self, query):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        after = query.get("continuation-token") or query.get("marker") or query.get("start-after", "")
        entries = []
        while True:
            index = max(bisect.bisect_left(self.keys, prefix), bisect.bisect_right(self.keys, after))
            has_more = index < len(self.keys) and self.keys[index].startswith(prefix)
            if not has_more or len(entries) == PAGE:
                break
            after = key = self.keys[index]
            if delimiter and delimiter in key[len(prefix) :]:
                folder = key[: key.index(delimiter, len(prefix)) + 1]
                entries.append(xml("CommonPrefixes", Prefix=folder))
                after = folder + chr(sys.maxunicode)
            else:
                stored = self.objects[key]
                entries.append(xml("Contents", Key=key, Size=stored.size, ETag=stored.etag, LastModified=LISTED_TIME))
        following = {"NextContinuationToken": after, "NextMarker": after} if has_more else {}
        return reply(xml("ListBucketResult", "".join(entries), IsTruncated=json.dumps(has_more), **following))

    def manage(self, subject, prefix):
        if subject == "counts":
            return reply(json.dumps(self.counts))
        keys = [key for key in self.keys if key.startswith(prefix)]
        if subject == "digests":
            return reply(json.dumps({key.removeprefix(prefix): self.objects[key].digest() for key in keys}))
        for key in keys:
            del self.objects[key]
        self.keys = sorted(self.objects)
        return reply("null")


class Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        try:
            while line := self.rfile.readline():
                self.serve(*line.decode().split()[:2])
        except ConnectionError:
            pass

    def serve(self, verb, target):
        headers = {}
        while line := self.rfile.readline().decode().strip():
            name, _, value = line.partition(":")
            headers[name.lower()] = value.strip()
        if "expect" in headers:
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = self.rfile.read(size := int(headers.get("content-length", 0)))
        if len(body) < size:
            return
        path, _, query = target.partition("?")
        name, _, key = unquote(path)[1:].partition("/")
        query = dict(parse_qsl(query, keep_blank_values=True))
        time.sleep(DELAY)
        with LOCK:
            if name == "-":
                status, headers, parts = BUCKET.manage(key, query.get("prefix", ""))
            else:
                status, headers, parts = BUCKET.answer(verb, key, query, headers, body)
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self.wfile.write(f"HTTP/1.1 {status} -\r\n{lines}Content-Length: {sum(map(len, parts))}\r\n\r\n".encode())
        for part in filter(None, parts) if verb != "HEAD" else ():
            self.wfile.write(part)


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024


DELAY, BUCKET, LOCK = float(sys.argv[1]), Bucket(), threading.Lock()
with Server(("127.0.0.1", 0), Handler) as server:
    print(server.server_address[1], flush=True)
    server.serve_forever()
