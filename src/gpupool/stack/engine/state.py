"""A stack's state, as `pulumi stack export` gives it."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, TypedDict

from gpupool.catalog.kinds import CLOUDS
from gpupool.clouds.location import Location
from gpupool.clouds.names import CLUSTER_TYPE
from gpupool.protocol.inventory import OUTPUT, Inventory
from gpupool.util.files import digest_of

_SECRET = "4dabf18193072939515e22adb298388d"
NODE_TYPES = (*(cloud.pulumi_node_type for cloud in CLOUDS.values()), "pulumi-python:dynamic/gpupool:Host")


def name_in(urn: str) -> str:
    """Return the resource's name that a URN ends in."""
    return urn.rpartition("::")[2]


def _revealed(value: Any) -> Any:
    """Replace each secret in a JSON value by what it holds."""
    if isinstance(value, dict):
        if _SECRET in value and "plaintext" in value:
            return _revealed(json.loads(value["plaintext"]))
        return {key: _revealed(item) for key, item in value.items()}
    return [_revealed(item) for item in value] if isinstance(value, list) else value


class StoredResource(TypedDict, total=False):
    """The keys that gpupool reads of a resource in the state. The SDK has no type for it."""

    urn: str
    type: str
    id: str
    inputs: dict[str, Any]
    outputs: dict[str, Any]
    dependencies: list[str]
    propertyDependencies: dict[str, list[str] | None]


@dataclass
class State:
    """A stack's resources, as the engine last recorded them."""

    deployment: dict[str, Any]
    """Pulumi's own JSON, kept whole so that it can be imported again."""
    version: int = 3
    """The version of that JSON's format."""

    @property
    def resources(self) -> list[StoredResource]:
        """All of them, with providers and components."""
        return self.deployment.get("resources") or []

    @property
    def interrupted(self) -> bool:
        """Whether an update has begun steps that it has not ended."""
        return bool(self.deployment.get("pending_operations"))

    @property
    def has_passphrase(self) -> bool:
        """Whether a passphrase encrypts its secrets, and not a key service."""
        return bool(self.deployment.get("secrets_providers", {}).get("type") == "passphrase")

    @property
    def id(self) -> str | None:
        """What the stack's resources are tagged with. None before its first `up`, and after its end."""
        identity = self.memory("identity")
        return identity["id"] if identity else None

    @property
    def inventory(self) -> Inventory | None:
        """The stack's nodes, from the component's output, which failed updates and users' own programs have too."""
        for resource in self.resources:
            stored = resource.get("outputs", {}).get(OUTPUT)
            if resource["type"] == CLUSTER_TYPE and stored:
                return Inventory.load(_revealed(stored))
        return None

    def has_cluster(self, stack_id: str) -> bool:
        """Whether one of its components has this id."""
        identities = [each for each in self.resources if name_in(each["urn"]).partition(".")[2] == "identity"]
        return any(stack_id in str(each.get("outputs", {}).get("value")) for each in identities)

    def cluster_outputs(self, stack_id: str) -> dict[str, Any] | None:
        """The outputs of the component that has this id. A program of the user's own may have several."""
        clusters = [resource.get("outputs", {}) for resource in self.resources if resource["type"] == CLUSTER_TYPE]
        return next((each for each in clusters if each.get(OUTPUT, {}).get("id") == stack_id), None)

    def was_made_from(self, stack_id: str, definition: object) -> bool:
        """Whether the last update of that component had this definition, as plain data."""
        return (self.cluster_outputs(stack_id) or {}).get("definition") == digest_of(definition)

    def inventory_of(self, stack_id: str) -> Inventory | None:
        """That component's inventory."""
        outputs = self.cluster_outputs(stack_id)
        return Inventory.load(_revealed(outputs[OUTPUT])) if outputs else None

    def without(self, ids: set[str]) -> State:
        """The same state, with no trace of the resources that have these ids."""
        gone = {resource["urn"] for resource in self.resources if resource.get("id") in ids}
        kept = [resource.copy() for resource in self.resources if resource.get("id") not in ids]
        # A resource that awaits deletion shares its URN with the one that replaced it.
        gone -= {resource["urn"] for resource in kept}
        for resource in kept:
            resource["dependencies"] = [urn for urn in resource.get("dependencies", []) if urn not in gone]
            resource["propertyDependencies"] = {
                name: [urn for urn in urns or [] if urn not in gone]
                for name, urns in resource.get("propertyDependencies", {}).items()
            }
        return State({**self.deployment, "resources": kept}, self.version)

    def memory(self, role: str) -> Any:
        """Return the JSON value that the stack has remembered for a role, or None."""
        for resource in self.resources:
            if resource["type"].endswith("gpupool:Memory") and name_in(resource["urn"]).partition(".")[2] == role:
                return json.loads(_revealed(resource["outputs"]["value"]))
        return None

    def location(self, group: str) -> Location | None:
        """Return where a group of nodes was placed, or None."""
        kept = self.memory(f"{group}.site")
        return Location(**kept["landing"]) if kept else None

    @property
    def places(self) -> list[list[str]]:
        """Where the stack is: each cloud's name with a region or a project, whichever is that cloud's scope."""
        clouds = {cloud.pulumi_provider_type: cloud for cloud in CLOUDS.values()}
        places = []
        for resource in self.resources:
            cloud = clouds.get(resource["type"])
            if cloud and cloud.scope in resource.get("inputs", {}):
                places.append([cloud.name, resource["inputs"][cloud.scope]])
        return places
