"""Google's client, with every failure as one line. It honours the settings that Pulumi's provider does."""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
import os
import re
import time
from collections.abc import Iterator
from typing import Any

import google.auth
import google.auth.exceptions
import google.oauth2.credentials
import google_auth_httplib2
import httplib2
from googleapiclient import discovery
from googleapiclient.errors import HttpError

from gpupool.clouds.errors import CloudError

log = logging.getLogger(__name__)

Described = dict[str, Any]
"""One resource or operation, as Google's client gives it."""
NO_CREDENTIALS = "No usable GCP credentials were found. Run `gcloud auth application-default login`."
_PROJECT_SETTINGS = ("GOOGLE_PROJECT", "GOOGLE_CLOUD_PROJECT", "GCLOUD_PROJECT", "CLOUDSDK_CORE_PROJECT")
# Each API's version, and the provider's setting for its endpoint.
_APIS = {
    "artifactregistry": ("v1", "GOOGLE_ARTIFACT_REGISTRY_CUSTOM_ENDPOINT"),
    "cloudresourcemanager": ("v1", "GOOGLE_RESOURCE_MANAGER_CUSTOM_ENDPOINT"),
    "compute": ("v1", "GOOGLE_COMPUTE_CUSTOM_ENDPOINT"),
    "iam": ("v1", "GOOGLE_IAM_CUSTOM_ENDPOINT"),
    "secretmanager": ("v1", "GOOGLE_SECRET_MANAGER_CUSTOM_ENDPOINT"),
    "serviceusage": ("v1beta1", "GOOGLE_SERVICE_USAGE_CUSTOM_ENDPOINT"),
    "storage": ("v1", "GOOGLE_STORAGE_CUSTOM_ENDPOINT"),
}


class GcpError(CloudError):
    """A request to GCP failed. `status` is the HTTP status, or 0 if there was no answer."""

    def __init__(self, message: str, status: int = 0, no_credentials: bool = False) -> None:
        # GCP sends a rate limit as a 403 too.
        throttled = re.search("Quota exceeded|Rate Limit", message, re.IGNORECASE)
        super().__init__(message, denied=status == 403 and not throttled, no_credentials=no_credentials)
        self.status = status

    @property
    def is_absence(self) -> bool:
        """Whether it says that the thing does not exist."""
        return self.status == 404


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except google.auth.exceptions.DefaultCredentialsError:
        raise GcpError(NO_CREDENTIALS, no_credentials=True) from None
    except google.auth.exceptions.GoogleAuthError:
        raise GcpError(NO_CREDENTIALS) from None
    except HttpError as error:
        reason = error.reason.partition("\n")[0]
        raise GcpError(f"GCP refused: Error {error.status_code}: {reason}", error.status_code) from None
    except (OSError, httplib2.HttpLib2Error) as error:
        raise GcpError(f"GCP could not be reached: {error}") from None


class GcpSession:
    """The user's credentials, a project, and a client for each API."""

    def __init__(self, project: str | None) -> None:
        self._project = project or next((os.environ[name] for name in _PROJECT_SETTINGS if os.environ.get(name)), None)
        self._apis: dict[str, Any] = {}

    @functools.cached_property
    def _login(self) -> tuple[Any, str | None]:
        if token := os.environ.get("GOOGLE_OAUTH_ACCESS_TOKEN"):
            return google.oauth2.credentials.Credentials(token), None
        with _translated():
            return google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])

    @property
    def project(self) -> str:
        """The project that was named, or else that of the credentials."""
        if project := self._project or self._login[1]:
            return project
        raise GcpError("No GCP project is named. Set the pool's `project`, or GOOGLE_PROJECT.")

    def copy(self) -> GcpSession:
        """A session for another thread, with the same credentials. Google's clients cannot be shared."""
        other = copy.copy(self)
        other._apis = {}
        return other

    def token(self) -> str:
        """An access token that is valid now."""
        credentials = self._login[0]
        if not credentials.valid:
            with _translated():
                credentials.refresh(google_auth_httplib2.Request(httplib2.Http()))
        return credentials.token

    def _collection(self, path: list[str]) -> Any:
        name = path[0]
        key = ".".join(path)
        if name not in self._apis:
            version, setting = _APIS[name]
            endpoint = os.environ.get(setting)
            if endpoint and name not in ("compute", "storage"):
                endpoint = endpoint.removesuffix("v1/")  # their methods have the version in their own paths
            options = {"api_endpoint": endpoint} if endpoint else None
            self._apis[name] = discovery.build(name, version, credentials=self._login[0], client_options=options)
        if key not in self._apis:
            self._apis[key] = getattr(self._collection(path[:-1]), path[-1])()
        return self._apis[key]

    def call(self, method: str, **arguments: object) -> Any:
        """Make one request. `method` is as in `compute.instances.get`."""
        log.debug("Asking GCP for %s", method)
        *path, action = method.split(".")
        with _translated():
            return getattr(self._collection(path), action)(**arguments).execute(num_retries=4)

    def items(self, method: str, key: str = "items", **arguments: object) -> Iterator[Described]:
        """Every page's items. Those of an aggregated list are taken out of their zones and regions."""
        while True:
            page = self.call(method, **arguments)
            found = page.get(key, [])
            if isinstance(found, dict):
                found = [each for scope in found.values() for each in scope.get(method.split(".")[1], [])]
            yield from found
            if "nextPageToken" not in page:
                return
            arguments["pageToken"] = page["nextPageToken"]

    def finish(self, operation: Described) -> None:
        """Wait for an operation of the Compute API, and raise if it failed."""
        scope = next((key for key in ("zone", "region") if key in operation), None)
        where = {scope: operation[scope].rpartition("/")[2]} if scope else {}
        while operation["status"] != "DONE":
            time.sleep(1)
            method = f"compute.{scope or 'global'}Operations.wait"
            operation = self.call(method, project=self.project, operation=operation["name"], **where)
        if "error" in operation:
            raise GcpError(
                f"GCP failed: {operation['error']['errors'][0]['message']}", operation.get("httpErrorStatusCode", 0)
            )
