"""Artifact Registry's API. What a repository holds is asked of the real registry behind it, if a test has one."""

from gpupool.catalog.regions import known_regions
from tests.emulators.gcp_discovery import Refusal, Violation, exists, not_found

DONE = {"name": "operation", "done": True}
OFF = "Artifact Registry API has not been used in project 1234567890 before or it is disabled."


class Artifacts:
    def __init__(self, iam):
        self.iam = iam
        self.repositories = set()
        """Those of the user's project, by path."""
        self.registry = None
        self.is_enabled = True

    def handle(self, request):
        if not self.is_enabled:
            raise Refusal(403, "accessNotConfigured", OFF)
        action, values = request.action.removeprefix("artifactregistry.projects.locations."), request.values
        if action == "list":
            return {"locations": [{"locationId": region} for region in known_regions("gcp")]}
        project, region = values["projectsId"], values["locationsId"]
        name = values.get("repositoriesId") or request.query["repositoryId"]
        path = f"projects/{project}/locations/{region}/repositories/{name}"
        if action == "repositories.create":
            if path in self.repositories:
                raise exists(path)
            self.repositories.add(path)
            return DONE
        if action == "repositories.testIamPermissions" and project != "my-project":
            return {}
        if path not in self.repositories:
            raise not_found(path)
        if action == "repositories.testIamPermissions":
            return request.body
        if action.endswith("IamPolicy"):
            return self.iam.policy(path, request.body["policy"] if action.endswith("setIamPolicy") else None)
        if action == "repositories.dockerImages.list":
            return {"dockerImages": [*self._images(f"{region}-docker.pkg.dev", f"{project}/{name}/")]}
        if action == "repositories.packages.versions.delete" and request.query.get("force") == "true":
            self.registry.delete(f"{project}/{name}/{values['packagesId']}", values["versionsId"])
            return DONE
        raise Violation(f"The emulator has no {request.action}")

    def _images(self, host, prefix):
        for name in [name for name in self.registry.names() if name.startswith(prefix)]:
            for digest, tags, size in self.registry.images(name):
                when = "2027-01-01T00:00:00.123456789Z"
                yield {"uri": f"{host}/{name}@{digest}", "tags": tags, "imageSizeBytes": str(size), "uploadTime": when}
