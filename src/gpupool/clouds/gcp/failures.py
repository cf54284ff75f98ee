"""Reads GCP's errors: which ones failover can get past, and what to do about the others."""

from __future__ import annotations

import re

from gpupool.clouds.account import Quota
from gpupool.clouds.errors import LaunchFailure
from gpupool.clouds.gcp.quotas import gpu_quota_names
from gpupool.placement import Offer

# The provider often drops an error's code, so each pattern has GCP's prose as well.
_OUT_OF_STOCK = [
    r"RESOURCE_POOL_EXHAUSTED|STOCKOUT|not have (enough|available) resources",
    r"(?<![Ss]ervice )is currently unavailable",
    r"failed to start due to preemption",
]
_NOT_IN_ZONE = r"(Machine|Accelerator) type .* does not exist in zone|acceleratorTypes/\S+ was not found"
_TRANSIENT = {
    "GCP is limiting requests": r"(?i)Error 429|rate ?_?limit ?_?exceeded|rate[ _]exceeded|per minute",
    "GCP had an error of its own": r"Error 5\d\d|response code 5\d\d|(?i:internal[ _]error|service is currently unav)",
    "a resource is not ready yet": r"resourceNotReady|RESOURCE_NOT_READY|' is not ready|concurrent policy changes",
    "the connection to GCP broke": r"(?i)connection reset|i/o timeout|handshake timeout|(:|unexpected) EOF\b",
    # The provider repeats a request that got no answer, and the repeat clashes with what the first one made.
    "a request's answer was lost": r"gp-[0-9a-f]{12}-\S+ already exists|bucket succeeded and you already own it",
}
_NO_SUCH_ACCOUNT = (
    r"[Ss]ervice account \S+ does not exist|of type 'serviceAccount' was not found"
    r"|does not have access to service account|reading service account after creation"
)
# IAM can take minutes to spread word of an account that the stack has just made. A user's own is not new.
_STACKS_OWN_ACCOUNT = r"gp-[0-9a-f]{12}-[0-9a-f]{8}@|after creation"
_PROJECT_WIDE_QUOTA = r"ALL_REGIONS|\b(NETWORKS|SUBNETWORKS|FIREWALLS|ROUTES)\b"
_QUOTA_OF_ANY_MACHINE = ("INSTANCES", "IN_USE_ADDRESSES")
_REMEDIES = {
    _NO_SUCH_ACCOUNT: "Check the pool's `service_account`, and that you may act as it (iam.serviceAccounts.actAs).",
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
    if named := re.search(r"Quota '([\w:-]+)' exceeded", error):
        return _over_quota(named[1], offer, nodes)
    if any(re.search(pattern, error) for pattern in _OUT_OF_STOCK):
        return LaunchFailure("stock", "out of stock")
    if re.search(_NOT_IN_ZONE, error):
        return LaunchFailure("stock", "not sold in this zone")
    if "gcp.resourceLocations" in error:
        return LaunchFailure("quota", f"your organisation's policy forbids {offer.region}", whole_region=True)
    for reason, pattern in _TRANSIENT.items():
        if re.search(pattern, error):
            return LaunchFailure("transient", reason)
    if re.search(_NO_SUCH_ACCOUNT, error) and re.search(_STACKS_OWN_ACCOUNT, error):
        return LaunchFailure("transient", "the pool's new service account is not visible yet")
    if re.search(r"QUOTA_EXCEEDED|quotaExceeded", error):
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
