"""Limits on their way to running nodes and to a created reservation, with no engine."""

import datetime
import json
import time

import pytest

import gpupool as gp
from gpupool.clouds.context import ClusterContext, LocatedGroup
from gpupool.clouds.limits import LimitsProvider
from gpupool.clouds.location import Location
from gpupool.clouds.provider import shared_account
from gpupool.clouds.rollout import DesiredLimits
from gpupool.clouds.tags import ID_TAG, POOL_TAG
from gpupool.node.host.lifetime import Lifetime
from gpupool.placement import place
from gpupool.protocol.inventory import Limits
from tests.support.clouds import definition

OURS = "0123456789ab"


def test_limits_reach_the_hosts_that_have_some_and_a_miss_is_never_forgotten(machines, capsys):
    def props(ttl):
        wanted = DesiredLimits(limits=Limits(ttl_seconds=ttl), pools=machines.inventory().pools)
        return {"wanted": wanted.model_dump_json(), "client_key": ""}

    def lifetime_of(index):
        limits = json.loads((machines.root(index) / "limits.json").read_text())
        return limits["deadline"] and pytest.approx(limits["deadline"] - started)

    # The third has never had an agent.
    for index in (0, 1):
        machines.root(index).mkdir()
        Lifetime(machines.root(index)).arm(None, None)
    started, provider = Lifetime(machines.root(0)).status().started, LimitsProvider()
    state = provider.create(props(7200)).outs
    assert [lifetime_of(0), lifetime_of(1)] == [7200, 7200] and not provider.diff("", state, props(7200)).changes

    for name in ("limits.json", "limits.copy.json"):
        (machines.root(1) / name).write_text("{")
    with pytest.raises(gp.ProvisionError, match="tighter limits did not reach every node.*main-1: .*corrupt"):
        provider.update("", state, props(3600))
    assert lifetime_of(0) == 3600
    state = provider.update("", state, props(9000)).outs
    assert lifetime_of(0) == 9000 and "keep their old limits until the next `up`. main-1" in capsys.readouterr().err
    assert provider.diff("", state, props(9000)).changes

    provider.delete("", state)
    assert lifetime_of(0) is None and not machines.root(2).exists()


class FirstUp(ClusterContext):
    def sticky(self, name, proposal, basis=None, expires=None):
        return proposal


@pytest.mark.parametrize(("ttl", "hours"), [("12h", 4), ("never", 4), ("1h", 1)])
def test_a_created_reservation_ends_within_the_budget_counted_from_when_it_was_made(cloud, ttl, hours):
    rate = place(definition(cloud)).most_usd_per_hour
    placement = place(definition(cloud, {"budget": 6 * rate, "ttl": ttl}, reservation="create"))
    (pool,) = placement.pools
    offer, tags = pool.groups[0].offers[0], {ID_TAG: OURS, POOL_TAG: "train"}
    made = (datetime.datetime.now(datetime.timezone.utc) - datetime.timedelta(hours=2)).isoformat(timespec="seconds")
    if cloud.name == "aws":
        tag_set = [{"key": key, "value": value} for key, value in tags.items()]
        cloud.ec2.reserve("us-east-2a", offer.machine.name, 1, startDate=made, tagSet=tag_set)
    else:
        cloud.compute.reserve("us-central1-a", offer.machine.name, 1, description=json.dumps(tags))
        cloud.compute.listing("reservations")[0]["creationTimestamp"] = made
    placed = LocatedGroup(pool, pool.groups[0], Location.of(pool.spec, offer, ""), offer.machine, False, None)
    try:
        end = FirstUp("lab", OURS, "", "", placement, None, []).reservation_end(placed)
    finally:
        shared_account.cache_clear()
    left = datetime.datetime.fromisoformat(end.replace("Z", "+00:00")).timestamp() - time.time()
    assert round(left / 3600) == hours
