"""The dynamic providers. Pulumi stores this module's path and these classes' names in state: keep them."""

from __future__ import annotations

import json
import secrets
import time
from typing import Any

from pulumi.dynamic import CreateResult, DiffResult, ResourceProvider, UpdateResult

Props = dict[str, Any]


class MemoryProvider(ResourceProvider):
    """Keeps its first value, whatever is proposed later, for as long as that value still holds."""

    def create(self, props: Props) -> CreateResult:
        return CreateResult("memory", _outputs(props))

    def diff(self, _id: str, olds: Props, news: Props) -> DiffResult:
        rules, key = json.loads(news["rules"]), olds.get("key")
        holds = olds["basis"] == news["basis"] or key in rules["accepts"]
        expired = bool(olds.get("expires")) and time.time() > olds["expires"]
        forced = rules["forced"] and olds["value"] != news["value"]
        return DiffResult(changes=not holds or expired or forced or key in rules["rejects"] or olds["value"] == "null")

    def update(self, _id: str, _olds: Props, news: Props) -> UpdateResult:
        return UpdateResult(_outputs(news))


class HostProvider(ResourceProvider):
    """A node's folder, on this machine or on an SSH host. Deleting it ends what runs from there."""

    def create(self, props: Props) -> CreateResult:
        # It tells this node from a retired one of the same name.
        return CreateResult(props["root"], {**_outputs(props), "generation": secrets.token_hex(4)})

    def diff(self, _id: str, olds: Props, news: Props) -> DiffResult:
        changed = [name for name, value in _outputs(news).items() if name != "generation" and olds.get(name) != value]
        return DiffResult(bool(changed), [name for name in changed if name == "root"], delete_before_replace=True)

    def update(self, _id: str, olds: Props, news: Props) -> UpdateResult:
        return UpdateResult({**_outputs(news), "generation": olds.get("generation")})

    def delete(self, _id: str, props: Props) -> None:
        from gpupool.clouds.retirement import retire

        retire(props)


def _outputs(props: Props) -> Props:
    return {name: value for name, value in props.items() if name not in ("__provider", "rules")}
