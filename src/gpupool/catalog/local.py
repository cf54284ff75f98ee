"""The facts about `local` pools, whose nodes are folders on this machine."""

from gpupool.catalog.traits import RANGE_KEYS, PoolKind

KIND = PoolKind(name="local", keys=("python", "devices", *RANGE_KEYS), is_local=True)
