"""What gpupool reads from GCP by itself: errors, quotas and reservations. No engine runs here."""

import pytest

from gpupool.clouds.location import Scope
from gpupool.clouds.provider import account_for
from gpupool.clouds.tags import ID_TAG
from gpupool.placement import place
from gpupool.stack.accounts import Accounts
from tests.emulators.gcp import PROJECT, THROTTLED
from tests.emulators.gcp_discovery import Refusal
from tests.support.clouds import definition

OURS = "0123456789ab"
NEW_ACCOUNT = f"gp-{OURS}-0a1b2c3d@my-project.iam.gserviceaccount.com"
USERS_ACCOUNT = "trainer@my-project.iam.gserviceaccount.com"


def offer_of(**pool):
    class Cloud:
        name = "gcp"

    (placed,) = place(definition(Cloud, **pool)).pools
    return placed.spec, placed.groups[0].offers[0]


def classify(error, **pool):
    return account_for("gcp").classify(error, offer_of(**pool)[1], 2)


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ("A g2-standard-4 VM instance is currently unavailable in the us-central1-a zone.", "stock"),
        ("A n1-standard-4 VM instance with 1 nvidia-tesla-t4 accelerator(s) is currently unavailable", "stock"),
        ("googleapi: Error 503: The zone 'z' does not have enough resources available", "stock"),
        ("Error waiting for instance to create: Instance failed to start due to preemption.", "stock"),
        ("Machine type with name 'g2-standard-4' does not exist in zone 'us-central1-f'.", "stock"),
        ("Error 412: Location ZONE:us-central1-a violates constraint constraints/gcp.resourceLocations", "quota"),
        ("googleapi: Error 503: The service is currently unavailable., backendError", "transient"),
        ("googleapi: Error 500: Something went wrong", "transient"),
        ("googleapi: got HTTP response code 502 with body: <html>", "transient"),
        ("Internal error. Please try again or contact Google Support. (Code: '123')", "transient"),
        (f"googleapi: Error 403: {THROTTLED}, rateLimitExceeded", "transient"),
        ("Error 429: Service accounts created per minute per project., quotaExceeded", "transient"),
        ("Operation rate exceeded for resource 'projects/p/global/images/i'.", "transient"),
        ("The resource 'projects/p/regions/r/subnetworks/s' is not ready, resourceNotReady", "transient"),
        ("read tcp 10.0.0.2:5000: connection reset by peer", "transient"),
        ('Error creating Network: Post "https://compute.googleapis.com/compute/v1/projects/p": EOF', "transient"),
        (f"Error 409: The resource 'projects/p/global/networks/gp-{OURS}-us-central1' already exists", "transient"),
        ("Error 409: Your previous request to create the named bucket succeeded and you already own it.", "transient"),
        ("Error 409: The resource 'projects/p/global/networks/mine' already exists", "other"),
        (f"Error 400: Service account {NEW_ACCOUNT} does not exist., invalid", "transient"),
        (f"The resource '{NEW_ACCOUNT}' of type 'serviceAccount' was not found.", "transient"),
        (f"The user does not have access to service account '{NEW_ACCOUNT}'.", "transient"),
        ("Error 400: Invalid value for field 'resource.disks[0]': 5000 is too large", "other"),
    ],
)
def test_an_error_is_read_for_what_gets_past_it(error, kind):
    assert classify(error).kind == kind


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (f"Error 400: Service account {USERS_ACCOUNT} does not exist.", "Check the pool's `service_account`"),
        ("Error 403: Compute Engine API has not been used in project 1 before", "gcloud services enable"),
        ("Constraint constraints/compute.vmExternalIpAccess violated for project 1.", "`private: true`"),
        ("Constraint constraints/compute.requireOsLogin violated for project 1.", "Ask for an exception"),
        ("Your billing account is currently in the free tier where non-TPU accelerators are not", "Upgrade"),
        ("Error 403: Required 'compute.instances.create' permission for 'projects/p'", "docs/gcp.md"),
    ],
)
def test_an_error_that_no_other_site_gets_past_keeps_its_words_and_names_the_remedy(error, remedy):
    refusal = classify(error)
    assert refusal.kind == "other" and refusal.reason.startswith(error) and remedy in refusal.reason


