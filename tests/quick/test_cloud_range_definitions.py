"""Cloud pools that size themselves, as people write them and as the plan prices them."""

import re

import pytest

import gpupool as gp
from gpupool.placement import place

CLOUDS = pytest.mark.parametrize("cloud", ["aws", "gcp"])


def spec_of(cloud, limits=None, **keys):
    return gp.ClusterSpec(pools={"train": {"cloud": cloud, "gpu": "l4", "nodes": "0..4"} | keys}, **limits or {})


def priced(spec):
    return gp.Stack("lab", spec).plan(offline=True).to_data()


@pytest.mark.parametrize(
    ("cloud", "limits", "keys", "said"),
    [
        ("aws", {"storage": "none"}, {}, "results would end with the nodes of pool train"),
        ("aws", {}, {"placement": "spread"}, "a pool that sizes itself lies in one region"),
        ("gcp", {}, {"reservation": "create"}, "would bill for every node of the range"),
        ("aws", {}, {"capacity": "flex-start"}, "flex-start"),
        ("gcp", {"budget": 0.5}, {}, "does not cover the 20m"),
    ],
)
def test_what_cannot_go_with_a_range_gets_its_cause_and_remedy(cloud, limits, keys, said):
    with pytest.raises(gp.SpecError, match=re.escape(said)):
        place(spec_of(cloud, limits, **keys))


@CLOUDS
def test_a_fixed_pool_has_no_head(project, cloud):
    (pool,) = priced(spec_of(cloud, nodes=2))["pools"]
    assert pool["head"] is None and pool["idle_usd_per_hour"] == pool["usd_per_hour"]


@CLOUDS
def test_a_range_costs_its_head_and_its_least_when_idle_and_all_its_nodes_when_full(project, cloud):
    node = priced(spec_of(cloud, nodes=1))["usd_per_hour"]
    plan = priced(spec_of(cloud, nodes="1..4"))
    head = plan["pools"][0]["head"]["usd_per_hour"]
    assert 0 < head < 0.03
    assert (plan["idle_usd_per_hour"], plan["usd_per_hour"]) == pytest.approx((head + node, head + 4 * node))


@CLOUDS
def test_at_most_a_range_costs_what_it_would_if_it_were_full_for_its_whole_ttl(project, cloud):
    fixed, ranged = (priced(spec_of(cloud, {"ttl": "10h"}, nodes=nodes))["most_usd"] for nodes in (4, "0..4"))
    assert fixed < ranged < fixed + 2
