"""An AWS account's baked AMIs, and its pushed containers in ECR."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from gpupool.clouds.aws.session import AwsError, AwsSession, Described
from gpupool.clouds.aws.sweeping import all_regions
from gpupool.clouds.errors import unless_absent
from gpupool.clouds.images import BAKED_PREFIX, ImageState, StoredImage, container_name, is_baked_name
from gpupool.clouds.scan import ResourceScan
from gpupool.errors import ProvisionError
from gpupool.node.host.environments.registry_login import Login
from gpupool.protocol.repositories import OWN

T = TypeVar("T")
_STATES: dict[str, ImageState] = {"available": "ready", "pending": "pending", "transient": "pending"}


def in_regions(
    session: AwsSession, scan: ResourceScan, regions: Sequence[str] | None, what: str, listing: Callable[[str], list[T]]
) -> list[T]:
    """What a listing gives in these regions, or in all. `scan` is told of those that fail."""

    def look(region: str) -> list[T]:
        with scan.looking_at(f"{what} in {region}"):
            return listing(region)
        return []

    if regions is None:
        regions = all_regions(session, scan)
    with ThreadPoolExecutor(8) as threads:
        return [each for found in threads.map(look, regions) for each in found]


class Amis:
    """The `MachineImages` of an account. Each region has its own copy."""

    def __init__(self, session: AwsSession) -> None:
        self._session = session

    def _named(self, pattern: str, region: str) -> list[StoredImage]:
        # Anyone can publish an AMI of any name, so only the account's own count.
        named = [{"Name": "name", "Values": [pattern]}]
        reply = self._session.call("ec2", region, "describe_images", Owners=["self"], Filters=named)
        listed = [each for each in reply.get("Images", []) if each["State"] != "deregistered"]
        return [self._stored(each, region) for each in listed if is_baked_name(each["Name"])]

    def _stored(self, image: Described, region: str) -> StoredImage:
        disks = [each["Ebs"] for each in image.get("BlockDeviceMappings", []) if "Ebs" in each]
        state = _STATES.get(image["State"], "failed")
        made = image.get("CreationDate")
        return StoredImage(
            "aws",
            "machine",
            image["Name"],
            image["ImageId"],
            region,
            state,
            size=self._size(disks, region) if state == "ready" else None,
            disk_gb=max((each.get("VolumeSize", 0) for each in disks), default=0),
            created=datetime.datetime.fromisoformat(made.replace("Z", "+00:00")).timestamp() if made else None,
            description=image.get("Description", ""),
        )

    def _size(self, disks: list[Described], region: str) -> int | None:
        """The bytes in the snapshots of an AMI's disks."""
        ids = [each["SnapshotId"] for each in disks]
        snapshots = self._session.call("ec2", region, "describe_snapshots", SnapshotIds=ids)["Snapshots"] if ids else []
        sizes = [each.get("FullSnapshotSizeInBytes") for each in snapshots]
        return None if None in sizes else sum(sizes)

    def find(self, name: str, region: str) -> StoredImage | None:
        """A region's AMI of this name."""
        return next(iter(self._named(name, region)), None)

    def search(self, scan: ResourceScan, regions: Sequence[str] | None) -> list[StoredImage]:
        """The baked AMIs in these regions, or in all."""
        return in_regions(self._session, scan, regions, "images", lambda each: self._named(f"{BAKED_PREFIX}*", each))

    def remove(self, image: StoredImage) -> None:
        """Deregister an AMI and delete its snapshots. One request does both, so no crash leaves a snapshot."""
        try:
            reply = self._session.call(
                "ec2", image.region, "deregister_image", ImageId=image.id, DeleteAssociatedSnapshots=True
            )
        except AwsError as error:
            # boto3 repeats a request that got no answer.
            if error.is_absence or error.code == "InvalidAMIID.Unavailable":
                return
            raise
        for result in reply.get("DeleteSnapshotResults", []):
            if result["ReturnCode"] != "success":
                raise ProvisionError(
                    f"{image} is removed, but its snapshot is not ({result['ReturnCode']}), and bills on. Run "
                    f"`aws ec2 delete-snapshot --region {image.region} --snapshot-id {result['SnapshotId']}`."
                )


class EcrContainers:
    """The `Containers` of an account: a repository `gpupool/NAME` for each name and region."""

    def __init__(self, session: AwsSession) -> None:
        self._session = session

    def make_repository(self, name: str, region: str) -> str:
        """Create a name's private repository, unless it exists."""
        try:
            reply = self._session.call("ecr", region, "create_repository", repositoryName=f"{OWN}/{name}")
            return reply["repository"]["repositoryUri"]
        except AwsError as error:
            if error.code != "RepositoryAlreadyExistsException":
                raise
        return self._repositories(region, repositoryNames=[f"{OWN}/{name}"])[0]["repositoryUri"]

    def login(self, region: str) -> Login:
        """A login that lasts 12 hours."""
        reply = self._session.call("ecr", region, "get_authorization_token")
        return Login.of_ecr_token(reply["authorizationData"][0]["authorizationToken"])

    def _repositories(self, region: str, **which: object) -> list[Described]:
        listed = self._session.call("ecr", region, "describe_repositories", **which).get("repositories", [])
        return [each for each in listed if each["repositoryName"].startswith(f"{OWN}/")]

    def _stored(self, region: str, **which: object) -> list[StoredImage]:
        found = []
        for repository in self._repositories(region, **which):
            reply = self._session.call("ecr", region, "describe_images", repositoryName=repository["repositoryName"])
            for each in reply.get("imageDetails", []):
                reference = f"{repository['repositoryUri']}@{each['imageDigest']}"
                found.append(
                    StoredImage(
                        "aws",
                        "container",
                        container_name(reference),
                        reference,
                        region,
                        size=each.get("imageSizeInBytes"),
                        created=each["imagePushedAt"].timestamp(),
                        tags=tuple(each.get("imageTags", ())),
                    )
                )
        return found

    def pushed(self, name: str, tag: str, region: str) -> StoredImage | None:
        """The container that has this name and tag."""
        listed = self._stored(region, repositoryNames=[f"{OWN}/{name}"])
        return next((each for each in listed if tag in each.tags), None)

    def search(self, scan: ResourceScan, regions: Sequence[str] | None) -> list[StoredImage]:
        """The pushed containers in these regions, or in all."""
        return in_regions(self._session, scan, regions, "containers", self._stored)

    def remove(self, image: StoredImage) -> None:
        """Delete a container. Its repository stays, since roles name it and an empty one is free."""
        uri, _, digest = image.id.partition("@")
        which = {"repositoryName": uri.partition("/")[2], "imageIds": [{"imageDigest": digest}]}
        with unless_absent():
            failures = self._session.call("ecr", image.region, "batch_delete_image", **which).get("failures", [])
            for failure in failures:
                if failure["failureCode"] != "ImageNotFound":
                    raise ProvisionError(f"AWS did not delete {image}: {failure['failureReason']}")
