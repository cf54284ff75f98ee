"""The facts about `local` pools, whose nodes are folders on this machine."""

from gpupool.catalog.traits import PoolKind

KIND = PoolKind(name="local", keys=("python", "devices"), is_local=True)
