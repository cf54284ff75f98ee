"""boto3, with every failure as one line."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import threading
from collections.abc import Iterator
from typing import Any

import boto3
import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from botocore.model import ServiceModel
from botocore.serialize import create_serializer

from gpupool.clouds.errors import CloudError

log = logging.getLogger(__name__)

Described = dict[str, Any]
"""One item of a reply, as boto3 gives it."""
NO_CREDENTIALS = "No AWS credentials were found. Run `aws login` or `aws configure`, or set AWS_PROFILE."
_BAD_CREDENTIALS = ("AuthFailure", "InvalidClientTokenId", "ExpiredToken", "RequestExpired", "SignatureDoesNotMatch")
# What S3 calls the location of buckets in its two oldest regions.
_OLD_LOCATIONS = {None: "us-east-1", "": "us-east-1", "EU": "eu-west-1"}
_REGION_HEADER = "x-amz-bucket-region"
_DENIALS = ("UnauthorizedOperation", "AccessDenied", "AccessDeniedException", "OptInRequired")


class AwsError(CloudError):
    """A request to AWS failed. `code` is AWS's name for the error."""

    def __init__(self, message: str, code: str = "", no_credentials: bool = False) -> None:
        super().__init__(message, denied=code in _DENIALS, no_credentials=no_credentials)
        self.code = code

    @property
    def is_absence(self) -> bool:
        """Whether it says that the thing, or its attachment, does not exist."""
        return any(sign in self.code for sign in ("NotFound", "NoSuch", ".Unknown", ".NotAttached"))


def tags_of(described: Described, key: str = "Tags") -> dict[str, str]:
    """The tags of an item, by key."""
    return {tag["Key"]: tag["Value"] for tag in described.get(key, [])}


@contextlib.contextmanager
def _translated(action: str) -> Iterator[None]:
    try:
        yield
    except NoCredentialsError:
        raise AwsError(NO_CREDENTIALS, no_credentials=True) from None
    except ClientError as error:
        code = error.response["Error"].get("Code", "")
        text = error.response["Error"].get("Message", "")
        remedy = " Renew your credentials." if code in _BAD_CREDENTIALS else ""
        raise AwsError(f"AWS refused {action}: {code}: {text.rstrip('.')}.{remedy}", code) from None
    except BotoCoreError as error:
        raise AwsError(f"AWS could not be asked for {action}: {str(error).splitlines()[0]}") from None


class AwsSession:
    """The user's credentials, and a client for each service and region. Threads may share it."""

    def __init__(self) -> None:
        with _translated("credentials"):
            self._session = boto3.Session()
        self._clients: dict[tuple[str, str], Any] = {}
        self._lock = threading.Lock()

    def _client(self, service: str, region: str | None) -> Any:
        region = region or self._session.region_name or os.environ.get("AWS_REGION") or "us-east-1"
        with self._lock:
            if (service, region) not in self._clients:
                config = Config(retries={"mode": "standard", "max_attempts": 5}, connect_timeout=10)
                self._clients[service, region] = self._session.client(service, region, config=config)
            return self._clients[service, region]

    def call(self, service: str, region: str | None, action: str, **arguments: object) -> Any:
        """Make one request, and return all its pages."""
        log.debug("Asking %s in %s to %s", service, region or "the default region", action)
        with _translated(action):
            client = self._client(service, region)
            if client.can_paginate(action):
                return client.get_paginator(action).paginate(**arguments).build_full_result()
            return getattr(client, action)(**arguments)

    def instances(self, region: str | None, **arguments: object) -> list[Described]:
        """The instances that `describe_instances` gives for these arguments."""
        reply = self.call("ec2", region, "describe_instances", **arguments)
        return [each for batch in reply.get("Reservations", []) for each in batch["Instances"]]

    def bucket_region(self, name: str, **arguments: object) -> str:
        """The region that a bucket is in."""
        location = self.call("s3", None, "get_bucket_location", Bucket=name, **arguments).get("LocationConstraint")
        return _OLD_LOCATIONS.get(location, location)

    def announced_region(self, name: str) -> str:
        """The region of a bucket in any account. Only its owner may ask for that, but S3 names it even in a denial."""
        with _translated("head_bucket"):
            try:
                reply = self._client("s3", None).head_bucket(Bucket=name)
            except ClientError as error:
                reply = error.response
                if _REGION_HEADER not in reply["ResponseMetadata"]["HTTPHeaders"]:
                    raise
        return reply["ResponseMetadata"]["HTTPHeaders"][_REGION_HEADER]

    def credentials(self) -> dict[str, str]:
        """The current keys, as EC2's metadata service words them."""
        with _translated("credentials"), self._lock:
            found = self._session.get_credentials()
            if found is None:
                raise NoCredentialsError
            keys = found.get_frozen_credentials()
        return {"AccessKeyId": keys.access_key, "SecretAccessKey": keys.secret_key, "Token": keys.token}


@functools.cache
def _ec2_model() -> ServiceModel:
    return botocore.session.get_session().get_service_model("ec2")


def query_fields(action: str, arguments: Described) -> dict[str, object]:
    """A request to EC2 as it is sent, checked against botocore's model. A pool's head has no botocore."""
    model = _ec2_model().operation_model(action)
    return create_serializer("ec2").serialize_to_request(arguments, model)["body"]
