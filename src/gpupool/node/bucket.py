"""The few requests of S3 and Cloud Storage that results need. A node has no SDK to make them with."""

from __future__ import annotations

import abc
import base64
import functools
import hashlib
import http.client
import io
import json
import os
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

from gpupool.node.files import Corrupt, replacing
from gpupool.node.transfer import Changed, keep_status
from gpupool.node.watchdog import google_token, metadata, sign_v4
from gpupool.node.web import opener

PART_BYTES = 256 << 20
# The bucket's rule for expiry looks for this tag.
_FETCHED = b"<Tagging><TagSet><Tag><Key>gpupool-fetched</Key><Value>true</Value></Tag></TagSet></Tagging>"
Credentials = Callable[[], dict[str, str]]
Check = Callable[[], None]
"""Called before an upload, and before its last bytes go. If it raises, the object stays as it was."""


class BucketError(Exception):
    def __init__(self, text: str, status: int = 0) -> None:
        super().__init__(text)
        self.status = status


class _Slice:
    """A fixed stretch of a file that may be growing."""

    def __init__(self, file: IO[bytes], start: int, size: int, check: Check | None = None) -> None:
        self.file, self.start, self.size, self.check = file, start, size, check
        if check:
            check()

    @classmethod
    def of(cls, data: bytes) -> _Slice:
        return cls(io.BytesIO(data), 0, len(data))

    def __iter__(self) -> Iterator[bytes]:
        left = self.size
        self.file.seek(self.start)
        while left:
            if not (chunk := self.file.read(min(left, 1 << 20))):
                raise Changed
            left -= len(chunk)
            if self.check and not left:
                self.check()
            yield chunk


