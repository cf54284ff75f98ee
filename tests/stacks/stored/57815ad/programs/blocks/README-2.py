import gpupool as gp


@gp.distributed(gpus=2)
def train(lr):
    return f"rank {gp.runtime.get_global_rank()} trained at {lr}"


pool = gp.PoolSpec(cloud="aws", gpu="a10g", nodes=2, regions=["us-east-1", "us-west-2"])
with gp.Stack("research", gp.ClusterSpec(pools={"train": pool}, ttl="2h")):
    print(train.distributed(lr=3e-4))
