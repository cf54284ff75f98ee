"""The catalog, the choice of machines and offers, and what the plan says of them."""

import collections
import dataclasses
import json
import re
import sys
import zipfile

import pytest
from gpuhunt._internal.storage import CATALOG_V2_FIELDS
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import gpupool as gp
from gpupool.catalog.gpus import KINDS, canonical_gpu, is_kind
from gpupool.catalog.kinds import CLOUDS
from gpupool.catalog.regions import known_regions
from gpupool.clouds.location import Location
from gpupool.clouds.names import group_name
from gpupool.placement import place
from gpupool.util.names import label, label_value, node_name
from tests.provision import REPOSITORY
from tests.support.commands import gpupool, run
from tests.support.containers import serving
from tests.support.processes import wait_for

DISK = 200 * 0.17 / 730
TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1, max_size=100)


def placed(**pool):
    return place(gp.ClusterSpec(pools={"a": pool})).pools[0]


def plan(limits=None, **pool):
    return gp.Stack("s", gp.ClusterSpec(pools={"a": pool}, **limits or {})).plan(offline=True)


@pytest.mark.parametrize(
    ("pool", "machine", "gpus"),
    [
        ({"cloud": "aws", "gpus_per_node": 1}, "g4dn.xlarge", 1),
        ({"cloud": "gcp", "gpus_per_node": 1}, "n1-standard-4", 1),
        ({"cloud": "aws", "gpu": "a10:2"}, "g5.12xlarge", 4),
        ({"cloud": "aws", "gpu": "l4", "memory": "48GB"}, "g6.4xlarge", 1),
        ({"cloud": "aws", "gpu": "a100"}, "p4d.24xlarge", 8),
        ({"cloud": "gcp", "gpu": "v100", "cpus": 16}, "n1-standard-16", 2),
        ({"cloud": "gcp", "gpu": "a100-80gb", "memory": "163840MB"}, "a2-ultragpu-1g", 1),
        ({"cloud": "gcp", "gpu": "h100", "capacity": "spot"}, "a3-highgpu-1g", 1),
        ({"cloud": "aws", "cpus": 8}, "m6i.2xlarge", 0),
        ({"cloud": "aws", "machine_type": "p3.8xlarge"}, "p3.8xlarge", 4),
        ({"cloud": "aws", "machine_type": "p9.future", "gpu": "b300:4"}, "p9.future", 4),
    ],
)
def test_the_cheapest_machine_that_fits(pool, machine, gpus):
    chosen = placed(**pool).machines[0]
    assert (chosen.name, chosen.gpus) == (machine, gpus)


def test_spellings():
    spellings = [
        "a10",
        "A10G",
        "a100-80gb",
        "a100-pcie-40gb",
        "l40s",
        "NVIDIA Tesla T4",
        "H100-SXM5-80GB",
        gp.GPUType.A10,
    ]
    assert [*map(canonical_gpu, spellings)] == ["a10g", "a10g", "a100-80gb", "a100-40gb", "l40s", "t4", "h100", "a10g"]
    with pytest.raises(ValueError, match="not a known GPU"):
        canonical_gpu("a100-32gb")


@st.composite
def pools(draw):
    cloud = draw(st.sampled_from(["aws", "gcp"]))
    machine = draw(st.sampled_from([each for each in CLOUDS[cloud].machines() if each.gpus >= 1]))
    return {
        "cloud": cloud,
        "gpu": draw(st.sampled_from([machine.gpu] * 20 + [None] * 5 + KINDS)),
        "gpus_per_node": draw(st.integers(1, int(machine.gpus))),
        "memory": draw(st.none() | st.integers(1, int(machine.memory_gb))),
        "cpus": draw(st.none() | st.integers(1, machine.cpus)),
        "nodes": draw(st.integers(1, 20)),
        "regions": draw(
            st.lists(st.sampled_from([*machine.zones] * 5 + [*CLOUDS[cloud].cities]), max_size=3, unique=True)
        ),
        "placement": draw(st.sampled_from(["pack", "spread"])),
        "capacity": draw(st.sampled_from([["on-demand"], ["spot", "on-demand"], ["spot"]])),
    }