@pytest.mark.parametrize(
    ("metric", "reason", "everywhere", "whole_region"),
    [
        ("GPUS_PER_GPU_FAMILY", "GPUS_PER_GPU_FAMILY (NVIDIA_L4) in us-central1 must allow 2", False, False),
        ("GPUS_ALL_REGIONS", "GPUS_ALL_REGIONS in the project must allow 2", True, False),
        ("NETWORKS", "NETWORKS in the project is used up", True, False),
        ("IN_USE_ADDRESSES", "IN_USE_ADDRESSES in us-central1 is used up", False, True),
    ],
)
def test_a_quota_error_tells_how_far_failover_must_go(metric, reason, everywhere, whole_region):
    refusal = classify(f"Quota '{metric}' exceeded.  Limit: 0.0 in region us-central1.")
    assert (refusal.kind, refusal.reason) == ("quota", f"quota {reason}")
    assert (refusal.everywhere, refusal.whole_region) == (everywhere, whole_region)


def quotas(nodes=3, stack_id=None, **pool):
    return {each.name: each for each in account_for("gcp").quotas(*offer_of(**pool), nodes, stack_id)}


AROUND = {"INSTANCES": 3, "IN_USE_ADDRESSES": 3, "NETWORKS": 1, "SUBNETWORKS": 1, "FIREWALLS": 2}


@pytest.mark.parametrize(
    ("pool", "needed"),
    [
        ({}, {"GPUS_PER_GPU_FAMILY (NVIDIA_L4)": 3, "GPUS_ALL_REGIONS": 3, "SSD_TOTAL_GB": 600, **AROUND}),
        (
            {"gpu": "t4:2", "disk": "100GB"},
            {"NVIDIA_T4_GPUS": 6, "GPUS_ALL_REGIONS": 6, "CPUS": 12, "CPUS_ALL_REGIONS": 12, "SSD_TOTAL_GB": 300}
            | AROUND,
        ),
        (
            {"gpu": "b200:8", "capacity": "spot"},
            {"PREEMPTIBLE_NVIDIA_B200_GPUS": 24, "GPUS_ALL_REGIONS": 24, "HDB_TOTAL_GB": 600, **AROUND},
        ),
        ({"gpu": None, "cpus": 8}, {"N2_CPUS": 24, "CPUS_ALL_REGIONS": 24, "SSD_TOTAL_GB": 600, **AROUND}),
        (
            {"reservation": "held", "subnet": "mine", "private": True},
            {"SSD_TOTAL_GB": 600, "INSTANCES": 3, "FIREWALLS": 2},
        ),
    ],
    ids=["l4", "n1", "spot", "no-gpu", "reserved-and-private"],
)
def test_every_quota_that_a_pool_draws_on_is_listed_with_its_limit(gcp, pool, needed):
    found = quotas(**pool)
    assert {name: each.needed for name, each in found.items()} == needed
    assert {each.limit for each in found.values()} == {10_000}


def test_the_limit_of_a_gpu_family_is_that_familys_own(gcp):
    gcp.compute.quotas.update(NVIDIA_H100_GPUS=0, NVIDIA_H100_MEGA_GPUS=16)
    assert quotas(gpu="h100:8")["GPUS_PER_GPU_FAMILY (NVIDIA_H100)"].limit == 0
    assert quotas(gpu=None, machine_type="a3-megagpu-8g")["GPUS_PER_GPU_FAMILY (NVIDIA_H100_MEGA)"].limit == 16


def test_spot_draws_on_the_ordinary_quota_where_it_has_none(gcp):
    gcp.compute.quotas.update(PREEMPTIBLE_NVIDIA_T4_GPUS=0, NVIDIA_T4_GPUS=4)
    found = quotas(gpu="t4", capacity="spot")
    assert found["NVIDIA_T4_GPUS"].limit == 4 and "PREEMPTIBLE_CPUS" in found


def test_without_service_usage_a_family_limit_is_unknown_but_the_l4s_older_one_is_read(gcp, monkeypatch):
    def refuse(request):
        raise Refusal(403, "accessNotConfigured", "Service Usage API has not been used in this project.")

    monkeypatch.setattr(gcp.compute.meter, "handle", refuse)
    assert quotas(gpu="h100:8")["GPUS_PER_GPU_FAMILY (NVIDIA_H100)"].limit is None
    assert quotas()["NVIDIA_L4_GPUS"].limit == 10_000


