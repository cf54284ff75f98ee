"""What gpupool asks of a cloud's buckets outside Pulumi, so that no `destroy` can reach them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from gpupool.errors import ProvisionError


class ForeignBucket(ProvisionError):
    """The name of a stack's volumes' bucket is taken by another account."""

    def __init__(self, url: str, account: str) -> None:
        super().__init__(
            f"The bucket {url}, in which gpupool would keep this stack's volumes, exists and does not belong to "
            f"{account}. It is not used. Rename the stack, or give each `auto` volume a bucket of your own."
        )


class NoSuchBucket(ProvisionError):
    """A bucket that the user named does not exist."""

    def __init__(self, url: str) -> None:
        super().__init__(f"There is no bucket {url}. Check its name, or make it.")


class Buckets(Protocol):
    """The buckets of one account. Every failure is a ProvisionError of one line."""

    def owner(self) -> str:
        """What identifies the account. It is the same for everyone who uses it."""

    def signing_region(self, name: str) -> str | None:
        """The region that requests to anyone's bucket must name. None, with no request, where they name none."""

    def own_region(self, name: str) -> str | None:
        """The region of the account's own bucket, or None if nobody has that name. Raises ForeignBucket."""

    def ensure(self, name: str, region: str, tags: Mapping[str, str]) -> str:
        """Make a private bucket with no expiry, unless the account has it, and return the region that it is in.

        Raises ForeignBucket.
        """

    def names(self, prefix: str) -> list[str]:
        """The account's buckets whose names start so."""

    def folders(self, name: str) -> list[str]:
        """The folders at the top of a bucket."""

    def remove_if_empty(self, name: str) -> bool:
        """Delete a bucket unless it holds an object, and say whether it is gone."""