@settings(max_examples=300)
@given(pools())
def test_every_placement_is_big_enough_sold_there_and_only_adds_when_it_grows(pool):
    try:
        small = placed(**pool)
    except gp.SpecError:
        assume(False)
    for offer in (offer for group in small.groups for offer in group.offers):
        machine = offer.machine
        assert machine.gpus >= pool["gpus_per_node"] and (not pool["gpu"] or is_kind(machine.gpu, pool["gpu"]))
        assert machine.memory_gb >= (pool["memory"] or 0) and machine.cpus >= (pool["cpus"] or 0)
        assert offer.capacity in machine.capacities and offer.zone in (machine.zones[offer.region] or [None])
    large = placed(**{**pool, "nodes": pool["nodes"] + 3})
    before, after = ({node: group.offers for group in each.groups for node in group.nodes} for each in (small, large))
    assert len(before) == pool["nodes"] and before.items() <= after.items()
    sizes = [len(group.nodes) for group in large.groups]
    assert max(sizes) - min(sizes) <= 1


@given(TEXT, TEXT)
def test_any_pool_name_gives_legal_and_distinct_names(name, other):
    assert re.fullmatch(r"[a-z][a-z0-9-]{0,61}[a-z0-9]", f"gp-0123456789ab-{node_name(name, 1999)}")
    assert re.fullmatch(r"[a-z]([a-z0-9-]{0,22}[a-z0-9])?", label(name))
    assert re.fullmatch(r"[a-z0-9_-]{0,63}", label_value(name))
    assert (label(name) == label(other)) == (name == other)
    assert place(gp.ClusterSpec(pools={name: {"cloud": "gcp"}})).pools[0].groups[0].nodes == [node_name(name, 0)]


def test_failover_order_is_zone_then_region_then_capacity():
    offers = placed(cloud="aws", gpu="t4", regions=["ord", "fra"], capacity=["spot", "on-demand"]).groups[0].offers
    runs = collections.Counter((offer.capacity, offer.region) for offer in offers)
    assert [*runs] == [(kind, region) for kind in ("spot", "on-demand") for region in ("us-east-2", "eu-central-1")]
    assert [offer.zone for offer in offers[:3]] == ["use2-az1", "use2-az2", "use2-az3"]
    assert CLOUDS["aws"].cities.keys() == CLOUDS["gcp"].cities.keys()
    assert all(set(cloud.cities.values()) <= set(known_regions(name)) for name, cloud in CLOUDS.items())


def test_compute_is_a_pool_spread_over_its_regions(monkeypatch):
    compute = gp.Compute(gpu_kind="a100-80gb", gpus=1, memory_mb=163840, num_replicas=3, regions=["ams", "iad"])
    with pytest.raises(gp.SpecError, match="GPUPOOL_CLOUD"):
        gp.ClusterSpec(pools={"a": compute})
    monkeypatch.setenv("GPUPOOL_CLOUD", "gcp")
    groups = place(gp.ClusterSpec(pools={"a": compute})).pools[0].groups
    assert [(group.region, len(group.nodes)) for group in groups] == [("europe-west4", 2), ("us-east4", 1)]


def test_the_plan_prices_marks_estimates_and_never_calls_the_unknown_free(project):
    shown = plan({"ttl": "10h"}, cloud="aws", gpu="a10g", nodes=2, regions=["iad"])
    assert shown.to_data()["most_usd"] == pytest.approx(2 * (1.006 + DISK + 0.03) * (10 + 1 / 3))
    assert "$2.01/h\n" in str(shown) and "iad is us-east-1" in str(shown)
    assert "(estimate)" in str(plan(cloud="aws", gpu="a10g", regions=["fra"]))
    unknown = plan({"ttl": "1h"}, cloud="gcp", gpu="b200:8", capacity="spot")
    assert unknown.usd_per_hour is None and "price unknown" in str(unknown) and "$0" not in str(unknown)
    capped = plan({"ttl": "2w", "budget": "$100"}, cloud="aws", gpu="t4").to_data()
    assert (capped["lifetime_seconds"], capped["most_usd"]) == pytest.approx(
        (100 / (0.526 + DISK + 0.03) * 3600 - 1200, 100)
    )
    assert "&lt;b&gt;" in gp.Stack("s", gp.ClusterSpec(pools={"<b>": {}})).plan(offline=True)._repr_html_()


@pytest.mark.parametrize(
    ("cloud", "regions", "factor"),
    [("aws", ["pdx"], 1), ("aws", ["pdx", "fra"], 1.45), ("aws", ["gru"], 1.75), ("gcp", ["iad"], 1.45)],
)
def test_the_budget_counts_the_dearest_region_that_failover_may_take(project, cloud, regions, factor):
    shown = plan({"budget": 100}, cloud=cloud, gpu="t4", regions=regions)
    priced = shown.to_data()
    rate = (priced["usd_per_hour"] + DISK) * factor + 0.03
    assert (priced["lifetime_seconds"], priced["most_usd"]) == pytest.approx((100 / rate * 3600 - 1200, 100))
    said = " ".join(str(shown).split())
    assert "Outside it: traffic, the bucket, tax, extend" in said
    assert ("a dead node until its backstop at" in said) == (cloud == "gcp")


