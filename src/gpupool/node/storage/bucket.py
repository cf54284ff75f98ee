"""A folder in a bucket of S3 or Cloud Storage. obstore makes the requests, in a process of its own."""

from __future__ import annotations

import functools
import http.client
import io
import json
import os
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from gpupool.node import watchdog
from gpupool.node.storage.bucket_process import (
    UNCHECKED,
    AccessKeys,
    Action,
    BucketEndpoint,
    BucketError,
    BucketObject,
    BucketProcess,
    BucketReply,
    BucketRequest,
    NoSuchObject,
    UploadPiece,
    is_usable_key,
)
from gpupool.node.storage.bucket_settings import endpoint_in
from gpupool.protocol.stored import PIECE_BYTES
from gpupool.protocol.transfer import Changed
from gpupool.protocol.wire import CHUNK
from gpupool.util import forks
from gpupool.util.files import Corrupt, replacing
from gpupool.util.log import ignoring
from gpupool.util.web import bundled_certificates, opener

__all__ = ["Bucket", "BucketError", "Check", "Credentials", "open_bucket"]

Credentials = Callable[[], AccessKeys]
"""Gives keys that are valid now. It is called often, so it keeps them until they are about to expire."""
Check = Callable[[], None]
"""Called before an upload, and as its bytes are read. If it raises, the object stays as it was."""

# Otherwise all of a transfer's threads would ask at once, and a metadata service limits its rate.
_ASKING_FOR_KEYS = forks.Lock()


class Bucket:
    """The objects under one `s3://` or `gs://` URL, by their keys below it. Its failures are BucketError."""

    def __init__(
        self, url: str, region: str | None, credentials: Credentials | None, endpoint: str | None = None
    ) -> None:
        self.url = url
        scheme, _, path = url.partition("://")
        self.name, _, folder = path.partition("/")
        self.prefix = f"{folder.strip('/')}/" if folder.strip("/") else ""
        self._credentials = credentials or functools.partial(_node_credentials, scheme)
        endpoint = endpoint or endpoint_in(os.environ, scheme)
        if scheme == "s3" and not region:
            region = _region_of(self.name, endpoint)
        address = BucketEndpoint(
            url, scheme, self.name, region, endpoint or _own_endpoint(scheme, region), _certificate_files()
        )
        self._process = BucketProcess(address)

    @property
    def is_the_stacks_own(self) -> bool:
        """Whether the whole bucket is the stack's. In a bucket of the user's, a stack has a folder."""
        return not self.prefix

    def _ask(self, action: Action, key: str, size: int = 0, offset: int = 0) -> Iterator[BucketReply]:
        return self._process.call(BucketRequest(action, self.prefix + key, self._credentials(), size, offset))

    def put(self, key: str, file: IO[bytes], check: Check | None = None) -> str:
        """Store a file as far as it reaches now, whole or not at all, and return the object's version.

        Raises Changed if it shrinks meanwhile.
        """
        if self.prefix and not is_usable_key(self.prefix[:-1]):
            raise BucketError(f"{self.url} takes no uploads. Set `storage` to a folder with no `//`, `.` or `..` part.")
        if check:
            check()
        size = file.seek(0, os.SEEK_END)
        request = BucketRequest("put", self.prefix + key, self._credentials(), size)
        if size > PIECE_BYTES:
            (stored,) = self._process.call(request, self._pieces(file, size, check))
            return stored.version
        file.seek(0)
        content = file.read(size)
        if len(content) < size:
            raise Changed
        if check:
            check()
        (stored,) = self._process.call(request, body=content)
        return stored.version

    def _pieces(self, file: IO[bytes], size: int, check: Check | None) -> Iterator[UploadPiece]:
        file.seek(0)
        left = size
        while left:
            data = file.read(min(left, CHUNK))
            if not data:
                raise Changed
            if check:
                check()
            left -= len(data)
            yield UploadPiece(data, self._credentials())
        yield UploadPiece(b"", self._credentials())

    def put_bytes(self, key: str, data: bytes) -> None:
        """Store a small object."""
        self.put(key, io.BytesIO(data))

    def read_json(self, key: str) -> Any:
        """The value that an object holds as JSON, or None if there is no such object."""
        try:
            content = b"".join(reply.data for reply in self._ask("get", key))
        except NoSuchObject:
            return None
        try:
            return json.loads(content)
        except ValueError:
            raise Corrupt(f"{self.url.rstrip('/')}/{key}") from None

    def read(self, key: str, offset: int, size: int, version: str | None) -> bytes | None:
        """A stretch of an object. None if it is gone, or no longer has that `version`."""
        try:
            (reply,) = self._ask("read", key, size, offset)
        except NoSuchObject:
            return None
        is_checked = version and reply.version and not version.startswith(UNCHECKED)
        if len(reply.data) != size or (is_checked and reply.version != version):
            return None
        return reply.data

    def download(self, key: str, path: Path) -> None:
        """Write an object to the disk."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, 0o644) as file:
            for reply in self._ask("get", key):
                file.write(reply.data)
            file.flush()
            os.fsync(file.fileno())

    def objects(self, prefix: str) -> Iterator[BucketObject]:
        """The objects whose keys start with `prefix`, in order, each key without it."""
        for reply in self._ask("list", prefix):
            for each in reply.objects:
                yield each._replace(key=each.key.removeprefix(self.prefix + prefix))

    def sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        """The keys that start with `prefix`, without it, each with its object's size."""
        return ((each.key, each.size) for each in self.objects(prefix))

    def names(self, prefix: str) -> Iterator[str]:
        """The keys that start with `prefix`, without it."""
        return (name for name, _ in self.sizes(prefix))

    def delete(self, key: str) -> None:
        """Remove an object, if there is one."""
        with ignoring("deleting an object", NoSuchObject):
            list(self._ask("delete", key))

    def let_expire(self, key: str) -> None:
        """Mark an object as fetched, so that the bucket's rule deletes it in time."""
        with ignoring("marking an object that has just been deleted", NoSuchObject):
            list(self._ask("let_expire", key))


