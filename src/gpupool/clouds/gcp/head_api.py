"""What a pool's head asks of GCP. `gcp/range.py` declares the grants that allow just this."""

from __future__ import annotations

import base64
import http.client
import json
import os
import re
import urllib.error
import uuid
from collections.abc import Mapping
from typing import TypedDict, cast
from urllib.parse import urlencode
from urllib.request import Request

from gpupool.clouds.gcp import error_patterns
from gpupool.clouds.tags import ID_TAG, LAUNCH_TAG, POOL_TAG, UNSAVED_TAG
from gpupool.node import watchdog
from gpupool.node.head.cloud.api import CloudApi, CloudRefusal, Instance, InstanceState, LaunchRequest, RefusalKind
from gpupool.protocol.scaling import CloudRange
from gpupool.util.log import ignoring
from gpupool.util.web import opener

# Waiting for an operation takes up to two minutes.
ANSWER_SECONDS = 150
# How long flex-start waits for stock. The longest is only for one node with nowhere else to go: a job's first nodes
# would bill while the others wait.
FLEX_WAIT_SECONDS, LONGEST_FLEX_WAIT_SECONDS = 300, 7200
_STATES: dict[str, InstanceState] = {
    "PENDING_STOP": "ending",
    "STOPPING": "ending",
    "DEPROVISIONING": "ending",
    "SUSPENDING": "ending",
    "STOPPED": "stopped",
    "SUSPENDED": "stopped",
    "TERMINATED": "stopped",
}
# The order matters: a rate limit is worded as a quota, and a stockout comes with status 503.
_KINDS: list[tuple[str, RefusalKind]] = [
    (error_patterns.OVER_NAMED_QUOTA, "quota"),
    *((pattern, "stock") for pattern in [*error_patterns.OUT_OF_STOCK, error_patterns.NOT_IN_ZONE]),
    *((pattern, "transient") for pattern in error_patterns.TRANSIENT.values()),
    (error_patterns.OVER_ANY_QUOTA, "quota"),
    (f"Error 40[13]|{error_patterns.NO_SUCH_ACCOUNT}", "denied"),
]
# Without this, a listing has each instance's user-data.
_LISTED_FIELDS = "nextPageToken,items/*/instances(name,zone,status,labels,networkInterfaces)"

Json = dict[str, object]


class _Operation(TypedDict, total=False):
    name: str
    status: str
    error: dict[str, list[Json]]


class _Card(TypedDict, total=False):
    networkIP: str
    accessConfigs: list[dict[str, str]]


class _Listed(TypedDict):
    name: str
    zone: str
    status: str
    labels: dict[str, str]
    networkInterfaces: list[_Card]


class _Disk(TypedDict):
    initializeParams: dict[str, str]


class _Properties(TypedDict, total=False):
    """The keys of a template's request that a head changes."""

    machineType: str
    disks: list[_Disk]
    guestAccelerators: list[dict[str, str]]
    labels: dict[str, str]
    metadata: dict[str, list[dict[str, str]]]
    resourcePolicies: list[str]


class GcpRefusal(CloudRefusal):
    """`status` is the HTTP status, or 0 for the error of an operation."""

    def __init__(self, text: str, status: int = 0) -> None:
        kinds = (kind for pattern, kind in _KINDS if re.search(pattern, f"Error {status}: {text}"))
        kind: RefusalKind = next(kinds, "other")
        # Asking again with the same token would only give the same operation back.
        if kind == "transient" and not status:
            kind = "stock"
        # What it says of stock is a paragraph of advice.
        is_sold_out = any(re.search(pattern, text) for pattern in error_patterns.OUT_OF_STOCK)
        super().__init__("out of stock" if is_sold_out and kind == "stock" else text.partition("\n")[0], kind)
        self.status = status


def _instance_of(project: str, listed: _Listed) -> Instance:
    card = listed["networkInterfaces"][0]
    return Instance(
        id=f"projects/{project}/zones/{listed['zone'].rpartition('/')[2]}/instances/{listed['name']}",
        launch=listed["labels"][LAUNCH_TAG],
        state=_STATES.get(listed["status"], "running"),
        private_host=card.get("networkIP"),
        public_host=card.get("accessConfigs", [{}])[0].get("natIP"),
        has_unsaved_results=UNSAVED_TAG in listed["labels"],
    )


def _as_instance(properties: _Properties, zone: str) -> _Properties:
    """The same properties for one instance, which takes the paths of what they name."""
    project, region = zone.partition("/zones/")[0], zone.rpartition("/")[2][:-2]
    properties["machineType"] = f"{zone}/machineTypes/{properties['machineType']}"
    for parameters in (disk["initializeParams"] for disk in properties["disks"]):
        parameters["diskType"] = f"{zone}/diskTypes/{parameters['diskType']}"
    for card in properties.get("guestAccelerators", []):
        card["acceleratorType"] = f"{zone}/acceleratorTypes/{card['acceleratorType']}"
    policies = properties.get("resourcePolicies", [])
    properties["resourcePolicies"] = [f"{project}/regions/{region}/resourcePolicies/{name}" for name in policies]
    return properties


def _request_id(name: str) -> str:
    """What makes a repeated request count once."""
    return urlencode({"requestId": uuid.uuid5(uuid.NAMESPACE_DNS, name)})


