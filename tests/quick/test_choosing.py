"""Which pool a job goes to."""

import pytest

import gpupool as gp
from gpupool.protocol.inventory import Inventory, Keys, Node, Pool
from gpupool.protocol.request import JobKind
from gpupool.runner.jobs.choosing import choose_groups
from gpupool.runner.options import Options


def test_pools_are_chosen_by_type_and_reserved_first(monkeypatch):
    # These nodes do not exist, so they cannot be asked.
    monkeypatch.setattr("gpupool.runner.nodes.group.NodeGroup.has_ended", lambda group: False)

    def pool(name, gpu, reservation=None):
        nodes = [Node(name=name, root="/none")]
        return Pool(name=name, cloud="aws", nodes=nodes, gpu=gpu, gpus_per_node=8, reservation=reservation)

    pools = [pool("small", "a10g"), pool("large", "h100"), pool("held", "h100", "cr-1")]
    groups = gp.Runner(Inventory(name="s", id="0", pools=pools, keys=Keys(client="", link=""))).groups

    def chosen(env=(), **options):
        with monkeypatch.context() as patch:
            for name, value in dict(env).items():
                patch.setenv(name, value)
            return choose_groups(groups, JobKind.DISTRIBUTED, Options(**options))[0].pool.name

    assert [chosen(), chosen(gpu_type=gp.GPUType.A10), chosen(gpu_type="H100"), chosen(pool="large")] == [
        "held",
        "small",
        "held",
        "large",
    ]
    for name in ("GPUPOOL_USE_RESERVED_POOL", "DATABRICKS_USE_RESERVED_GPU_POOL"):
        assert chosen({name: "False"}, gpu_type="h100") == "large"
    for name in ("GPUPOOL_POOL_ID", "DATABRICKS_REMOTE_GPU_POOL_ID"):
        assert (chosen({name: "small"}), chosen({name: "cr-1"}), chosen({name: "small"}, pool="large")) == (
            "small",
            "held",
            "large",
        )
    with pytest.raises(gp.SpecError, match="held has h100, not t4"):
        chosen(gpu_type="t4")
