"""Finds the machines that fit a pool."""

from __future__ import annotations

from gpupool.catalog.gpus import is_kind
from gpupool.catalog.kinds import cloud_of
from gpupool.catalog.machine import Machine
from gpupool.spec import PoolSpec
from gpupool.spec.model import BadField

DEFAULT_GPU = "t4"


def wanted_gpus(pool: PoolSpec) -> int:
    """How many GPUs a pool asks for on each node."""
    if pool.gpus_per_node is not None:
        return pool.gpus_per_node
    return 1 if pool.gpu else 0


def describe_need(pool: PoolSpec) -> str:
    """What a pool asks of a machine, for an error."""
    needs = [f"{wanted_gpus(pool)} x {pool.gpu or 'GPU'}"] if wanted_gpus(pool) else []
    needs += [f"{pool.memory:g}GB of memory"] if pool.memory else []
    needs += [f"{pool.cpus} vCPUs"] if pool.cpus else []
    return ", ".join(needs) or "no GPU"


def _big_enough(machine: Machine, pool: PoolSpec) -> bool:
    return (
        machine.gpus >= wanted_gpus(pool)
        and (not pool.gpu or is_kind(machine.gpu, pool.gpu))
        and (machine.memory_gb or 0) >= (pool.memory or 0)
        and (machine.cpus or 0) >= (pool.cpus or 0)
    )


def _prefer_default_gpu(fitting: list[Machine], pool: PoolSpec) -> list[Machine]:
    if pool.gpu or not wanted_gpus(pool):
        return fitting
    return sorted(fitting, key=lambda machine: machine.gpu != DEFAULT_GPU)


def _refuse_if_shut_down(pool: PoolSpec) -> None:
    for machine in cloud_of(pool.cloud).machines():
        if machine.gpu == pool.gpu and machine.ends and machine.unusable:
            raise BadField(f"{machine.unusable}. Use `gpu: {machine.successor}`", "gpu")


def named_machine(pool: PoolSpec, name: str) -> Machine:
    """The machine of this type that fits a pool. A type that the catalog lacks is taken at the pool's word."""
    variants = [machine for machine in cloud_of(pool.cloud).machines() if machine.name == name]
    if not variants:
        return cloud_of(pool.cloud).unlisted_machine(name, pool.gpu, wanted_gpus(pool))
    fitting = [each for each in variants if _big_enough(each, pool)]
    if usable := [each for each in fitting if not each.unusable]:
        return _prefer_default_gpu(usable, pool)[0]
    if unusable := (fitting or variants)[0].unusable:
        _refuse_if_shut_down(pool)
        raise BadField(f"{name} is not supported: {unusable}. Choose another", "machine_type")
    raise BadField(
        f"{name} does not offer {describe_need(pool)}. Leave out machine_type, or see `gpupool gpus`", "machine_type"
    )


def fitting_machines(pool: PoolSpec) -> list[Machine]:
    """The machines that fit a pool, in order of preference. Raises BadField if there is none."""
    usable = [each for each in cloud_of(pool.cloud).machines() if not (each.unusable or each.caveat)]
    usable = [machine for machine in usable if bool(machine.gpus) == bool(wanted_gpus(pool))]
    if fitting := [machine for machine in usable if _big_enough(machine, pool)]:
        return _prefer_default_gpu(fitting, pool)
    kind = [machine for machine in usable if not pool.gpu or is_kind(machine.gpu, pool.gpu)]
    if not kind:
        _refuse_if_shut_down(pool)
        sold = ", ".join(sorted({machine.gpu for machine in usable if machine.gpu}))
        raise BadField(f"{pool.cloud} has no {pool.gpu}. It has: {sold}", "gpu")
    most = max(kind, key=lambda machine: (machine.gpus, machine.memory_gb))
    key = "memory" if pool.memory else "cpus"
    if most.gpus < wanted_gpus(pool):
        key = "gpu"
    raise BadField(
        f"no {pool.cloud} machine has {describe_need(pool)}. The largest is {most.name}, with {most.gpus:g} "
        f"GPUs, {most.memory_gb:g}GB and {most.cpus} vCPUs. Ask for less, on more nodes",
        key,
    )
