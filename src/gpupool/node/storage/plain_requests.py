"""The requests that obstore cannot make, made with urllib. AWS's own library signs those for S3.

obstore cannot mark an existing object for expiry. It also refuses some keys that release 0.1.0 stored, even to
presign them, and fails any page of a listing that has one.
"""

from __future__ import annotations

import base64
import calendar
import functools
import hashlib
import http.client
import json
import time
import urllib.error
from collections.abc import Iterator
from urllib.parse import quote, unquote_plus, urlencode
from urllib.request import Request
from xml.etree import ElementTree

from gpupool.node.aws_signing import sign
from gpupool.node.storage.bucket_process import UNCHECKED, AccessKeys, BucketEndpoint, BucketObject
from gpupool.util.web import opener

_FETCHED = b"<Tagging><TagSet><Tag><Key>gpupool-fetched</Key><Value>true</Value></Tag></TagSet></Tagging>"
_PAUSES = (0.5, 2, 4.5)
_opener = functools.cache(opener)


def _listed(key: str, size: int, stamp: str) -> BucketObject:
    """An entry of a listing. Its version is no ETag, since Cloud Storage's JSON API has other ones than its XML API."""
    moment = calendar.timegm(time.strptime(stamp[:19], "%Y-%m-%dT%H:%M:%S"))
    return BucketObject(key, size, moment * 10**9, f"{UNCHECKED}{key} {stamp}")


class PlainRequests:
    """Requests to S3's API or Cloud Storage's JSON API. A missing object is FileNotFoundError."""

    def __init__(self, address: BucketEndpoint, access: AccessKeys) -> None:
        self._address = address
        self._access = access
        self._on_google = address.scheme == "gs"

    def mark_fetched(self, key: str) -> None:
        """Set what the bucket's rule for expiry looks for: a tag on S3, and a custom time on Cloud Storage."""
        if self._on_google:
            body = json.dumps({"customTime": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())}).encode()
            self._send("PATCH", key, {}, body).close()
        else:
            self._send("PUT", key, {"tagging": ""}, _FETCHED).close()

    def get(self, key: str) -> Iterator[bytes]:
        """An object's content, in pieces."""
        with self._send("GET", key, {"alt": "media"} if self._on_google else {}) as reply:
            while piece := reply.read(1 << 20):
                yield piece
            if reply.length:
                raise OSError(f"the download of {key!r} broke off")

    def read(self, key: str, offset: int, size: int) -> bytes:
        """A stretch of an object."""
        stretch = {"Range": f"bytes={offset}-{offset + size - 1}"}
        with self._send("GET", key, {"alt": "media"} if self._on_google else {}, headers=stretch) as reply:
            return reply.read()

    def delete(self, key: str) -> None:
        """Remove an object."""
        self._send("DELETE", key, {}).close()

    def pages(self, prefix: str) -> Iterator[list[BucketObject]]:
        """The objects whose keys start with `prefix`, in the order of the keys."""
        read_page = self._google_page if self._on_google else self._s3_page
        following: dict[str, str] | None = {}
        while following is not None:
            objects, following = read_page({"prefix": prefix, **following})
            yield objects

    def _google_page(self, query: dict[str, str]) -> tuple[list[BucketObject], dict[str, str] | None]:
        """One page of a listing, and the query for the next if there is one."""
        with self._send("GET", "", query) as reply:
            page = json.load(reply)
        token = page.get("nextPageToken")
        objects = [_listed(item["name"], int(item["size"]), item["updated"]) for item in page.get("items", [])]
        return objects, {"pageToken": token} if token else None

    def _s3_page(self, query: dict[str, str]) -> tuple[list[BucketObject], dict[str, str] | None]:
        # XML cannot hold most control characters, so the keys are asked for in URL encoding.
        with self._send("GET", "", {"list-type": "2", "encoding-type": "url", **query}) as reply:
            page = ElementTree.parse(reply)
        token = page.findtext("{*}NextContinuationToken")
        objects = []
        for item in page.findall("{*}Contents"):
            key, size, stamp = (item.findtext(f"{{*}}{name}", "") for name in ("Key", "Size", "LastModified"))
            objects.append(_listed(unquote_plus(key), int(size), stamp))
        return objects, {"continuation-token": token} if token else None

    def _send(
        self,
        verb: str,
        key: str,
        query: dict[str, str],
        body: bytes | None = None,
        headers: dict[str, str] | None = None,
    ) -> http.client.HTTPResponse:
        """Make a request. A failure that may pass is tried again."""
        pauses = list(_PAUSES)
        while True:
            request = self.request(verb, key, query, body)
            request.headers.update(headers or {})
            try:
                reply: http.client.HTTPResponse = _opener().open(request, timeout=60)
                return reply
            except urllib.error.HTTPError as refusal:
                if refusal.code == 404:
                    raise FileNotFoundError(key) from None
                if not pauses or (refusal.code < 500 and refusal.code != 429):
                    raise OSError(f"it answered {refusal.code}: {refusal.read(300).decode(errors='replace')}") from None
            except (OSError, http.client.HTTPException):
                if not pauses:
                    raise
            time.sleep(pauses.pop(0))

    def request(self, verb: str, key: str, query: dict[str, str], body: bytes | None = None) -> Request:
        """An authorized request about an object, or with an empty key about all of them."""
        address = self._address
        if self._on_google:
            url = f"{address.endpoint}/storage/v1/b/{address.name}/o"
        else:
            url = f"{address.endpoint}/{address.name}"
        if key:
            url += "/" + quote(key, safe="" if self._on_google else "/")
        if query:
            url += "?" + urlencode(query, quote_via=quote)
        if not self._access:
            return Request(url, body, method=verb)
        if self._on_google:
            headers = {"Authorization": f"Bearer {self._access['Token']}", "Content-Type": "application/json"}
            return Request(url, body, headers, method=verb)
        headers = {}
        if body:
            digest = base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()
            headers = {"Content-MD5": digest, "Content-Type": "application/xml"}
        return sign(Request(url, body, headers, method=verb), "s3", address.region, self._access)
