"""Reads GCP's errors: which ones failover can get past, and what to do about the others."""

from __future__ import annotations

import re

from gpupool.clouds.account import Quota
from gpupool.clouds.errors import LaunchFailure
from gpupool.clouds.gcp.error_patterns import (
    NO_SUCH_ACCOUNT,
    NOT_IN_ZONE,
    OUT_OF_STOCK,
    OVER_ANY_QUOTA,
    OVER_NAMED_QUOTA,
    TRANSIENT,
)
from gpupool.clouds.gcp.quotas import gpu_quota_names
from gpupool.placement import Offer

# IAM can take minutes to spread word of an account that the stack has just made. A user's own is not new.
_STACKS_OWN_ACCOUNT = r"gp-[0-9a-f]{12}-[0-9a-f]{8}@|after creation"
_PROJECT_WIDE_QUOTA = r"ALL_REGIONS|\b(NETWORKS|SUBNETWORKS|FIREWALLS|ROUTES)\b"
_QUOTA_OF_ANY_MACHINE = ("INSTANCES", "IN_USE_ADDRESSES")
_REMEDIES = {
    NO_SUCH_ACCOUNT: "Check the pool's `service_account`, and that you may act as it (iam.serviceAccounts.actAs).",
    r"Secret Manager API has not been used": "Run `gcloud services enable secretmanager.googleapis.com`.",
    r"Cloud Resource Manager API has not been": "Run `gcloud services enable cloudresourcemanager.googleapis.com`.",
    r"SERVICE_DISABLED|accessNotConfigured|has not been used in project": (
        "Run `gcloud services enable compute.googleapis.com iam.googleapis.com storage.googleapis.com`."
    ),
    r"BILLING_DISABLED|(?i:billing (must be enabled|is disabled))": "Link a billing account to the project.",
    r"free tier where non-TPU accelerators": "A free trial gets no GPUs. Upgrade the billing account.",
    r"compute\.vmExternalIpAccess": "Set `private: true`, with a `subnet` that has Cloud NAT.",
    r"compute\.trustedImageProjects": "Set `machine_image` to an image that your organisation trusts.",
    r"iam\.disableServiceAccountCreation": "Set `service_account` to one that exists.",
    r"constraints/": "Your organisation's policy forbids it. Ask for an exception, or set another `project`.",
    r"IP_SPACE_EXHAUSTED|IP space of .* is exhausted": "Name a larger `subnet`, or lower `nodes`.",
    r"Required '[\w.]+' permission|Permission '[\w.]+' denied": "Ask for the permissions that docs/gcp.md lists.",
}


def classify(error: str, offer: Offer, nodes: int) -> LaunchFailure:
    """Say what kind of failure an error is."""
    # The order matters: a rate limit is worded as a quota, and a stockout comes with status 503.
    if named := re.search(OVER_NAMED_QUOTA, error):
        return _over_quota(named[1], offer, nodes)
    if any(re.search(pattern, error) for pattern in OUT_OF_STOCK):
        return LaunchFailure("stock", "out of stock")
    if re.search(NOT_IN_ZONE, error):
        return LaunchFailure("stock", "not sold in this zone")
    if "gcp.resourceLocations" in error:
        return LaunchFailure("quota", f"your organisation's policy forbids {offer.region}", whole_region=True)
    for reason, pattern in TRANSIENT.items():
        if re.search(pattern, error):
            return LaunchFailure("transient", reason)
    if re.search(NO_SUCH_ACCOUNT, error) and re.search(_STACKS_OWN_ACCOUNT, error):
        return LaunchFailure("transient", "the pool's new service account is not visible yet")
    if re.search(OVER_ANY_QUOTA, error):
        return LaunchFailure("quota", f"a quota in {offer.region} is used up: {error}")
    remedy = next((remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, error)), None)
    return LaunchFailure("other", f"{error} {remedy}" if remedy else error)


def _over_quota(name: str, offer: Offer, nodes: int) -> LaunchFailure:
    machine = offer.machine
    everywhere = bool(re.search(_PROJECT_WIDE_QUOTA, name))
    where = "the project" if everywhere else offer.region
    if "GPU" in name:
        # The error leaves out the family that a quota for several families is over.
        fuller = [each for each in gpu_quota_names(machine.accelerator or "", spot=False) if each.startswith(name)]
        reason = str(Quota(fuller[0] if fuller else name, where, machine.gpus * nodes))
    elif "CPU" in name and machine.cpus:
        reason = str(Quota(name, where, machine.cpus * nodes))
    else:
        reason = f"quota {name} in {where} is used up"
    return LaunchFailure("quota", reason, everywhere=everywhere, whole_region=name in _QUOTA_OF_ANY_MACHINE)
