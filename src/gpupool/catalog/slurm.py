"""The facts about `slurm` pools, whose nodes are allocations on a cluster."""

from gpupool.catalog.traits import RANGE_KEYS, PoolKind

KIND = PoolKind(
    name="slurm",
    keys=(
        *RANGE_KEYS,
        *("login", "identity_file", "jump", "folder", "setup", "python", "trusted_network"),
        *("partition", "account", "qos", "time_limit", "cpus", "memory", "sbatch"),
    ),
    is_cluster=True,
)
