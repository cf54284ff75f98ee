"""Where a stack's volumes and folders lie, and how this machine reaches a store."""

from __future__ import annotations

import functools
import posixpath
from collections.abc import Mapping
from pathlib import Path

from gpupool.catalog.kinds import cloud_of_bucket, kind_of
from gpupool.errors import CouldNotLook, NodeError, SpecError, suggest
from gpupool.node.storage.bucket_store import BucketStore
from gpupool.node.storage.folder_store import FolderStore
from gpupool.node.storage.remote_store import RemoteStore
from gpupool.node.storage.store import Store
from gpupool.protocol.inventory import Volume
from gpupool.protocol.rpc import GetRoom
from gpupool.protocol.stored import Place
from gpupool.runner.nodes.client import AgentClient
from gpupool.runner.nodes.group import CloudView, NodeGroup, on_each


def cloud_holding(place: Place) -> str:
    """The name of the cloud that a bucket is on."""
    cloud = cloud_of_bucket(place.url)
    assert cloud, "A folder is on no cloud."
    return cloud.name


def on_node(agent: AgentClient, url: str) -> Place:
    """The place of a folder on one node."""
    return Place(url, node=agent.node.name, host=agent.node.private_host, port=agent.greet().port)


def named_volume(volumes: Mapping[str, Volume], name: str) -> Volume:
    """The volume of that name."""
    if name not in volumes:
        declare = f"Add `volumes: {{{name or 'NAME'}: auto}}` to its definition, and run `gpupool up`."
        raise SpecError(f"The stack has no volume {name!r}. {suggest(name, volumes) if volumes else ''} {declare}")
    return volumes[name]


def folder_of(volume: Volume) -> str:
    """A volume's folder, as a node takes it."""
    return posixpath.join("~", volume.url)


def is_on_one_host(volume: Volume) -> bool:
    """Whether gpupool keeps a volume in the home of one of the stack's hosts."""
    return bool(volume.kept_on and kind_of(volume.kept_on).has_hosts)


def keeper_of(groups: list[NodeGroup], volume: Volume) -> AgentClient:
    """The host that has a volume, wherever it now stands in the definition. For a new one, that is the first."""
    group_of = {agent: group for group in groups if group.pool.cloud == volume.kept_on for agent in group.agents}
    hosts = list(group_of)

    def has_it(agent: AgentClient) -> bool:
        group_of[agent].require_current_head()
        return not group_of[agent].reach(agent).ask(GetRoom([folder_of(volume)])).lacks

    answers: dict[AgentClient, bool | NodeError] = {}
    for batch in (hosts[:1], hosts[1:]):
        answers |= on_each(batch, has_it)
        if having := [agent for agent, answer in answers.items() if answer is True]:
            return having[0]
    if silent := [str(answer) for answer in answers.values() if isinstance(answer, NodeError)]:
        raise CouldNotLook(f"The volume in {folder_of(volume)} may be on a host that cannot be asked. {silent[0]}")
    return hosts[0]


def open_bucket_store(place: Place, cloud: CloudView) -> Store:
    """A bucket, with the user's own credentials."""
    from gpupool.node.storage.bucket import Bucket

    return BucketStore(Bucket(place.url, place.region, functools.partial(cloud.credentials, cloud_holding(place))))


def open_on(agent: AgentClient, place: Place) -> Store:
    """A store as one node sees it."""
    if agent.pool.is_local and not place.scheme:
        return FolderStore(Path(agent.node.root) / Path(place.url).expanduser())
    return RemoteStore(place, agent.talk)
