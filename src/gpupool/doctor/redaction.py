"""Takes secrets, and what identifies an account or a person, out of a report's text."""

from __future__ import annotations

import os
import re
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpupool.catalog.kinds import CLOUDS
from gpupool.spec import ClusterSpec
from gpupool.spec.pool import split_address
from gpupool.spec.volumes import AUTO
from gpupool.util.names import node_name

MASK = "***"
_SECRET_NAME = (
    r"[\w-]*(?:secret|token|passw|passphrase|credential|api[_-]?key|access[_-]?key|signature|_key|_auth)[\w-]*"
)
# A shorter value of a variable, such as `true`, is a setting.
_SHORTEST_SECRET = 6
_PRIVATE_KEYS = (
    *("project", "subnet", "reservation", "machine_image", "instance_profile", "service_account"),
    *("account", "folder"),
)
_BUCKET_SCHEMES = "|".join(cloud.bucket_scheme for cloud in CLOUDS.values() if cloud.bucket_scheme)

# In each pattern, the first group stays and the rest of the match goes.
_PATTERNS = [
    r"(?s)()-----BEGIN [A-Z ]+-----.*?(?:-----END [A-Z ]+-----|\Z)",
    rf"(\b(?:{_BUCKET_SCHEMES})://)[^\s'\"]+",
    r"(://)[^/\s]+(?=@)",
    # Indexes and channels carry tokens in a URL's path too.
    r"(\bhttps?://[^/\s?]+[/?])[^\s'\"]+",
    rf"(?i)(\b{_SECRET_NAME}['\"]?\s?[=:]\s?['\"]?)[^\s'\",]+",
    r"(\b(?:Bearer|Basic) )[\w.~+/=-]{8,}",
    r"(\bfailure message: )\S+",
    r"(\bssh-(?:ed25519|rsa) )\S+",
    r"(\barn:)[^\s'\",]+",
    r"()\b(?:AKIA|ASIA|AROA|AIDA)[A-Z0-9]{12,}",
    r"()\b(?:ya29\.|hf_|gh[pousr]_|pypi-|eyJ)[\w.-]{16,}",
    r"()(?<![\w.])\d{12,13}(?!\w)",
    r"(\bprojects/)[\w.:-]+",
    r"()[\w.+-]+@[\w-]+(?:\.[\w-]+)+",
    r"()(?<![\w.=-])(?!127\.)\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)",
    r"()(?<![\w:])(?:[0-9a-f]{1,4}:){2,7}:?[0-9a-f]{1,4}(?::[0-9a-f]{1,4})*(?<!\d\d:\d\d:\d\d)(?![\w:])",
    r"(/(?:home|Users)/)[^/\s]+",
]


def _of_this_machine() -> Iterator[str]:
    yield from (str(Path.home()), os.environ.get("USER", ""), socket.gethostname())
    for name, value in os.environ.items():
        if re.fullmatch(_SECRET_NAME, name, re.IGNORECASE) and len(value) >= _SHORTEST_SECRET:
            yield value


def _of_definition(spec: ClusterSpec) -> Iterator[str]:
    buckets = [] if spec.storage in ("auto", "none") else [spec.storage]
    buckets += [place for place in spec.volumes.values() if "://" in place]
    yield from (place for place in spec.volumes.values() if place != AUTO)
    for name, pool in spec.pools.items():
        buckets += pool.buckets
        yield from (getattr(pool, key) or "" for key in _PRIVATE_KEYS if getattr(pool, key) != "create")
        yield from (*pool.private_hosts, pool.identity_file or "", pool.cache or "")
        yield from (node_name(name, address) for address in pool.hosts)
        for address in [*pool.hosts, *filter(None, [pool.jump, pool.login])]:
            user, host, _ = split_address(address)
            yield from (user or "", host)
        if pool.image:
            referred = [os.environ.get(each, "") for each in re.findall(r"\$\{(\w+)\}", pool.image.model_dump_json())]
            yield from (value for value in [*pool.image.env.values(), *referred] if len(value) >= _SHORTEST_SECRET)
    yield from (url.split("/")[2] for url in buckets)


class Redactor:
    """Masks text by its shape, and by what the definition, this machine and `more` are known to hold."""

    def __init__(self, spec: ClusterSpec, more: Iterable[str] = ()) -> None:
        known = {*_of_this_machine(), *_of_definition(spec), *more} - {"", "/"}
        longest_first = sorted(known, key=len, reverse=True)
        # A short name goes only where it is a word of its own, or `me` would maim `time`.
        self._known = re.compile(
            "|".join(re.escape(each) if len(each) > 8 else rf"(?<!\w){re.escape(each)}(?!\w)" for each in longest_first)
        )

    def __call__(self, text: str) -> str:
        text = self._known.sub(MASK, text)
        for pattern in _PATTERNS:
            text = re.sub(pattern, rf"\g<1>{MASK}", text)
        return text