class KindApi(CloudApi):
    """Compute Engine and Secret Manager."""

    launch_pause = 0.05
    listing_lag = 0

    def __init__(self) -> None:
        self._opener = opener()
        self._compute = os.environ.get("GOOGLE_COMPUTE_CUSTOM_ENDPOINT", "https://compute.googleapis.com/compute/v1/")
        self._secrets = os.environ.get(
            "GOOGLE_SECRET_MANAGER_CUSTOM_ENDPOINT", "https://secretmanager.googleapis.com/v1/"
        )

    def _send(self, method: str, url: str, body: Mapping[str, object] | None = None) -> Json:
        try:
            headers = {"Authorization": f"Bearer {watchdog.google_token()}", "Content-Type": "application/json"}
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise CloudRefusal(f"the head's metadata service gave no credentials: {error}", "transient") from None
        data = None if body is None else json.dumps(body).encode()
        try:
            with self._opener.open(Request(url, data, headers, method=method), timeout=ANSWER_SECONDS) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            said = error.read().decode(errors="replace")
            with ignoring("reading an error that is not JSON", ValueError, KeyError):
                said = json.loads(said)["error"]["message"]
            raise GcpRefusal(said, error.code) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise CloudRefusal(f"GCP did not answer: {error}", "transient") from None

    def _finish(self, zone: str, started: Json) -> None:
        """Wait for an operation, and raise if it failed."""
        operation = cast(_Operation, started)
        while operation["status"] != "DONE":
            waited = self._send("POST", f"{self._compute}{zone}/operations/{operation['name']}/wait")
            operation = cast(_Operation, waited)
        if "error" in operation:
            # A bulk insert's first error says only that it made too few.
            causes = [f"{each['code']}: {each['message']}" for each in reversed(operation["error"]["errors"])]
            raise GcpRefusal(" ".join(dict.fromkeys(causes)))

    def launch(self, pool: CloudRange, request: LaunchRequest) -> list[str]:
        """A bulk insert, with as many at least as at most. Only an insert of one instance can wait for flex-start."""
        template = request.template
        zone = f"projects/{pool.details['project']}/zones/{template.zone}"
        stem = f"{pool.details['name_prefix']}{request.launch}-{request.number}"
        names = [f"{stem}-{index}" for index in range(request.count)]
        properties: _Properties = json.loads(template.request)
        properties["labels"][LAUNCH_TAG] = request.launch
        properties["metadata"]["items"].append({"key": "user-data", "value": request.user_data})
        if template.placement and request.count > 1:
            properties["resourcePolicies"] = [template.placement]
        if template.capacity == "flex-start":
            wait = LONGEST_FLEX_WAIT_SECONDS if request.count == 1 and request.is_last else FLEX_WAIT_SECONDS
            self._insert_each(zone, names, _as_instance(properties, zone), wait)
        else:
            counts = {"count": request.count, "minCount": request.count}
            body = {**counts, "instanceProperties": properties, "perInstanceProperties": {name: {} for name in names}}
            url = f"{self._compute}{zone}/instances/bulkInsert?{_request_id(stem)}"
            self._finish(zone, self._send("POST", url, body))
        return [f"{zone}/instances/{name}" for name in names]

    def _insert_each(self, zone: str, names: list[str], instance: _Properties, wait: int) -> None:
        """Insert instances one by one, and delete them all if one is refused."""
        try:
            started = []
            for name in names:
                body = {**instance, "name": name, "params": {"requestValidForDuration": {"seconds": wait}}}
                started.append(self._send("POST", f"{self._compute}{zone}/instances?{_request_id(name)}", body))
            for operation in started:
                self._finish(zone, operation)
        except CloudRefusal as refusal:
            for name in names if refusal.kind != "transient" else []:
                # One that stays is ended as a stray.
                with ignoring(f"deleting {name}, which came without the others", CloudRefusal):
                    self._send("DELETE", f"{self._compute}{zone}/instances/{name}")
            raise

    def instances(self, pool: CloudRange) -> list[Instance]:
        """One listing for all zones."""
        project = pool.details["project"]
        query = {"filter": f'labels.{ID_TAG} = "{pool.stack_id}"', "fields": _LISTED_FIELDS}
        ours = {ID_TAG: pool.stack_id, POOL_TAG: pool.label}
        found = []
        while True:
            page = self._send("GET", f"{self._compute}projects/{project}/aggregated/instances?{urlencode(query)}")
            for zone in cast(dict[str, dict[str, list[_Listed]]], page.get("items", {})).values():
                for listed in zone.get("instances", []):
                    labels = listed.get("labels", {})
                    if LAUNCH_TAG in labels and ours.items() <= labels.items():
                        found.append(_instance_of(project, listed))
            if "nextPageToken" not in page:
                return found
            query["pageToken"] = str(page["nextPageToken"])

    def end(self, instance: Instance) -> None:
        """Delete it, unless it has gone."""
        try:
            self._send("DELETE", self._compute + instance.id)
        except GcpRefusal as refusal:
            if refusal.status != 404:
                raise

    def _latest_version(self, pool: CloudRange) -> Json | None:
        try:
            return self._send("GET", f"{self._secrets}{pool.secret}/versions/latest:access")
        except GcpRefusal as refusal:
            if refusal.status != 404:
                raise
            return None

    def read_secret(self, pool: CloudRange) -> str | None:
        """The secret's latest version."""
        latest = self._latest_version(pool)
        return base64.b64decode(cast(dict[str, str], latest["payload"])["data"]).decode() if latest else None

    def write_secret(self, pool: CloudRange, text: str) -> None:
        """Add a version, and destroy the one before, since each bills."""
        before = self._latest_version(pool)
        payload = {"data": base64.b64encode(text.encode()).decode()}
        self._send("POST", f"{self._secrets}{pool.secret}:addVersion", {"payload": payload})
        if before:
            with ignoring("destroying a secret's earlier version, which goes with the stack", CloudRefusal):
                self._send("POST", f"{self._secrets}{before['name']}:destroy", {})
