"""The variables that say where a kind of bucket is and hold the keys to it, as the clouds' own tools name them."""

from __future__ import annotations

from collections.abc import Mapping

KEY_VARIABLES = {
    "s3": {
        "AccessKeyId": "AWS_ACCESS_KEY_ID",
        "SecretAccessKey": "AWS_SECRET_ACCESS_KEY",
        "Token": "AWS_SESSION_TOKEN",
    },
    "gs": {"Token": "CLOUDSDK_AUTH_ACCESS_TOKEN"},
}
_ENDPOINT_VARIABLES = {"s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"), "gs": ("STORAGE_EMULATOR_HOST",)}


def keys_in(variables: Mapping[str, str], scheme: str) -> dict[str, str]:
    """The keys to a kind of bucket that are among some variables."""
    return {key: variables[name] for key, name in KEY_VARIABLES[scheme].items() if variables.get(name)}


def endpoint_in(variables: Mapping[str, str], scheme: str) -> str | None:
    """The address that some variables put in the place of a service's own."""
    return next((variables[name].rstrip("/") for name in _ENDPOINT_VARIABLES[scheme] if variables.get(name)), None)