def test_a_budget_too_small_to_boot_and_save_is_refused_with_the_least_that_works(project):
    with pytest.raises(gp.SpecError, match=r"budget.*Use 19\.30 or more"):
        plan({"budget": 19.29}, cloud="aws", gpu="h100:8")
    assert plan({"budget": 19.30}, cloud="aws", gpu="h100:8").to_data()["lifetime_seconds"] >= 60


@pytest.mark.parametrize("limits", [{"ttl": "12h", "budget": 50}, {"budget": 50}])
def test_the_budget_bounds_a_created_reservation(project, limits):
    shown = plan(limits, cloud="gcp", gpu="a100-80gb:4", nodes=2, reservation="create")
    (pool,) = shown.to_data()["pools"]
    assert pool["most_usd"] == pytest.approx(50) and 45 < pool["reserved_seconds"] / 3600 * pool["usd_per_hour"] < 50
    assert "idling saves nothing" in str(shown)


def test_no_example_creates_a_reservation():
    examples = [*REPOSITORY.glob("stacks/*.yaml"), *REPOSITORY.glob("docs/*.md"), REPOSITORY / "README.md"]
    assert [path.name for path in examples if re.search(r"(?m)^ +reservation: create", path.read_text())] == []


def test_with_no_limit_the_plan_says_when_gcp_ends_the_nodes(project):
    assert "GCP itself deletes its nodes after 7d" in str(plan(cloud="gcp", gpu="l4"))


def publish(folder, cloud, offers):
    """As gpuhunt's catalog is laid out."""
    rows = [",".join(CATALOG_V2_FIELDS)]
    rows += [f"{name},{where},{usd},4,16,1,{gpu},16,{spot},,nvidia,,x86,{{}}" for name, where, usd, gpu, spot in offers]
    (folder / cloud / "1").mkdir(parents=True)
    (folder / cloud / "version").write_text("1")
    with zipfile.ZipFile(folder / cloud / "1" / "catalog.zip", "w") as archive:
        archive.writestr(f"{cloud}.csv", "\n".join(rows))


def test_live_prices_are_shown_and_never_steer(project, monkeypatch):
    on_aws = [(name, "eu-central-1", usd, "T4", False) for name, usd in [("g4dn.xlarge", 9), ("g4dn.2xlarge", 0.1)]]
    publish(project, "aws", on_aws)
    publish(project, "gcp", [("n1-standard-4", "us-central1-a", *each, True) for each in [(0.2, "T4"), (0.9, "V100")]])
    assert plan(cloud="aws", gpu="t4", regions=["fra"]).usd_per_hour == 0.526
    with serving(project) as (url, asked):
        monkeypatch.setenv("GPUHUNT_CATALOG_URL", url)
        monkeypatch.delenv("GPUPOOL_PRICES")
        gpupool("gpus")
        wait_for((project.parent / "home" / "prices.json").exists)
        gpupool("gpus")
    assert asked.count("/aws/version") == 1
    (group,) = plan(cloud="aws", gpu="t4", regions=["fra"]).to_data()["pools"][0]["groups"]
    assert (group["machine_type"], group["usd_per_hour"], group["estimate"]) == ("g4dn.xlarge", 9.0, False)
    assert plan(cloud="gcp", gpu="t4", capacity="spot").usd_per_hour == 0.2


def test_the_catalog_is_listed(project):
    types = gp.list_instance_types(backend="aws", gpus=1)
    assert types["g5.xlarge"]["usd_per_hour"] == 1.006 and "g5.12xlarge" not in types
    assert gp.list_instance_types(backend="aws")["p7-rubin.48xlarge"]["usd_per_hour"] is None
    listed = json.loads(gpupool("gpus", "h100", "--count", "8", "--json").stdout)
    assert {cloud: [*each] for cloud, each in listed.items()} == {
        "aws": ["p5.48xlarge"],
        "gcp": ["a3-highgpu-8g", "a3-megagpu-8g"],
    }
    assert re.search(r"p5\.48xlarge +8 x h100 .* NVSwitch, EFA x32 +\$55\.04", gpupool("gpus").stdout)


