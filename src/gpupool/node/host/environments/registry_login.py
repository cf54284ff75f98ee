"""Logs docker or podman in to a registry for one command. The password is never written to a disk."""

from __future__ import annotations

import base64
import contextlib
import http.client
import io
import json
import os
import tempfile
import urllib.error
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import Request

from gpupool.node import watchdog
from gpupool.protocol.failures import FailureKind, Refused
from gpupool.protocol.repositories import Repository
from gpupool.util.files import read_json
from gpupool.util.web import opener

GOOGLE_USER = "oauth2accesstoken"
# A credential helper, as both engines know them. It answers from its environment.
_HELPER = '#!/bin/sh\ncat >/dev/null\n[ "$1" = get ] && printf %s "$GPUPOOL_REGISTRY_LOGIN"\n'


@dataclass(frozen=True)
class Login:
    """A user name and a short-lived password for a registry."""

    user: str
    password: str = field(repr=False)

    @classmethod
    def of_ecr_token(cls, token: str) -> Login:
        """The login in an answer to ECR's GetAuthorizationToken."""
        user, _, password = base64.b64decode(token).decode().partition(":")
        return cls(user, password)


def _docker_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")


def has_own_login(host: str) -> bool:
    """Whether docker's settings on this machine have a way in to a registry."""
    settings = read_json(_docker_folder() / "config.json", {})
    return host in settings.get("auths", {}) or host in settings.get("credHelpers", {})


@contextlib.contextmanager
def logged_in(host: str, login: Login, parent: Path) -> Iterator[dict[str, str]]:
    """Give the variables under which either engine uses `login` for `host`. `parent` must allow programs."""
    with tempfile.TemporaryDirectory(prefix="login-", dir=parent) as scratch:
        folder = Path(scratch)
        helper = folder / "docker-credential-gpupool"
        helper.write_text(_HELPER)
        helper.chmod(0o700)
        # The context says where docker's daemon is, as under Docker Desktop.
        context = read_json(_docker_folder() / "config.json", {}).get("currentContext", "")
        (folder / "contexts").symlink_to(_docker_folder() / "contexts")
        (folder / "config.json").write_text(json.dumps({"credHelpers": {host: "gpupool"}, "currentContext": context}))
        yield {
            "DOCKER_CONFIG": scratch,
            "REGISTRY_AUTH_FILE": str(folder / "config.json"),
            "PATH": os.pathsep.join([scratch, os.environ.get("PATH", os.defpath)]),
            "GPUPOOL_REGISTRY_LOGIN": json.dumps({"ServerURL": host, "Username": login.user, "Secret": login.password}),
        }


def login_of_role(repository: Repository) -> Login:
    """The login that this cloud node's own role gets for a registry of its cloud."""
    try:
        if not repository.is_in_ecr:
            return Login(GOOGLE_USER, watchdog.google_token())
        with opener().open(_ecr_token_request(repository.region), timeout=60) as reply:
            return Login.of_ecr_token(json.load(reply)["authorizationData"][0]["authorizationToken"])
    except urllib.error.HTTPError as refusal:
        cause = f"{refusal.code} {refusal.read(300).decode(errors='replace')}"
    except (OSError, http.client.HTTPException) as error:
        cause = str(error)
    raise Refused(f"could not log in to {repository.host}: {cause}. {remedy_for(repository)}", FailureKind.SETUP)


def remedy_for(repository: Repository) -> str:
    """What to do when a node's role is not let in."""
    return (
        f"For its role to read {repository.name}, name a container from there in the pool's own image, and run "
        "`gpupool up`. A role or service account of your own needs the grant from you"
    )


def _ecr_token_request(region: str) -> Request:
    # Only nodes on AWS are given awscrt.
    from awscrt import auth
    from awscrt.http import HttpHeaders, HttpRequest

    url = os.environ.get("AWS_ENDPOINT_URL", f"https://api.ecr.{region}.amazonaws.com").rstrip("/") + "/"
    headers = [
        ("Host", urlsplit(url).netloc),
        ("Content-Type", "application/x-amz-json-1.1"),
        ("X-Amz-Target", "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken"),
    ]
    keys = watchdog.aws_keys()
    signing = auth.AwsSigningConfig(
        algorithm=auth.AwsSigningAlgorithm.V4,
        signature_type=auth.AwsSignatureType.HTTP_REQUEST_HEADERS,
        credentials_provider=auth.AwsCredentialsProvider.new_static(
            keys["AccessKeyId"], keys["SecretAccessKey"], keys["Token"]
        ),
        region=region,
        service="ecr",
    )
    signed = auth.aws_sign_request(HttpRequest("POST", "/", HttpHeaders(headers), io.BytesIO(b"{}")), signing).result()
    return Request(url, b"{}", dict(signed.headers), method="POST")
