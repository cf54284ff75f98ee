"""Lists the images in the user's accounts with the pools that use them, and removes those that none does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from gpupool.catalog.kinds import CLOUDS, cloud_of
from gpupool.clouds.account import CloudAccount
from gpupool.clouds.errors import is_unused_cloud
from gpupool.clouds.images import StoredImage, container_mark
from gpupool.clouds.provider import account_for
from gpupool.clouds.scan import CloudResource, IncompleteScan, ResourceScan
from gpupool.clouds.tags import CONTAINER_TAG, ID_TAG, POOL_TAG, STACK_TAG
from gpupool.errors import CouldNotLook, GpuPoolError, ProvisionError, SpecError, suggest
from gpupool.util.units import show_bytes, show_usd


@dataclass(frozen=True)
class KeptImage:
    """One copy of an image, and who runs on it."""

    stored: StoredImage
    users: list[str] | None
    """Each pool that has a node on it, as `STACK/POOL (ID)`. None if not all nodes could be seen."""

    def __str__(self) -> str:
        stored = self.stored
        size = "of unknown size" if stored.size is None else show_bytes(stored.size)
        return f"{stored} on {stored.cloud}: {size}, {show_usd(stored.usd_per_month)} a month"


@dataclass
class ImageSearch:
    """The images that a search found, and why there may be more."""

    images: list[KeptImage] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def named(self, name: str) -> list[KeptImage]:
        """The copies of the image that has this name or id. Raises if there is none."""
        found = [each for each in self.images if name in (each.stored.name, each.stored.id)]
        if found:
            return found
        if self.problems:
            raise CouldNotLook("\n".join([f"No image {name} was found, but not all could be seen.", *self.problems]))
        known = {each.stored.name for each in self.images}
        raise SpecError(f"There is no image {name}. {suggest(name, known) if known else 'There is none at all.'}")


def _is_used_by(image: StoredImage, instance: CloudResource) -> bool:
    if image.kind == "machine":
        return instance.image == image.id.rpartition("/")[2]
    repository = image.id.partition("@")[0]
    marks = map(container_mark, [image.id, *(f"{repository}:{tag}" for tag in image.tags)])
    return instance.tags.get(CONTAINER_TAG, "") in marks


def _pool_of(instance: CloudResource) -> str:
    return f"{instance.tags.get(STACK_TAG)}/{instance.tags.get(POOL_TAG)} ({instance.tags[ID_TAG]})"


def _search(account: CloudAccount, regions: Sequence[str] | None, search: ImageSearch) -> None:
    of_images, of_nodes = ResourceScan(), ResourceScan()
    stored = [*account.machine_images.search(of_images, regions), *account.containers.search(of_images, regions)]
    # A node in any region may run a container.
    instances = account.every_instance(of_nodes) if stored else []
    causes = of_images.causes
    for image in sorted(stored, key=lambda each: (each.name, each.region or "")):
        users = sorted({_pool_of(each) for each in instances if _is_used_by(image, each)})
        is_unknown = not users and _may_hide_users(of_nodes, image)
        search.images.append(KeptImage(image, None if is_unknown else users))
        if is_unknown:
            causes |= of_nodes.causes
    if causes:
        search.problems.append(str(IncompleteScan([], causes)))


def _may_hide_users(scan: ResourceScan, image: StoredImage) -> bool:
    """Whether a listing failed that could have had a node on the image. A region that is forbidden has none."""
    home = f" in {image.region}"
    is_regional = cloud_of(image.cloud).scope == "region"
    return any(not (is_regional and cause.denied) or place.endswith(home) for place, cause in scan.causes.items())


def search_images(
    clouds: Sequence[str] = (), project: str | None = None, regions: Sequence[str] | None = None
) -> ImageSearch:
    """The images on these clouds, or else on each that is in use."""
    search = ImageSearch()
    unused: list[str] = []
    for cloud in [cloud_of(name).name for name in clouds or CLOUDS]:
        try:
            _search(account_for(cloud, project), regions, search)
        except GpuPoolError as error:
            is_unused = is_unused_cloud(error) and not clouds
            (unused if is_unused else search.problems).append(f"{cloud} was not searched for images: {error}")
    if len(unused) == len(CLOUDS):
        search.problems += unused
    return search


def refuse_if_used(images: Sequence[KeptImage], problems: Sequence[str]) -> None:
    """Raise unless it is known that no pool has a node on any of these. `problems` are those of their search."""
    for image in images:
        if image.users:
            raise ProvisionError(
                f"Nothing was removed. The image {image.stored} is used by {', '.join(image.users)}. "
                "Take that down first, with `gpupool down ID`."
            )
        if image.users is None:
            raise CouldNotLook("\n".join([f"Nothing was removed, since a pool may use {image.stored}.", *problems]))


def remove(image: StoredImage) -> None:
    """Delete one copy of an image."""
    account = account_for(image.cloud, image.project)
    store = account.machine_images if image.kind == "machine" else account.containers
    store.remove(image)
