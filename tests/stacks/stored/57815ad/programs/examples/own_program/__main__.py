"""Pools inside a Pulumi program of your own. After `pulumi up`, `gp.attach` finds them by the stack's name."""

import pulumi

import gpupool as gp
from gpupool.clouds import GpuCluster

pools = {"train": gp.PoolSpec(cloud="local", nodes=2, gpus_per_node=1)}
cluster = GpuCluster("research", gp.ClusterSpec(pools=pools))
pulumi.export("nodes", len(cluster.inventory["pools"][0]["nodes"]))
