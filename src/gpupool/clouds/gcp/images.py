"""A GCP project's baked images, and its pushed containers in Artifact Registry."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

from gpupool.clouds.errors import unless_absent
from gpupool.clouds.gcp.session import Described, GcpError, GcpSession
from gpupool.clouds.gcp.sweeping import moment
from gpupool.clouds.images import ImageState, StoredImage, container_name, is_baked_name
from gpupool.clouds.scan import ResourceScan
from gpupool.node.host.environments.registry_login import GOOGLE_USER, Login
from gpupool.protocol.repositories import OWN, Repository

log = logging.getLogger(__name__)

_STATES: dict[str, ImageState] = {"READY": "ready", "PENDING": "pending", "DELETING": "pending"}
_LOCATIONS = "artifactregistry.projects.locations"
_REPOSITORIES = f"{_LOCATIONS}.repositories"


class GceImages:
    """The `MachineImages` of a project. One copy serves every region."""

    def __init__(self, session: GcpSession) -> None:
        self._session = session

    def _stored(self, image: Described) -> StoredImage:
        return StoredImage(
            "gcp",
            "machine",
            image["name"],
            image["selfLink"],
            None,
            _STATES.get(image["status"], "failed"),
            size=int(image["archiveSizeBytes"]) if "archiveSizeBytes" in image else None,
            disk_gb=int(image.get("diskSizeGb", 0)),
            created=moment(image["creationTimestamp"]),
            description=image.get("description", ""),
            project=self._session.project,
        )

    def find(self, name: str, region: str) -> StoredImage | None:
        """The project's image of this name."""
        with unless_absent():
            return self._stored(self._session.call("compute.images.get", project=self._session.project, image=name))
        return None

    def search(self, scan: ResourceScan, regions: Sequence[str] | None) -> list[StoredImage]:
        """The project's baked images."""
        project = self._session.project
        with scan.looking_at(f"each image of {project}"):
            listed = self._session.items("compute.images.list", project=project)
            return [self._stored(each) for each in listed if is_baked_name(each["name"])]
        return []

    def capture(self, instance: str, name: str, description: str, labels: dict[str, str]) -> None:
        """Make an image of a running instance's boot disk, which has the instance's name."""
        _, project, _, zone, _, disk_name = instance.split("/")
        disk = self._session.call("compute.disks.get", project=project, zone=zone, disk=disk_name)
        body = {
            "name": name,
            "description": description,
            "labels": labels,
            "sourceDisk": disk["selfLink"],
            # Among them is gVNIC, without which no node can start.
            "guestOsFeatures": disk.get("guestOsFeatures", []),
        }
        self._session.finish(self._session.call("compute.images.insert", project=project, forceCreate=True, body=body))

    def remove(self, image: StoredImage) -> None:
        """Delete an image, and wait until it is gone."""
        with unless_absent():
            self._session.finish(self._session.call("compute.images.delete", project=image.project, image=image.name))


def _path(project: str, region: str, repository: str = OWN) -> str:
    return f"projects/{project}/locations/{region}/repositories/{repository}"


class RegistryContainers:
    """The `Containers` of a project: a repository `gpupool` for each region."""

    def __init__(self, session: GcpSession) -> None:
        self._session = session

    def _finish(self, operation: Described) -> None:
        while not operation.get("done"):
            time.sleep(1)
            operation = self._session.call(f"{_LOCATIONS}.operations.get", name=operation["name"])
        if "error" in operation:
            raise GcpError(f"GCP failed: {operation['error']['message']}")

    def make_repository(self, name: str, region: str) -> str:
        """Create the region's private repository, unless it exists."""
        project = self._session.project
        parent = f"projects/{project}/locations/{region}"
        body = {"format": "DOCKER", "description": "Containers of `gpupool image push`"}
        try:
            self._finish(self._session.call(f"{_REPOSITORIES}.create", parent=parent, repositoryId=OWN, body=body))
        except GcpError as error:
            if error.status != 409:
                raise
        return f"{region}-docker.pkg.dev/{project}/{OWN}/{name}"

    def login(self, region: str) -> Login:
        """A login with the user's access token, which lasts up to an hour."""
        return Login(GOOGLE_USER, self._session.token())

    def _stored(self, region: str) -> list[StoredImage]:
        # A session serves one thread.
        session = self._session.copy()
        project = session.project
        with unless_absent():
            listed = session.items(f"{_REPOSITORIES}.dockerImages.list", "dockerImages", parent=_path(project, region))
            return [
                StoredImage(
                    "gcp",
                    "container",
                    container_name(each["uri"]),
                    each["uri"],
                    region,
                    size=int(each["imageSizeBytes"]) if "imageSizeBytes" in each else None,
                    created=moment(re.sub(r"\.\d+", "", each["uploadTime"])),
                    project=project,
                    tags=tuple(each.get("tags", ())),
                )
                for each in listed
            ]
        return []

    def pushed(self, name: str, tag: str, region: str) -> StoredImage | None:
        """The container that has this name and tag."""
        named = [each for each in self._stored(region) if each.name.startswith(f"{name}@")]
        return next((each for each in named if tag in each.tags), None)

    def _regions(self) -> list[str]:
        try:
            listed = self._session.items(f"{_LOCATIONS}.list", "locations", name=f"projects/{self._session.project}")
            return [each["locationId"] for each in listed]
        except GcpError as error:
            if not re.search("has not been used in project|is disabled", str(error)):
                raise
            log.info("The project has no containers, since Artifact Registry is off: %s", error)
            return []

    def search(self, scan: ResourceScan, regions: Sequence[str] | None) -> list[StoredImage]:
        """The pushed containers in these regions, or in all."""

        def look(region: str) -> list[StoredImage]:
            with scan.looking_at(f"containers in {region}"):
                return self._stored(region)
            return []

        with scan.looking_at("the regions of Artifact Registry"):
            known = self._regions()
            with ThreadPoolExecutor(8) as threads:
                wanted = [region for region in known if regions is None or region in regions]
                return [each for found in threads.map(look, wanted) for each in found]
        return []

    def remove(self, image: StoredImage) -> None:
        """Delete a container. The repository stays, since it holds grants and an empty one is free."""
        package, _, digest = image.id.split("/", 3)[3].partition("@")
        repository = _path(self._session.project, str(image.region))
        version = f"{repository}/packages/{quote(package, safe='')}/versions/{digest}"
        with unless_absent():
            self._finish(self._session.call(f"{_REPOSITORIES}.packages.versions.delete", name=version, force=True))

    def may_grant(self, repository: Repository) -> bool:
        """Whether the user can give a service account access to a repository. A public one of others needs none."""
        permission = "artifactregistry.repositories.setIamPolicy"
        path = _path(repository.owner, repository.region, repository.name)
        try:
            held = self._session.call(
                f"{_REPOSITORIES}.testIamPermissions", resource=path, body={"permissions": [permission]}
            )
        except GcpError as error:
            if not (error.denied or error.is_absence):
                raise
            log.info("No grant can be made on %s: %s", path, error)
            return False
        return permission in held.get("permissions", [])
