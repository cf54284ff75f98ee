"""What a seed draws: its pool, its jobs and its faults. Drawing is pure, so a plan can be printed before it runs."""

import random
from dataclasses import dataclass, field

from tests.chaos.train import STYLES

SLOTS_PER_NODE = 2
RANGE_DIGIT, CLOUD_DIGIT = 8, 9
"""Seeds that end in these run on a cloud, which costs several times as much as two SSH hosts."""
IDLE_TIMEOUT, TTL = "30m", "12h"
JUMP_SECONDS = 2 * 3600

FAULTS = ["killed_submit", "killed_fetch", "killed_agent", "killed_node", "outage", "clock_jump", "moved_project"]
FAULTS += ["full_client_disk", "down_at_work"]
FAULTS_ON_HOSTS = [*FAULTS, "full_node_disk"]
FAULTS_ON_CLOUD = [*FAULTS, "bucket_errors", "sweep"]
FAULTS_ON_RANGE = [*FAULTS_ON_CLOUD, "killed_in_launch"]
# A fault cannot be drawn twice, so the ones that only a cloud has are drawn more often there.
WEIGHTS_ON_CLOUD = {"bucket_errors": 3, "sweep": 2, "killed_node": 3, "clock_jump": 3, "moved_project": 3}
WEIGHTS_ON_RANGE = {"bucket_errors": 2, "killed_node": 5, "killed_agent": 3, "killed_in_launch": 5}
MOMENTS = ("start", "saving", "destroying")


@dataclass
class Job:
    style: str
    nodes: int
    long_ranks: int
    """How many of its ranks, from the first, go on until they are released."""
    retries: int


@dataclass
class Fault:
    name: str
    """The function in faults.py."""
    nodes: list[int]
    """Whom it strikes. A fault that takes one node takes the first."""
    fraction: float
    """From 0 to 1. Each fault makes its own delay or choice of it."""
    pause: float
    """Seconds until the next fault."""
    job: Job
    """What the fault submits, if it does."""
    overlaps: bool
    """A fault that lasts is not healed before the next one."""


@dataclass
class Down:
    """One `gpupool down`, and what happens to it."""

    during: str | None = None
    """A lasting fault that begins just before it."""
    nodes: list[int] = field(default_factory=list)
    force: bool = False
    event: str | None = None
    """`kill`, or `race`: other commands start."""
    moment: str = "start"
    """The event comes `delay` seconds after `down` starts, begins to save results, or starts the engine."""
    delay: float = 0
    job: Job | None = None
    """What the race submits."""


@dataclass
class Plan:
    seed: int
    on_cloud: bool
    is_range: bool
    """The cloud pool sizes itself. A fault's node 0 is then the head, and the others are those that it has launched."""
    nodes: int
    init: bool
    """The project has a Pulumi.yaml of its own."""
    jobs: list[Job]
    faults: list[Fault]
    release_before: int
    """Long jobs are released before the fault of this index, so that they can finish in the middle of trouble."""
    early_down: Down
    """What the fault `down_at_work` runs."""
    last_down: Down

    def __str__(self):
        where = f"{self.nodes} {'cloud nodes' if self.on_cloud else 'SSH hosts'}"
        where = f"1..{where}" if self.is_range else where
        lines = [f"{where}, init={self.init}, release_before={self.release_before}", *self.jobs, *self.faults]
        if any(fault.name == "down_at_work" for fault in self.faults):
            lines.append(f"down_at_work: {self.early_down}")
        return "\n".join(map(str, [*lines, f"last: {self.last_down}"]))


def draw(seed):
    dice = random.Random(seed)
    is_range, on_cloud = seed % 10 == RANGE_DIGIT, seed % 10 in (RANGE_DIGIT, CLOUD_DIGIT)
    nodes = dice.choice([1, 2]) if on_cloud and not is_range else 2
    init = dice.random() < 0.5
    # The first job spans the pool and is long, so that every fault finds work to harm.
    jobs = [Job(dice.choice(STYLES), nodes, dice.randint(1, nodes), dice.choice([0, 0, 2]))]
    jobs += [_draw_job(dice, nodes) for _ in range(dice.randint(1, 2))]
    faults = [_draw_fault(dice, name, nodes) for name in _draw_names(dice, on_cloud, is_range)]
    release_before = dice.randint(1, len(faults) + 2)
    early_down = _draw_down(dice, on_cloud, nodes, may_force=False)
    last_down = _draw_down(dice, on_cloud, nodes, may_force=True)
    return Plan(seed, on_cloud, is_range, nodes, init, jobs, faults, release_before, early_down, last_down)


def _draw_job(dice, pool_nodes):
    nodes = dice.randint(1, pool_nodes)
    return Job(dice.choice(STYLES), nodes, dice.choice([0, 0, 1, nodes]), dice.choice([0, 0, 2]))


def _draw_names(dice, on_cloud, is_range):
    names, favoured = (FAULTS_ON_CLOUD, WEIGHTS_ON_CLOUD) if on_cloud else (FAULTS_ON_HOSTS, {})
    if is_range:
        names, favoured = FAULTS_ON_RANGE, WEIGHTS_ON_RANGE
    weights = [favoured.get(name, 1) for name in names]
    count = dice.randint(3, 5) if on_cloud else dice.randint(2, 4)
    drawn = []
    while len(drawn) < count:
        (name,) = dice.choices(names, weights)
        if name not in drawn:
            drawn.append(name)
    return drawn


def _draw_nodes(dice, pool_nodes):
    return dice.sample(range(pool_nodes), dice.randint(1, pool_nodes))


def _draw_fault(dice, name, pool_nodes):
    # Workers copy their output to the head every 10 s, so some pauses are longer than that.
    pause = dice.choice([0, 1, 3, 12])
    nodes, job = _draw_nodes(dice, pool_nodes), _draw_job(dice, pool_nodes)
    return Fault(name, nodes, round(dice.random(), 2), pause, job, overlaps=dice.random() < 0.5)


def _draw_down(dice, on_cloud, pool_nodes, may_force):
    lasting = ["outage", "outage", "full_client_disk", *(["bucket_errors"] * 2 if on_cloud else ["full_node_disk"])]
    return Down(
        during=dice.choice(lasting) if dice.random() < 0.4 else None,
        nodes=_draw_nodes(dice, pool_nodes),
        force=may_force and dice.random() < 0.2,
        event=dice.choice([None, "kill", "race", "race"]),
        moment=dice.choice(MOMENTS) if may_force else "start",
        delay=round(2 * dice.random() ** 2, 2),
        job=_draw_job(dice, pool_nodes),
    )
