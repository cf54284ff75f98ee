"""The facts about `ssh` pools, whose nodes are folders on machines that the user can log in to."""

from gpupool.catalog.traits import PoolKind

KIND = PoolKind(
    name="ssh", keys=("hosts", "private_hosts", "identity_file", "python", "devices", "jump"), has_hosts=True
)
