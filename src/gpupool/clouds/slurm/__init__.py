"""Pools on a Slurm cluster: a head on the login node, and nodes that are allocations."""
