"""The Cloud Storage buckets that gpupool handles outside Pulumi."""

from __future__ import annotations

import logging
from collections.abc import Mapping

from gpupool.clouds.buckets import ForeignBucket, NoSuchBucket
from gpupool.clouds.errors import unless_absent
from gpupool.clouds.gcp.session import GcpError, GcpSession
from gpupool.util.names import label, label_value

log = logging.getLogger(__name__)


def as_labels(tags: Mapping[str, str]) -> dict[str, str]:
    """Tags in the form that GCP allows for labels."""
    return {label(key.replace("_", "-"), 63): label_value(text) for key, text in tags.items()}


class GcsBuckets:
    """The `Buckets` of one GCP project."""

    def __init__(self, session: GcpSession) -> None:
        self.session = session

    def owner(self) -> str:
        """The project."""
        return self.session.project

    def signing_region(self, name: str) -> None:
        """None, since a request to Cloud Storage names no region."""

    def own_region(self, name: str) -> str | None:
        """The location of the project's own bucket, or None if nobody has that name. Raises ForeignBucket."""
        try:
            self.session.call("storage.buckets.get", bucket=name)
        except GcpError as error:
            if error.is_absence:
                return None
            if not error.denied:
                raise
        # That it can be read says nothing of whose it is: its owner may have opened it to everyone.
        for each in self.session.items("storage.buckets.list", project=self.session.project, prefix=name):
            if each["name"] == name:
                return str(each["location"]).lower()
        raise ForeignBucket(f"gs://{name}", f"the GCP project {self.session.project}")

    def ensure(self, name: str, region: str, tags: Mapping[str, str]) -> str:
        """Make the bucket unless the project has it, and return its location."""
        if made_in := self.own_region(name):
            return made_in
        log.info("Making the bucket %s in %s", name, region)
        abort = {"action": {"type": "AbortIncompleteMultipartUpload"}, "condition": {"age": 1}}
        body = {
            "name": name,
            "location": region.upper(),
            "labels": as_labels(tags),
            "iamConfiguration": {"uniformBucketLevelAccess": {"enabled": True}, "publicAccessPrevention": "enforced"},
            "lifecycle": {"rule": [abort]},
            # By default every file that is overwritten would bill for seven more days.
            "softDeletePolicy": {"retentionDurationSeconds": "0"},
        }
        try:
            self.session.call("storage.buckets.insert", project=self.session.project, body=body)
        except GcpError:
            # A colleague may have just made it, or this very request, whose first answer was lost.
            if made_in := self.own_region(name):
                return made_in
            raise
        return region

    def takes_conditions(self, name: str) -> bool:
        """Whether a grant on a bucket can be narrowed, which needs uniform access. Raises NoSuchBucket."""
        try:
            bucket = self.session.call("storage.buckets.get", bucket=name)
        except GcpError as error:
            if error.is_absence:
                raise NoSuchBucket(f"gs://{name}") from None
            raise
        return bool(bucket.get("iamConfiguration", {}).get("uniformBucketLevelAccess", {}).get("enabled"))

    def names(self, prefix: str) -> list[str]:
        """The project's buckets whose names start so."""
        listed = self.session.items("storage.buckets.list", project=self.session.project, prefix=prefix)
        return [each["name"] for each in listed]

    def folders(self, name: str) -> list[str]:
        """The folders at the top of a bucket."""
        listed = self.session.items("storage.objects.list", "prefixes", bucket=name, delimiter="/")
        return [str(prefix).removesuffix("/") for prefix in listed]

    def remove_if_empty(self, name: str) -> bool:
        """Delete a bucket, which GCP refuses if it holds an object, and say whether it is gone."""
        try:
            with unless_absent():
                self.session.call("storage.buckets.delete", bucket=name)
        except GcpError as error:
            if error.status != 409:
                raise
            return False
        return True
