"""The S3 buckets that gpupool handles outside Pulumi."""

from __future__ import annotations

import logging
from collections.abc import Mapping

from gpupool.clouds.aws.session import AwsError, AwsSession, tags_of
from gpupool.clouds.buckets import ForeignBucket, NoSuchBucket
from gpupool.clouds.errors import unless_absent
from gpupool.clouds.tags import VOLUMES_TAG

log = logging.getLogger(__name__)

_ABORT_RULE = {
    "ID": "abort",
    "Status": "Enabled",
    "Filter": {"Prefix": ""},
    "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 1},
}


class S3Buckets:
    """The `Buckets` of the user's AWS credentials."""

    def __init__(self, session: AwsSession) -> None:
        self.session = session
        self._owner: str | None = None

    def owner(self) -> str:
        """The account's number."""
        if self._owner is None:
            self._owner = str(self.session.call("sts", None, "get_caller_identity")["Account"])
        return self._owner

    def signing_region(self, name: str) -> str:
        """The region of anyone's bucket. Raises NoSuchBucket."""
        try:
            return self.session.announced_region(name)
        except AwsError as error:
            if error.code == "404" or error.is_absence:
                raise NoSuchBucket(f"s3://{name}") from None
            raise

    def own_region(self, name: str) -> str | None:
        """The region of the account's own bucket, or None if nobody has that name. Raises ForeignBucket."""
        try:
            return self.session.bucket_region(name, ExpectedBucketOwner=self.owner())
        except AwsError as error:
            if error.is_absence:
                return None
            # S3 denies another's bucket in the same words as one's own that a policy forbids.
            if error.denied and name not in self.names(name):
                raise ForeignBucket(f"s3://{name}", f"the AWS account {self.owner()}") from None
            raise

    def ensure(self, name: str, region: str, tags: Mapping[str, str]) -> str:
        """Make the bucket unless the account has it, and return its region. New buckets are private and encrypted."""
        region = self.own_region(name) or self._create(name, region)
        held: dict[str, str] = {}
        with unless_absent():
            held = tags_of(self.session.call("s3", region, "get_bucket_tagging", Bucket=name), "TagSet")
        # The tag goes on last. So a set-up that was cut short is finished, and what the user changes later stays.
        if VOLUMES_TAG not in held:
            rules = {"Rules": [_ABORT_RULE]}
            tag_set = [{"Key": key, "Value": value} for key, value in {**held, **tags}.items()]
            self.session.call(
                "s3", region, "put_bucket_lifecycle_configuration", Bucket=name, LifecycleConfiguration=rules
            )
            self.session.call("s3", region, "put_bucket_tagging", Bucket=name, Tagging={"TagSet": tag_set})
        return region

    def _create(self, name: str, region: str) -> str:
        log.info("Making the bucket %s in %s", name, region)
        # S3 refuses to be told of its first region.
        where = {} if region == "us-east-1" else {"CreateBucketConfiguration": {"LocationConstraint": region}}
        try:
            self.session.call("s3", region, "create_bucket", Bucket=name, **where)
        except AwsError:
            # A colleague may have just made it, or this very request, whose first answer was lost.
            if made_in := self.own_region(name):
                return made_in
            raise
        return region

    def names(self, prefix: str) -> list[str]:
        """The account's buckets whose names start so."""
        listed = self.session.call("s3", None, "list_buckets").get("Buckets", [])
        return [each["Name"] for each in listed if each["Name"].startswith(prefix)]

    def folders(self, name: str) -> list[str]:
        """The folders at the top of a bucket."""
        reply = self.session.call("s3", self.session.bucket_region(name), "list_objects_v2", Bucket=name, Delimiter="/")
        return [each["Prefix"].removesuffix("/") for each in reply.get("CommonPrefixes", [])]

    def remove_if_empty(self, name: str) -> bool:
        """Delete a bucket, which S3 refuses if it holds an object, and say whether it is gone."""
        try:
            with unless_absent():
                self.session.call("s3", self.session.bucket_region(name), "delete_bucket", Bucket=name)
        except AwsError as error:
            if error.code != "BucketNotEmpty":
                raise
            return False
        return True