def start_node(gcp, stack_id):
    """One L4 node with a disk of 200 GB, in a network of its own."""
    name, home, tags = f"gp-{stack_id}", "projects/my-project", f'{{"gpupool-id": "{stack_id}"}}'
    network = gcp.compute.insert(f"{home}/global/networks", {"name": name, "description": tags})["selfLink"]
    subnet = {"name": name, "description": tags, "network": network, "ipCidrRange": "10.77.0.0/16"}
    subnet = gcp.compute.insert(f"{home}/regions/us-central1/subnetworks", subnet)["selfLink"]
    instance = {
        "name": name,
        "labels": {"gpupool-id": stack_id},
        "machineType": "g2-standard-4",
        "scheduling": {"onHostMaintenance": "TERMINATE"},
        "disks": [{"initializeParams": {"sourceImage": f"{home}/global/images/ubuntu", "diskSizeGb": "200"}}],
        "networkInterfaces": [{"subnetwork": subnet, "accessConfigs": [{}]}],
    }
    gcp.compute.insert(f"{home}/zones/us-central1-a/instances", instance)


def test_what_others_use_counts_and_what_the_stack_holds_does_not(gcp):
    for stack_id in (OURS, "ba9876543210"):
        start_node(gcp, stack_id)
    one_node = {"GPUS_PER_GPU_FAMILY (NVIDIA_L4)": 1, "GPUS_ALL_REGIONS": 1, "SSD_TOTAL_GB": 200, "FIREWALLS": 0}
    one_node |= {"INSTANCES": 1, "IN_USE_ADDRESSES": 1, "NETWORKS": 1, "SUBNETWORKS": 1}
    assert {name: each.used for name, each in quotas(stack_id=OURS).items()} == one_node
    assert {name: each.used / 2 for name, each in quotas().items()} == one_node


def test_a_reservation_uses_its_quota_while_it_is_empty(gcp):
    gcp.compute.reserve("us-central1-a", "a3-highgpu-8g", 2)
    assert quotas(gpu="h100:8")["GPUS_PER_GPU_FAMILY (NVIDIA_H100)"].used == 16


def test_the_end_of_a_reservation_is_moved_only_when_it_differs(gcp):
    name = gcp.compute.reserve("us-central1-a", "g2-standard-4", 1, deleteAtTime="2999-01-01T04:00:00-08:00")
    for end in ("2999-01-01T12:00:00Z", "2999-01-02T12:00:00Z"):
        account_for("gcp").move_reservation_end(name, "us-central1-a", end)
    (update,) = (request for request in gcp.requests if request.action == "compute.reservations.update")
    assert (update.query["paths"], update.body["deleteAtTime"]) == ("deleteAtTime", "2999-01-02T12:00:00Z")


def test_a_bucket_is_removed_though_the_answer_to_removing_an_object_is_lost(gcp):
    name = f"gpupool-{OURS}"
    gcp.storage.create_bucket({"name": name, "location": "US-CENTRAL1", "labels": {ID_TAG: OURS}})
    gcp.storage.store(name, "records/job", b"{}")
    gcp.answers_to_lose.add("storage.objects.delete")
    account = account_for("gcp")
    account.remove(account.find(OURS, ["us-central1"]))
    assert not gcp.answers_to_lose and gcp.leftovers() == []


def test_a_project_that_is_both_named_and_the_default_gives_each_resource_once(gcp):
    gcp.storage.create_bucket({"name": f"gpupool-{OURS}", "location": "US-CENTRAL1", "labels": {ID_TAG: OURS}})
    scopes = [Scope("gcp", project) for project in (None, PROJECT)]
    assert [each.id for each in Accounts(OURS, scopes).find()] == [f"gpupool-{OURS}"]


def test_an_instance_is_listed_though_those_before_it_end_between_two_pages(gcp):
    for stack_id in ("ba9876543210", "ba9876543211", OURS):
        start_node(gcp, stack_id)
    *others, ours = gcp.instances()

    def end_the_others(request):
        while "pageToken" in request.query and others:
            gcp.compute.delete(others.pop().id)

    gcp.on_request = end_the_others
    assert [each.id for each in account_for("gcp").instances(OURS, ["us-central1"])] == [ours.id]
    assert not others