class Bucket(abc.ABC):
    def __init__(self, storage: dict[str, Any], credentials: Credentials) -> None:
        self.url, self.region = storage["url"], storage.get("region")
        self.name, _, prefix = self.url.partition("://")[2].partition("/")
        self.prefix = f"{prefix.strip('/')}/" if prefix.strip("/") else ""
        self.credentials = credentials

    @functools.cached_property
    def _opener(self) -> urllib.request.OpenerDirector:
        return opener()

    @property
    def is_the_stacks_own(self) -> bool:
        """In a bucket of the user's, a stack has a folder."""
        return not self.prefix

    @abc.abstractmethod
    def put(self, key: str, file: IO[bytes], check: Check | None = None) -> None: ...

    @abc.abstractmethod
    def let_expire(self, key: str) -> None: ...

    @abc.abstractmethod
    def _object(self, method: str, key: str) -> IO[bytes]: ...

    @abc.abstractmethod
    def sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        """The keys that start with `prefix`, without it, each with its object's size."""

    def names(self, prefix: str) -> Iterator[str]:
        return (name for name, _ in self.sizes(prefix))

    @abc.abstractmethod
    def _authorize(self, method: str, url: str, md5: str = "") -> dict[str, str]: ...

    def _request(
        self, method: str, url: str, body: _Slice | None = None, kind: str = "application/octet-stream", md5: str = ""
    ) -> Any:
        for attempt in range(4):
            time.sleep(attempt**2 / 2)
            try:
                headers = self._authorize(method, url, md5)
                if body:
                    headers |= {"Content-Length": str(body.size), "Content-Type": kind}
                return self._opener.open(urllib.request.Request(url, body, headers, method=method), timeout=60)
            except urllib.error.HTTPError as error:
                failure = BucketError(f"{self.url} answered {error.code}: {error.read(300)!r}", error.code)
                if error.code < 500 and error.code != 429:
                    break
            except (OSError, http.client.HTTPException) as error:
                failure = BucketError(f"{self.url} cannot be reached: {error}")
        raise failure

    def put_bytes(self, key: str, data: bytes) -> None:
        self.put(key, io.BytesIO(data))

    def read_json(self, key: str) -> Any:
        try:
            with self._object("GET", key) as reply:
                return json.load(reply)
        except ValueError:
            raise Corrupt(f"{self.url.rstrip('/')}/{key}") from None
        except (OSError, http.client.HTTPException) as error:
            raise BucketError(f"{self.url} cannot be reached: {error}") from None
        except BucketError as error:
            if error.status != 404:
                raise
            return None

    def download(self, key: str, path: Path, status: tuple[int, int] | None = None) -> None:
        """Write an object to the disk. `status` is the file's mode, and its time of modification."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._object("GET", key) as reply, replacing(path, 0o644) as file:
            while chunk := self._read(reply):
                file.write(chunk)
            if getattr(reply, "length", 0):
                raise BucketError(f"the download of {key} from {self.url} broke off")
            file.flush()
            if status:
                keep_status(file.fileno(), *status)
            os.fsync(file.fileno())

    def _read(self, reply: IO[bytes]) -> bytes:
        try:
            return reply.read(1 << 20)
        except (OSError, http.client.HTTPException) as error:
            raise BucketError(f"a download from {self.url} broke off: {error}") from None

    def delete(self, key: str) -> None:
        try:
            self._object("DELETE", key).close()
        except BucketError as error:
            if error.status != 404:
                raise


class S3(Bucket):
    def _url(self, key: str | None, **query: Any) -> str:
        custom = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        base = (custom or f"https://s3.{self.region}.amazonaws.com").rstrip("/")
        path = "" if key is None else f"/{quote(os.fsencode(self.prefix + key))}"
        return f"{base}/{self.name}{path}?{urlencode(sorted(query.items()), quote_via=quote)}".rstrip("?")

    def _authorize(self, method: str, url: str, md5: str = "") -> dict[str, str]:
        return sign_v4(method, url, str(self.region), "s3", self.credentials(), "UNSIGNED-PAYLOAD", time.time(), md5)

    def _object(self, method: str, key: str) -> IO[bytes]:
        return self._request(method, self._url(key))

    def let_expire(self, key: str) -> None:
        digest = base64.b64encode(hashlib.md5(_FETCHED, usedforsecurity=False).digest()).decode()
        self._request("PUT", self._url(key, tagging=""), _Slice.of(_FETCHED), "application/xml", digest).close()

    def put(self, key: str, file: IO[bytes], check: Check | None = None) -> None:
        size = file.seek(0, os.SEEK_END)
        if size <= PART_BYTES:
            return self._request("PUT", self._url(key), _Slice(file, 0, size, check)).close()
        upload = ElementTree.parse(self._request("POST", self._url(key, uploads=""))).findtext("{*}UploadId")
        parts = ""
        for number, start in enumerate(range(0, size, PART_BYTES), 1):
            url = self._url(key, partNumber=number, uploadId=upload)
            with self._request("PUT", url, _Slice(file, start, min(PART_BYTES, size - start), check)) as reply:
                parts += f"<Part><PartNumber>{number}</PartNumber><ETag>{reply.headers['ETag']}</ETag></Part>"
        whole = f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode()
        with self._request("POST", self._url(key, uploadId=upload), _Slice.of(whole)) as reply:
            if b"<Error>" in (answer := reply.read()):
                raise BucketError(f"{self.url} answered {answer!r}")

    def sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        query: dict[str, Any] = {"list-type": 2, "prefix": self.prefix + prefix}
        while True:
            page = ElementTree.parse(self._request("GET", self._url(None, **query)))
            for item in page.findall("{*}Contents"):
                yield item.findtext("{*}Key", "").removeprefix(query["prefix"]), int(item.findtext("{*}Size", "0"))
            if not (token := page.findtext("{*}NextContinuationToken")):
                return
            query["continuation-token"] = token


class CloudStorage(Bucket):
    def _url(self, path: str, **query: str) -> str:
        base = os.environ.get("STORAGE_EMULATOR_HOST", "https://storage.googleapis.com")
        return f"{base}/{path}?{urlencode(query, errors='surrogateescape')}"

    def _authorize(self, method: str, url: str, md5: str = "") -> dict[str, str]:
        return {"Authorization": f"Bearer {self.credentials()['Token']}"}

    def _path(self, key: str) -> str:
        return f"storage/v1/b/{self.name}/o/{quote(self.prefix + key, safe='')}"

    def _object(self, method: str, key: str) -> IO[bytes]:
        path = self._path(key)
        return self._request(method, self._url(path, alt="media") if method == "GET" else self._url(path))

    def let_expire(self, key: str) -> None:
        """The bucket's rule counts the days from an object's custom time."""
        body = json.dumps({"customTime": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())}).encode()
        self._request("PATCH", self._url(self._path(key)), _Slice.of(body), "application/json").close()

    def put(self, key: str, file: IO[bytes], check: Check | None = None) -> None:
        url = self._url(f"upload/storage/v1/b/{self.name}/o", uploadType="media", name=self.prefix + key)
        self._request("POST", url, _Slice(file, 0, file.seek(0, os.SEEK_END), check)).close()

    def sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        query = {"prefix": self.prefix + prefix}
        while True:
            page = json.load(self._request("GET", self._url(f"storage/v1/b/{self.name}/o", **query)))
            for item in page.get("items", []):
                yield item["name"].removeprefix(query["prefix"]), int(item["size"])
            if "nextPageToken" not in page:
                return
            query["pageToken"] = page["nextPageToken"]


@functools.lru_cache(1)
def _own_credentials(on_aws: bool, _minute: float) -> dict[str, str]:
    """Both clouds hand out new ones five minutes or more before the old ones expire."""
    if not on_aws:
        return {"Token": google_token()}
    role = metadata("aws", "iam/security-credentials/").strip()
    return json.loads(metadata("aws", f"iam/security-credentials/{role}"))


def open_bucket(storage: dict[str, Any], credentials: Credentials | None = None) -> Bucket:
    """With no credentials, it uses the node's own role."""
    on_aws = storage["url"].startswith("s3://")
    return (S3 if on_aws else CloudStorage)(
        storage, credentials or (lambda: _own_credentials(on_aws, time.time() // 60))
    )