def _own_endpoint(scheme: str, region: str | None) -> str:
    return "https://storage.googleapis.com" if scheme == "gs" else f"https://s3.{region}.amazonaws.com"


def _region_of(bucket: str, endpoint: str | None) -> str:
    """Where a bucket of S3 is. Any region tells anyone that, in its refusal too."""
    first = "us-east-1"
    request = urllib.request.Request(f"{endpoint or _own_endpoint('s3', first)}/{bucket}", method="HEAD")
    try:
        with opener().open(request, timeout=20) as reply:
            headers = reply.headers
    except urllib.error.HTTPError as refusal:
        headers = refusal.headers
    except (OSError, http.client.HTTPException) as error:
        raise BucketError(f"s3://{bucket}: {error}") from None
    # A bucket that does not exist has none, and the first request says so.
    return str(headers.get("x-amz-bucket-region", first))


def _certificate_files() -> list[str]:
    """certifi's authorities, and Python's: SSL_CERT_FILE, or else its own file. On macOS obstore finds neither."""
    return [path for path in (bundled_certificates(), ssl.get_default_verify_paths().cafile) if path]


def _node_credentials(scheme: str) -> AccessKeys:
    """The keys of this node's own role."""
    for pause in (0, 0.5, 2):
        time.sleep(pause)
        try:
            with _ASKING_FOR_KEYS:
                return _role_keys(scheme, time.time() // 60)
        except (OSError, ValueError, KeyError, http.client.HTTPException) as error:
            failure = error
    raise BucketError(f"this node's metadata service gave no credentials for the bucket: {failure}")


@functools.lru_cache(1)
def _role_keys(scheme: str, _minute: float) -> AccessKeys:
    """Keys are kept for a minute. Both clouds hand out new ones five minutes or more before the old ones expire."""
    if scheme == "gs":
        return {"Token": watchdog.google_token()}
    return watchdog.aws_keys()


def open_bucket(storage: Mapping[str, str | None], credentials: Credentials | None = None) -> Bucket:
    """The bucket at `storage`'s `url` and `region`. With no credentials, it uses the node's own role."""
    return Bucket(str(storage["url"]), storage.get("region"), credentials)
