"""How doctor adds up quotas, against the emulated clouds."""

import json

import pytest

import gpupool as gp
from gpupool.doctor.quotas import check_quotas
from tests.provision import REPOSITORY
from tests.support.clouds import emulated
from tests.support.commands import gpupool

G_VCPUS, VPCS = "L-DB2E81BA", "L-F678F1CE"


@pytest.fixture
def aws(project):
    with emulated("aws") as emulator:
        yield emulator


def pool(**fields):
    return gp.PoolSpec(**{"cloud": "aws", "machine_type": "g6.xlarge", "regions": ["us-east-2"], **fields})


def lines(code, **pools):
    return [each for each in check_quotas(gp.Stack("lab", gp.ClusterSpec(pools=pools))) if code in each.detail]


@pytest.mark.parametrize(("limit", "state"), [(20, "ok"), (19, "FAILED")])
def test_what_pools_need_of_one_quota_is_added_up(aws, limit, state):
    aws.quotas[G_VCPUS] = limit
    (line,) = lines(G_VCPUS, a=pool(nodes=2), b=pool(nodes=3))
    assert (line.check, line.state) == ("pools a, b", state) and "must allow 20" in line.detail


def test_a_pool_needs_the_most_of_its_fallbacks_and_not_their_sum(aws):
    (line,) = lines(G_VCPUS, a=pool(fallback_machine_types=["g6.4xlarge", "g6.2xlarge"]))
    assert "must allow 16," in line.detail


def test_each_region_has_a_line_of_its_own(aws):
    found = lines(G_VCPUS, a=pool(), b=pool(regions=["us-west-2"], nodes=2))
    assert [(each.check, each.detail.partition(" in ")[2].partition(",")[0]) for each in found] == [
        ("pool a", "us-east-2 must allow 4"),
        ("pool b", "us-west-2 must allow 8"),
    ]


def test_pools_share_their_network(aws):
    (line,) = lines(VPCS, a=pool(), b=pool())
    assert "must allow 1," in line.detail


def test_what_is_in_use_counts_against_the_limit(aws):
    ec2 = aws.client("ec2", "us-east-2")
    ec2.create_vpc(CidrBlock="10.9.0.0/16")
    aws.quotas[VPCS] = used = len(ec2.describe_vpcs()["Vpcs"])
    (line,) = lines(VPCS, a=pool())
    assert line.failed and f"allows {used}, with {used} in use" in line.detail


def test_a_spread_pool_needs_disk_in_each_region_and_a_network_for_each(project):
    with emulated("gcp") as gcp:
        gcp.compute.quotas["SSD_TOTAL_GB"] = 500
        found = json.loads(gpupool("doctor", REPOSITORY / "stacks/gcp-spot.yaml", "--json", code=1).stdout)
    disks = [each for each in found if "SSD_TOTAL_GB" in each["detail"]]
    assert [each["state"] for each in disks] == ["FAILED"] * 2 and "must allow 600, and allows 500" in disks[0][
        "detail"
    ]
    assert any(each["detail"].startswith("quota NETWORKS in the project must allow 2,") for each in found)