def test_importing_and_planning_offline_load_nothing_heavy(project):
    code = """
import sys, gpupool as gp
from gpupool.launcher import distributed
from gpupool.compute import GPUType
from gpupool.ray import ray_launch
assert (distributed, GPUType, ray_launch) == (gp.distributed, gp.GPUType, gp.ray_launch)
assert "pydantic" not in sys.modules
gp.Stack("s", gp.ClusterSpec(pools={"a": {"cloud": "aws"}})).plan(offline=True).to_data()
print({"torch", "ray", "pulumi", "boto3", "googleapiclient"} & set(sys.modules))
"""
    assert run(sys.executable, "-c", code).stdout == "set()\n"


@pytest.mark.parametrize("pool", [{}, {"machine_type": "n1-standard-8"}])
def test_a_card_that_gcp_has_shut_down_is_refused(pool):
    with pytest.raises(gp.SpecError, match="GCP shut the p100 down on 2026-09-15. Use `gpu: l4`"):
        placed(cloud="gcp", gpu="p100", **pool)


@pytest.mark.parametrize(("pool", "gpu"), [({"gpu": "p4"}, "p4"), ({"gpu": "t4"}, "t4"), ({"gpus_per_node": 1}, "t4")])
def test_the_plan_and_the_catalog_say_when_gcp_ends_a_card(project, pool, gpu):
    assert f"GCP ends the {gpu} on 2027-08-01" in str(plan(cloud="gcp", **pool))
    assert gp.list_instance_types("gcp", gpu_type=gpu)["n1-standard-4"]["note"] == f"the {gpu} ends on 2027-08-01"
    assert "2027" not in str(plan(cloud="aws", gpu="t4")) + str(plan(cloud="gcp", gpu="l4"))


def test_the_starter_for_gcp_is_an_l4(project):
    gpupool("init")
    (definition,) = project.glob("stacks/gcp-*.yaml")
    assert gp.Stack(definition).placement.pools[0].machines[0].gpu == "l4"


@pytest.mark.parametrize("pool", [{"gpu": "h200:8"}, {"gpu": "b200:8"}, {"machine_type": "a4x-highgpu-4g"}])
def test_a_reservation_that_gcp_makes_only_ahead_of_time_cannot_be_created(pool):
    with pytest.raises(gp.SpecError, match="reservation.*cannot be `create`.*future reservation"):
        placed(cloud="gcp", reservation="create", reserve_for="1h", **pool)
    assert placed(cloud="gcp", reservation="booked", **pool).groups[0].offers[0].capacity == "reserved"


@pytest.mark.parametrize(
    ("pool", "network", "note"),
    [
        ({"gpu": "h100:8", "nodes": 2}, "NVSwitch, EFA x32", None),
        ({"gpu": "h100:8", "nodes": 2, "image": {"driver": "580"}}, "NVSwitch, EFA x32", None),
        ({"gpu": "h100:8", "nodes": 2, "image": {"container": "me/mine"}}, "NVSwitch, EFA x32", "aws-ofi-nccl"),
        ({"gpu": "h100:8"}, "NVSwitch, TCP on one ENA", None),
        ({"gpu": "a10g:4", "nodes": 2, "regions": ["iad", "pdx"], "placement": "spread"}, "PCIe, TCP on one ENA", None),
        ({"gpu": "t4", "nodes": 2}, "PCIe, TCP on one ENA", None),
        ({"cloud": "gcp", "gpu": "l4", "nodes": 2}, "PCIe, TCP on one gVNIC", None),
    ],
)
def test_the_plan_gives_the_network_that_the_job_gets(project, pool, network, note):
    shown = plan(**{"cloud": "aws", **pool})
    group = shown.to_data()["pools"][0]["groups"][0]
    assert group["interconnect"] == network and network in str(shown)
    assert note in str(shown) if note else group["network_note"] is None


@pytest.mark.parametrize("name", [each.name for each in CLOUDS["gcp"].machines() if each.name[:2] in ("a3", "a4")])
def test_the_plan_says_of_every_a3_and_a4_that_nccl_uses_tcp(project, name):
    shown = str(plan(cloud="gcp", machine_type=name, nodes=2, capacity="spot"))
    assert "NCCL uses TCP on one network card" in shown


def test_the_plan_of_a_pool_that_grew_from_one_node_has_no_efa(project):
    shown = plan(cloud="aws", gpu="h100:8", nodes=2)
    (pool,) = shown.placement.pools
    location = Location.of(pool.spec, pool.groups[0].offers[0], "us-east-1a")
    shown.locations = {group_name("a", None): dataclasses.replace(location, clustered=False)}
    assert "TCP on one ENA" in str(shown) and "the pool began with one node" in str(shown)
