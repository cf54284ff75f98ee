"""A definition with more nodes than a stack holds is refused as it is read."""

import pytest

import gpupool as gp
from gpupool.spec.pool import MAX_NODES
from tests.provision import REPOSITORY

REFUSAL = f"{MAX_NODES + 1:,} nodes are too many: a stack holds {MAX_NODES:,}. Use several stacks."


def rented(nodes):
    return {"cloud": "aws", "nodes": nodes}


def hosts(nodes):
    return {"cloud": "ssh", "hosts": [f"gpu{index}" for index in range(nodes)]}


@pytest.mark.parametrize("pool", [rented, hosts])
def test_a_stack_may_have_exactly_the_limit(pool):
    assert gp.ClusterSpec(pools={"a": pool(MAX_NODES)}).pools["a"].nodes == MAX_NODES


@pytest.mark.parametrize(
    ("pools", "place"),
    [
        ({"a": rented(MAX_NODES + 1)}, "pools.a.nodes"),
        ({"a": hosts(MAX_NODES + 1)}, "pools.a.hosts"),
        ({"a": rented(MAX_NODES - 1), "b": hosts(2)}, "pools"),
    ],
    ids=["nodes", "hosts", "sum"],
)
def test_one_node_more_is_refused_with_the_remedy(pools, place):
    with pytest.raises(gp.SpecError) as caught:
        gp.ClusterSpec(pools=pools)
    assert str(caught.value) == f"ClusterSpec: {place}: {REFUSAL}"


def test_the_manual_states_the_limit():
    assert f"A stack may have {MAX_NODES:,} nodes" in (REPOSITORY / "docs" / "definitions.md").read_text()
