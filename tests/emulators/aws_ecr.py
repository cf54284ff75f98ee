"""ECR's API. What a repository holds is asked of the real registry that stands behind it, if a test has one."""

import base64
import json
import secrets
import time

from werkzeug.wrappers import Response

from tests.emulators.aws_scheduler import JsonRefusal

ACCOUNT = "123456789012"


class Ecr:
    def __init__(self):
        self.repositories = {}
        """By region and name."""
        self.registry = None
        self.holders = {}
        """The access key to which each password was given."""

    def handle(self, action, region, fields, key):
        answer = self._token(key) if action == "GetAuthorizationToken" else getattr(self, action)(region, fields)
        return Response(json.dumps(answer), content_type="application/x-amz-json-1.1")

    def _token(self, key):
        password = secrets.token_hex(16)
        self.holders[password] = key
        return {"authorizationData": [{"authorizationToken": base64.b64encode(f"AWS:{password}".encode()).decode()}]}

    def _repository(self, region, name):
        if (region, name) not in self.repositories:
            raise JsonRefusal("RepositoryNotFoundException", f"The repository with name '{name}' does not exist")
        return self.repositories[region, name]

    def CreateRepository(self, region, fields):
        name = fields["repositoryName"]
        if (region, name) in self.repositories:
            raise JsonRefusal("RepositoryAlreadyExistsException", f"The repository '{name}' already exists")
        uri = f"{ACCOUNT}.dkr.ecr.{region}.amazonaws.com/{name}"
        self.repositories[region, name] = {"repositoryName": name, "repositoryUri": uri}
        return {"repository": self.repositories[region, name]}

    def DescribeRepositories(self, region, fields):
        names = fields.get("repositoryNames") or [name for where, name in self.repositories if where == region]
        return {"repositories": [self._repository(region, name) for name in names]}

    def DescribeImages(self, region, fields):
        name = self._repository(region, fields["repositoryName"])["repositoryName"]
        return {
            "imageDetails": [
                {"imageDigest": digest, "imageTags": tags, "imageSizeInBytes": size, "imagePushedAt": time.time()}
                for digest, tags, size in self.registry.images(name)
            ]
        }

    def BatchDeleteImage(self, region, fields):
        for each in fields["imageIds"]:
            self.registry.delete(
                self._repository(region, fields["repositoryName"])["repositoryName"], each["imageDigest"]
            )
        return {"imageIds": fields["imageIds"], "failures": []}
