"""Tells from a container image's name whether it lies in a cloud's own registry, and in which repository."""

from __future__ import annotations

import re

from gpupool.util.frozen import frozen

OWN = "gpupool"
"""What `gpupool image push` calls its repository in Artifact Registry, and the folder of its repositories in ECR."""

_ECR = r"(\d{12})\.dkr\.ecr\.([a-z0-9-]+)\.amazonaws\.com/([^:@]+)"
_ARTIFACT_REGISTRY = r"([a-z0-9-]+)-docker\.pkg\.dev/([^/]+)/([^/]+)/"
# Artifact Registry serves these older hosts from a repository that has the host's name.
_GCR_LOCATIONS = {"gcr.io": "us", "us.gcr.io": "us", "eu.gcr.io": "europe", "asia.gcr.io": "asia"}


@frozen()
class Repository:
    """A repository of ECR or of Artifact Registry: what a role is granted access to."""

    cloud: str
    host: str
    owner: str
    """The AWS account or the GCP project."""
    region: str
    name: str

    @property
    def is_in_ecr(self) -> bool:
        """Whether it is in ECR. Any other is in Artifact Registry."""
        return self.host.endswith(".amazonaws.com")

    @property
    def is_own(self) -> bool:
        """Whether it is one that `gpupool image push` makes."""
        return self.name.partition("/")[0] == OWN


def repository_of(container: str) -> Repository | None:
    """The repository that holds a container image. None if it is in any other registry."""
    host, _, path = container.partition("/")
    if match := re.match(_ECR, container):
        return Repository("aws", host, owner=match[1], region=match[2], name=match[3])
    if match := re.match(_ARTIFACT_REGISTRY, container):
        return Repository("gcp", host, owner=match[2], region=match[1], name=match[3])
    if host in _GCR_LOCATIONS and "/" in path:
        return Repository("gcp", host, owner=path.partition("/")[0], region=_GCR_LOCATIONS[host], name=host)
    return None
