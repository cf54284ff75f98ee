"""Reads AWS's errors: which pass by themselves, which call for another offer, and the remedy for the rest."""

from __future__ import annotations

import re

from gpupool.clouds.account import Quota
from gpupool.clouds.aws.error_patterns import DENIED, OUT_OF_STOCK, OVER_ANY_QUOTA, OVER_CPU_QUOTA, TRANSIENT
from gpupool.clouds.aws.quotas import ADDRESSES, DISKS, NETWORKS, cpu_quota
from gpupool.clouds.errors import LaunchFailure
from gpupool.placement import Offer

# What closes a whole region to the stack, whichever machine it asks for.
_REGION_CLOSED = {
    "VpcLimitExceeded": f"quota {NETWORKS} is used up. Delete a VPC, ask for more, or give the pool a `subnet`",
    "VolumeLimitExceeded": f"quota {DISKS} is used up. Lower `disk`, or ask for more",
    "PendingVerification": "AWS is still verifying the account for this region. It mails you, mostly within hours",
    "OptInRequired": "the account has not opted in to this region, or subscribed to the machine image",
}
_REMEDIES = {
    DENIED: "Grant the permissions that the manual's page on AWS lists.",
    r"Scheduler.*ConflictException": "A `pulumi destroy` that failed left this backstop. Delete the schedule.",
    r"not eligible for Free Tier": "Move the account from AWS's free plan to the paid one.",
    r"\bBlocked:": "AWS has blocked the account: open a case with its support.",
    r"ExpiredToken|RequestExpired|InvalidClientTokenId": "Renew your credentials.",
    r"InvalidKMSKey|Client\.InternalError": "Check that you may use the account's default key for encrypting disks.",
}


def classify(error: str, offer: Offer, nodes: int) -> LaunchFailure:
    """Say what kind of failure an error is."""
    # The order matters: AWS sends a lack of stock as a 5xx, and throttling as a `LimitExceeded`.
    if re.search(OVER_CPU_QUOTA, error):
        return LaunchFailure("quota", str(cpu_quota(offer, nodes)))
    if "AddressLimitExceeded" in error:
        return LaunchFailure("quota", str(Quota(ADDRESSES, offer.region, nodes)))
    if "ServiceLinkedRoleCreationNotPermitted" in error:
        command = "aws iam create-service-linked-role --aws-service-name spot.amazonaws.com"
        return LaunchFailure("quota", f"the account has no role for spot. Have an administrator run `{command}`")
    if "InsufficientFreeAddressesInSubnet" in error:
        return LaunchFailure("stock", "the subnet has no free addresses. Give the pool a larger `subnet`")
    if code := re.search(OUT_OF_STOCK, error):
        return LaunchFailure("stock", f"out of stock ({code[0]})")
    for name, reason in _REGION_CLOSED.items():
        if name in error:
            return LaunchFailure("quota", f"{reason} ({name})", whole_region=True)
    if code := re.search(OVER_ANY_QUOTA, error):
        return LaunchFailure(
            "quota", f"a quota is used up. Ask for more in Service Quotas ({code[0]})", whole_region=True
        )
    for reason, pattern in TRANSIENT.items():
        if code := re.search(pattern, error):
            return LaunchFailure("transient", f"{reason} ({code[0]})")
    for pattern, remedy in _REMEDIES.items():
        if re.search(pattern, error):
            return LaunchFailure("other", f"{error.rstrip('.')}. {remedy}")
    return LaunchFailure("other", error)
