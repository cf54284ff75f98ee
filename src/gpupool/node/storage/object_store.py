"""What runs in a bucket's process: obstore, serving the calls of `bucket_process`."""

from __future__ import annotations

import datetime
import json
import os
import re
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from obstore.exceptions import PermissionDeniedError, UnauthenticatedError
from obstore.store import GCSStore, S3Store

from gpupool.node.storage.bucket_process import (
    UNCHECKED,
    AccessKeys,
    BucketDenied,
    BucketEndpoint,
    BucketError,
    BucketObject,
    BucketReply,
    BucketRequest,
    Channel,
    NoSuchObject,
    is_usable_key,
)
from gpupool.node.storage.plain_requests import PlainRequests
from gpupool.util.log import ignoring

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ClientConfig, GCSCredential, RetryConfig, S3Credential

# An upload holds about `PARTS_AT_ONCE` + 1 parts in memory. Its parts grow only when there would be too many.
PART_BYTES = 16 << 20
PARTS_AT_ONCE = 4
MOST_PARTS = 10_000
# How obstore says that a listing has a key that it refuses, or that XML cannot hold. It has no class for either.
_UNREADABLE_PAGE = re.compile("invalid path|Could not parse path|invalid list response")
# A listing's refusal has no class either.
_DENIED = re.compile(r"status code: 40[134]\b")
# obstore's default would try for three minutes.
_RETRIES: RetryConfig = {
    "max_retries": 3,
    "backoff": {"init_backoff": datetime.timedelta(seconds=1), "max_backoff": datetime.timedelta(seconds=5), "base": 3},
}

_Answer = tuple[BucketReply, bytes | memoryview]
"""A reply, and what its caller gets as its `data`."""


