"""The deadline that a stack's nodes share, and how far it can be moved."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

import gpupool as gp
from gpupool.clouds.rollout import DesiredLimits
from gpupool.protocol.inventory import Inventory, Keys, Limits, Node, Pool
from gpupool.protocol.nodes import BackstopStatus, LimitsStatus
from gpupool.protocol.rpc import SetLimits
from gpupool.runner.nodes.deadlines import LimitedNode, settle
from gpupool.runner.nodes.limits import extend

HOUR, START = 3600, 1_000_000


def node(name, price=1, **more):
    return Node(name=name, root="", usd_per_hour=price / 2, ceiling_usd_per_hour=price, **more)


def status(started, **more):
    return LimitsStatus(**{"started": started, "deadline": None, "extension": 0, "idle_seconds": None, **more})


def member(name, hour=0, price=1, held=None, **more):
    return LimitedNode(node(name, price, **more), None, status(START + hour * HOUR, **vars(held) if held else {}))


def hours(changes):
    (deadline,) = {each.deadline for each in changes.values()}
    return deadline and pytest.approx((deadline - START) / HOUR)


def test_the_budget_counts_each_node_from_its_own_start_at_its_ceiling_price_with_boot_and_saving():
    members = [member("a"), member("b", hour=2, price=3)]
    assert hours(settle(Limits(budget_usd=10), members, START)) == 4 - 1 / 3
    assert hours(settle(Limits(budget_usd=10, ttl_seconds=HOUR), members, START)) == 1
    assert hours(settle(Limits(), members, START)) is None


def test_nodes_that_were_replaced_count_while_any_node_of_the_run_lives():
    budget = Limits(budget_usd=21)
    first = settle(budget, [member("a"), member("b")], START)
    second = settle(budget, [member("a", held=first["a"]), member("b", 4)], START + 4 * HOUR)
    assert hours(second) == 10
    # Now neither of the first two is left, and all four have cost a third of an hour extra.
    members = [member("a", 6), member("b", 4, held=second["b"])]
    assert hours(settle(budget, members, START + 6 * HOUR)) == 10 - 1 / 6
    assert hours(settle(Limits(ttl_seconds=8 * HOUR), members, START + 6 * HOUR)) == 8
    assert hours(settle(Limits(ttl_seconds=8 * HOUR), [member("a", 6), member("b", 6)], START + 6 * HOUR)) == 14


def test_a_node_that_left_before_any_ledger_was_written_counts():
    members = [member("a"), member("b", 4)]
    assert hours(settle(Limits(budget_usd=21), members, START + 4 * HOUR, departed=[node("b")])) == 10


def test_a_node_that_does_not_answer_still_counts():
    changes = settle(Limits(budget_usd=10), [member("a"), LimitedNode(node("b"), None, None)], START)
    assert [*changes] == ["a"] and hours(changes) == 5 - 1 / 3


def test_only_a_node_that_the_cloud_will_take_is_capped():
    members = [member("old"), member("new", backstop_seconds=5 * HOUR), member("block", capacity_ends=START + HOUR)]
    deadlines = {name: each.deadline for name, each in settle(Limits(), members, START).items()}
    assert deadlines == {"old": None, "new": START + 5 * HOUR - 1020, "block": START + HOUR - 720}


@pytest.mark.parametrize("stored", [None, 9.0])
def test_the_first_releases_backstop_goes_to_its_nodes_on_gcp(stored):
    pools = [Pool(name=cloud, cloud=cloud, nodes=[node(cloud)]) for cloud in ("aws", "gcp")]
    keys = Keys(client="", link="")
    inventory = Inventory(name="", id="", pools=pools, keys=keys, limits=Limits(backstop_seconds=stored))
    assert [each.backstop_seconds for each in inventory.nodes] == [None, stored]


class AgentClient(SimpleNamespace):
    __hash__ = object.__hash__

    pool = SimpleNamespace(cloud="gcp", cloud_range=None)

    def ask(self, request):
        if isinstance(request, SetLimits):
            self.held = replace(self.held, **vars(request))
        return self.held


@pytest.mark.parametrize("cap", ["GCP itself deletes a", "ahead of its reservation", "may not renew its lease"])
def test_extend_cannot_pass_the_moment_at_which_the_cloud_takes_a_node(cap):
    now = time.time()
    taken = now + 3 * HOUR + 720
    facts = {"GCP": {"backstop_seconds": taken - now + 300}, "ahe": {"capacity_ends": taken}}.get(cap[:3], {})
    held = status(now, deadline=now + HOUR, backstop=BackstopStatus(expires=taken, denied=not facts))
    agent = AgentClient(node=node("a", **facts), held=held)
    with pytest.raises(gp.SpecError, match=f"{cap}.*Extend by at most 2h"):
        extend([agent], Limits(ttl_seconds=HOUR), 2 * HOUR + 1)
    assert extend([agent], Limits(ttl_seconds=HOUR), HOUR) == now + 2 * HOUR and agent.held.extension == HOUR


@pytest.mark.parametrize(("ages", "named"), [({"a": 60, "b": 0}, "a"), ({"a": 0, "b": 60}, "b")])
def test_a_refused_extension_names_the_node_that_the_cloud_takes_first(ages, named):
    now = time.time()
    agents = [
        AgentClient(node=node(name, backstop_seconds=3 * HOUR), held=status(now - age, deadline=now + HOUR))
        for name, age in ages.items()
    ]
    with pytest.raises(gp.SpecError, match=f"GCP itself deletes {named} in"):
        extend(agents, Limits(ttl_seconds=HOUR), 4 * HOUR)


@pytest.mark.parametrize(
    ("change", "tighter"),
    [
        ({"ttl": 59}, True),
        ({"budget": 9}, True),
        ({"nodes": 2}, True),
        ({"idle": 600}, True),
        ({"ttl": None, "budget": 20, "nodes": 2}, False),
    ],
)
def test_which_limits_are_tighter(change, tighter):
    def wanted(ttl=60, budget=10, nodes=1, idle=None):
        pool = Pool(name="p", cloud="aws", idle_seconds=idle, nodes=[node(str(index)) for index in range(nodes)])
        return DesiredLimits(limits=Limits(ttl_seconds=ttl, budget_usd=budget), pools=[pool])

    assert wanted(**change).is_tighter_than(wanted()) == tighter
