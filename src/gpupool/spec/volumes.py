"""The names and places of a definition's volumes, and folders on the nodes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, WithJsonSchema

from gpupool.catalog.kinds import CLOUDS, cloud_of_bucket
from gpupool.spec.model import BadField, Text

AUTO = "auto"
# Each volume is a grant. GCP takes 20 conditional ones for a role and account, and AWS 10,240 characters for a role.
MAX_VOLUMES = 16
LONGEST_PREFIX = 200
LONGEST_NAME = 63
_NAME = rf"[a-z0-9][a-z0-9_-]{{0,{LONGEST_NAME - 1}}}"
_BUCKET_FORMS = ", ".join(f"{cloud.bucket_scheme}://bucket/prefix" for cloud in CLOUDS.values())
_PLACES = f"{AUTO}, {_BUCKET_FORMS}, or a path that starts with / or ~/"


def is_volume_name(text: str) -> bool:
    """Whether a volume can have this name."""
    return bool(re.fullmatch(_NAME, text))


def split_bucket_url(url: str) -> tuple[str, str]:
    """Split a bucket's URL into its name and its prefix, which has no slash at either end."""
    bucket, _, prefix = url.partition("://")[2].partition("/")
    return bucket, prefix.strip("/")


def _name(text: str) -> str:
    if not is_volume_name(text):
        raise ValueError(
            f"is not a volume's name. Use 1 to {LONGEST_NAME} lower-case letters, digits, - and _, "
            "and start with a letter or a digit"
        )
    return text


def _check_parts(parts: list[str]) -> None:
    if "" in parts:
        raise ValueError("has // in it. Write one slash between folders")
    if "." in parts or ".." in parts:
        raise ValueError("has . or .. in it. Write the folder's own path")


def _folder(text: str) -> str:
    text = text.strip()
    if text in ("/", "~", "~/"):
        raise ValueError("is a whole disk or home. Name a folder in it")
    if not text.startswith(("/", "~/")):
        raise ValueError("is not a path that nodes can find. Start it with / or ~/")
    if re.search(r"[\x00-\x1f\x7f]", text):
        raise ValueError("holds a control character. Remove it")
    folder = text.removesuffix("/")
    _check_parts(folder.split("/")[1:])
    return folder


def _bucket_url(text: str) -> str:
    if not cloud_of_bucket(text):
        raise ValueError(f"has a scheme that gpupool does not know. Write {_PLACES}")
    url = text.removesuffix("/")
    bucket, *parts = url.partition("://")[2].split("/")
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{1,61}[a-z0-9]", bucket):
        raise ValueError("names no bucket. A bucket's name has 3 to 63 lower-case letters, digits, dots, - and _")
    if re.fullmatch("gpupool-[0-9a-f]{12}", bucket):
        raise ValueError(f"is in a stack's bucket of results, which `down` deletes. Use {AUTO}, or another bucket")
    _check_parts(parts)
    prefix = "/".join(parts)
    # It goes into the clouds' policies, where * ? $ and quotes have a meaning.
    if odd := re.search(r"[^\w./=+@,:-]", prefix, re.ASCII):
        raise ValueError(f"has {odd[0]!r} in its prefix. Use letters, digits and . / = + @ , : - _")
    if len(prefix) > LONGEST_PREFIX:
        raise ValueError(f"has a prefix of {len(prefix)} characters. Use at most {LONGEST_PREFIX}")
    return url


def _place(text: str) -> str:
    text = text.strip()
    if text.lower() in ("", AUTO):
        return AUTO
    if text.startswith(("/", "~")):
        return _folder(text)
    if "://" in text:
        return _bucket_url(text)
    raise ValueError(f"is a relative path, which means nothing on a node. Write {_PLACES}")


def _as_text(value: object) -> object:
    return str(value) if isinstance(value, PurePath) else value


def _auto_if_empty(value: object) -> object:
    return AUTO if value is None else _as_text(value)


def lies_in(inner: str, outer: str) -> bool:
    """Whether a place is `outer`, or is inside it."""
    return f"{inner}/".startswith(f"{outer}/")


def _apart(volumes: Mapping[str, str]) -> Mapping[str, str]:
    if len(volumes) > MAX_VOLUMES:
        raise BadField(f"{len(volumes)} are too many: a stack has {MAX_VOLUMES}. Use folders inside one volume")
    own = [name for name, place in volumes.items() if place != AUTO]
    for outer, inner in itertools.permutations(own, 2):
        if lies_in(volumes[inner], volumes[outer]):
            relation = "is the same place as" if volumes[inner] == volumes[outer] else "lies inside"
            problem = f"{volumes[inner]} {relation} the volume {outer}, so deleting one would empty the other"
            raise BadField(f"{problem}. Give each a folder of its own", inner)
    return volumes


NodeFolder = Annotated[Text, BeforeValidator(_as_text), AfterValidator(_folder)]
_Place = Annotated[
    Text, BeforeValidator(_auto_if_empty), AfterValidator(_place), WithJsonSchema({"type": ["string", "null"]})
]
Volumes = Annotated[dict[Annotated[str, AfterValidator(_name)], _Place], AfterValidator(_apart)]