class ObjectStore:
    """One bucket, under the access keys that came last."""

    def __init__(self, address: BucketEndpoint) -> None:
        self._address = address
        self._access: AccessKeys = {}
        self._opened: S3Store | GCSStore | None = None
        self._lock = threading.Lock()

    @property
    def _store(self) -> S3Store | GCSStore:
        with self._lock:
            if self._opened is None:
                self._opened = self._open()
            return self._opened

    def _open(self) -> S3Store | GCSStore:
        address = self._address
        options: ClientConfig = {
            "allow_http": address.endpoint.startswith("http://"),
            "connect_timeout": "20s",
            "read_timeout": "60s",
            # A download may take as long as it makes progress.
            "timeout": "7days",
        }
        if address.certificates:
            options["root_certificate"] = b"\n".join(Path(path).read_bytes() for path in address.certificates)
        if address.scheme == "gs":
            return GCSStore(
                address.name,
                base_url=address.endpoint,
                credential_provider=self._google_credential,
                skip_signature=not self._access,
                client_options=options,
                retry_config=_RETRIES,
            )
        return S3Store(
            address.name,
            endpoint=address.endpoint,
            region=str(address.region),
            # TLS protects the content, and hashing it too would take a core from the job.
            unsigned_payload=True,
            disable_bulk_delete=True,
            credential_provider=self._aws_credential,
            skip_signature=not self._access,
            client_options=options,
            retry_config=_RETRIES,
        )

    # Both credentials expire at once, so that obstore asks again for each request.

    def _google_credential(self) -> GCSCredential:
        return {"token": self._access.get("Token", ""), "expires_at": datetime.datetime.now(datetime.timezone.utc)}

    def _aws_credential(self) -> S3Credential:
        access = self._access
        return {
            "access_key_id": access["AccessKeyId"],
            "secret_access_key": access["SecretAccessKey"],
            "token": access.get("Token"),
            "expires_at": datetime.datetime.now(datetime.timezone.utc),
        }

    def serve(self, stream: socket.socket) -> None:
        """Answer calls until one fails. Before each further one, the caller asks whether this end is still there."""
        with stream, ignoring("answering a caller that has left", EOFError, ConnectionError):
            while self._serve_call(stream) and stream.recv(1):
                stream.sendall(b".")

    def _serve_call(self, stream: socket.socket) -> bool:
        channel = Channel[BucketRequest](stream)
        request, body = channel.receive()
        self._access = request.access
        try:
            content = body if len(body) == request.size else self._receive_upload(Channel(stream))
            for reply, data in self._answer(request, content):
                channel.send(reply, data)
        except FileNotFoundError:
            channel.send(self._absence(request))
        except Exception as error:
            is_denied = isinstance(error, PermissionDeniedError | UnauthenticatedError) or _DENIED.search(str(error))
            kind = BucketDenied if is_denied else BucketError
            channel.send(kind(f"{self._address.url}: {_cause(error)}"))
        else:
            channel.send(None)
            return True
        return False

    def _absence(self, request: BucketRequest) -> BucketError:
        if request.action in ("put", "list"):
            return BucketDenied(f"{self._address.url} answered 404: there is no such bucket")
        return NoSuchObject(f"{self._address.url} answered 404: it has no {request.key}")

    def _answer(self, request: BucketRequest, content: Iterator[bytes] | bytes) -> Iterator[_Answer]:
        plain = PlainRequests(self._address, request.access)
        key = request.key
        if request.action == "get":
            chunks = self._store.get(key).stream(min_chunk_size=1 << 20) if is_usable_key(key) else plain.get(key)
            for chunk in chunks:
                yield BucketReply(), memoryview(chunk)
        elif request.action == "read":
            yield self._read(request, plain)
        elif request.action == "list":
            for objects in self._list(key, plain):
                yield BucketReply(objects=tuple(objects)), b""
        elif request.action == "put":
            yield BucketReply(version=self._put(request, content)), b""
        elif request.action == "delete":
            deleter = self._store if is_usable_key(key) else plain
            deleter.delete(key)
        else:
            plain.mark_fetched(key)

    def _read(self, request: BucketRequest, plain: PlainRequests) -> _Answer:
        if not is_usable_key(request.key):
            return BucketReply(), plain.read(request.key, request.offset, request.size)
        found = self._store.get(request.key, options={"range": (request.offset, request.offset + request.size)})
        version = _version(found.meta["e_tag"])
        return BucketReply(version=version), memoryview(found.bytes())

    def _receive_upload(self, channel: Channel[AccessKeys]) -> Iterator[bytes]:
        """An upload's bytes. If the caller leaves before its last piece, this raises, and nothing is stored."""
        while True:
            self._access, data = channel.receive()
            if not data:
                return
            yield data

    def _put(self, request: BucketRequest, content: Iterator[bytes] | bytes) -> str:
        stored = self._store.put(
            request.key,
            content,
            use_multipart=request.size > PART_BYTES,
            chunk_size=max(PART_BYTES, request.size // MOST_PARTS + 1),
            max_concurrency=PARTS_AT_ONCE,
        )
        return _version(stored["e_tag"])

    def _list(self, prefix: str, plain: PlainRequests) -> Iterator[list[BucketObject]]:
        """The objects whose keys start with `prefix`. From a page that obstore refuses, `plain` goes on."""
        last = ""
        try:
            for objects in self._pages(prefix):
                yield objects
                if objects:
                    last = objects[-1].key
        except Exception as error:
            if not _UNREADABLE_PAGE.search(str(error)):
                raise
            for objects in plain.pages(prefix):
                yield [each for each in objects if each.key > last]

    def _pages(self, prefix: str) -> Iterator[list[BucketObject]]:
        """obstore's listing, which is only of whole folders, in the order of the keys."""
        folder, _, stem = prefix.rpartition("/")
        # The listing starts after this key. obstore refuses one that ends in `.` or `..`.
        offset = prefix[:-1] if stem[:-1].strip(".") else None
        for page in self._store.list(folder or None, offset=offset, chunk_size=1000):
            yield [_listed(each) for each in page if each["path"].startswith(prefix)]
            if page and page[-1]["path"][: len(prefix)] > prefix:
                return


def _version(etag: str | None) -> str:
    return (etag or "").strip('"')


def _listed(meta: ObjectMeta) -> BucketObject:
    key, moment = meta["path"], meta["last_modified"]
    version = _version(meta["e_tag"]) or f"{UNCHECKED}{key} {moment}"
    return BucketObject(key, meta["size"], int(moment.timestamp()) * 10**9, version)


def _cause(error: Exception) -> str:
    """An error's text on one line, without what differs between two failures of one cause."""
    text, _, details = str(error).partition("Debug source:")
    text = re.sub(r"Generic \w+ error: |Error performing \w+ \S+ in [\d.]+\w+(, after .*?)? - ", "", text)
    # Only the details say why a request could not be sent.
    if reason := re.search(r'message: "(.+)"|(InvalidCertificate|TimedOut|dns error)', details):
        text = f"{text.strip()}: {reason[1] or reason[2]}"
    text = re.sub(r"<(RequestId|HostId)>.*?</\1>|<\?xml.*?\?>", "", text)
    return " ".join(text.split())[:400] or type(error).__name__


def main(address: str) -> None:
    """Serve each socket that arrives on the standard input in a thread, until that input closes."""
    store = ObjectStore(BucketEndpoint(**json.loads(address)))
    control = socket.socket(fileno=0)
    while True:
        message, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        if not message:
            # An interpreter's usual exit would wait for requests that nobody waits for.
            os._exit(0)
        control.sendall(b".")
        for descriptor in descriptors:
            threading.Thread(target=store.serve, args=[socket.socket(fileno=descriptor)]).start()
