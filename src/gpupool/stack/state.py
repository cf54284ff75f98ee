"""A stack's state, as `pulumi stack export` gives it."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from gpupool import inventory
from gpupool.clouds.contract import CLUSTER_TYPE, Landing

_SECRET = "4dabf18193072939515e22adb298388d"
NODE_TYPES = ("aws:ec2/instance:Instance", "gcp:compute/instance:Instance", "pulumi-python:dynamic/gpupool:Host")


def name_in(urn: str) -> str:
    return urn.rpartition("::")[2]


def _revealed(value: Any) -> Any:
    if isinstance(value, dict):
        if _SECRET in value and "plaintext" in value:
            return _revealed(json.loads(value["plaintext"]))
        return {key: _revealed(item) for key, item in value.items()}
    return [_revealed(item) for item in value] if isinstance(value, list) else value


@dataclass
class State:
    deployment: dict[str, Any]

    @property
    def resources(self) -> list[dict[str, Any]]:
        return self.deployment.get("resources") or []

    @property
    def interrupted(self) -> bool:
        return bool(self.deployment.get("pending_operations"))

    @property
    def id(self) -> str | None:
        """What the stack's resources are tagged with. None before its first `up`, and after its end."""
        identity = self.memory("identity")
        return identity["id"] if identity else None

    @property
    def inventory(self) -> inventory.Inventory | None:
        """The component's own output, which a failed update and a user's own program both leave in place."""
        for resource in self.resources:
            if resource["type"] == CLUSTER_TYPE and (stored := resource.get("outputs", {}).get(inventory.OUTPUT)):
                return inventory.Inventory.load(_revealed(stored))
        return None

    def without(self, ids: set[str]) -> State:
        """The same state, with no trace of the resources that have these ids."""
        gone = {resource["urn"] for resource in self.resources if resource.get("id") in ids}
        kept = [dict(resource) for resource in self.resources if resource.get("id") not in ids]
        # A resource that awaits deletion shares its URN with the one that replaced it.
        gone -= {resource["urn"] for resource in kept}
        for resource in kept:
            resource["dependencies"] = [urn for urn in resource.get("dependencies", []) if urn not in gone]
            resource["propertyDependencies"] = {
                name: [urn for urn in urns or [] if urn not in gone]
                for name, urns in resource.get("propertyDependencies", {}).items()
            }
        return State({**self.deployment, "resources": kept})

    def memory(self, role: str) -> Any:
        for resource in self.resources:
            if resource["type"].endswith("gpupool:Memory") and name_in(resource["urn"]).partition(".")[2] == role:
                return json.loads(_revealed(resource["outputs"]["value"]))
        return None

    def landing(self, group: str) -> Landing | None:
        kept = self.memory(f"{group}.site")
        return kept and Landing(**kept["landing"])

    @property
    def places(self) -> list[list[str]]:
        """Each cloud with its region, or on GCP its project."""
        keys = {"pulumi:providers:aws": ("aws", "region"), "pulumi:providers:gcp": ("gcp", "project")}
        providers = [(keys[each["type"]], each.get("inputs", {})) for each in self.resources if each["type"] in keys]
        return [[cloud, inputs[key]] for (cloud, key), inputs in providers if key in inputs]
