"""The accidents. Each takes the running scenario and what the seed drew for it."""

import os
import threading
import time
from pathlib import Path

import psutil

from tests.chaos.loss import Loss
from tests.chaos.plan import JUMP_SECONDS
from tests.chaos.pools import fill_disk
from tests.support.processes import having, on_each

LAUNCH_SECONDS = 30
WATCHDOG_SECONDS = 2.2
"""Enough for one round of a cloud node's watchdog, and far from the 15 s after which a node counts as silent."""


def _agents(scenario, index):
    return having("gpupool.node.agent", scenario.pool.processes(index))


def killed_submit(scenario, fault):
    client = scenario.clients.submit(fault.job)
    time.sleep(0.5 * fault.fraction)
    client.kill()


def killed_fetch(scenario, fault):
    """Each is killed as its first file appears."""
    for job in scenario.accepted()[:2]:
        target = scenario.clients.next_fetch_folder()
        client = scenario.clients.fetch(job)
        deadline = time.monotonic() + 10
        while not (client.is_over or any(target.glob("*")) or time.monotonic() > deadline):
            time.sleep(0.001)
        client.kill()


def killed_agent(scenario, fault):
    scenario.jobs_may_fail = True
    for index in fault.nodes:
        on_each(_agents(scenario, index), psutil.Process.kill)


def killed_node(scenario, fault):
    scenario.jobs_may_fail = True
    index = fault.nodes[0]
    name = scenario.pool.name_of(index) if scenario.plan.on_cloud else None
    scenario.pool.kill_node(index)
    if name:
        scenario.loss = Loss.of_node(scenario, name)


def killed_in_launch(scenario, fault):
    """Notices make the head launch, and its agent dies before the cloud has answered."""
    scenario.jobs_may_fail = True
    cloud, killed = scenario.pool.cloud, threading.Event()
    earlier_hook = cloud.on_request

    def strike(request):
        if request.action == "compute.instances.bulkInsert" and not killed.is_set():
            on_each(_agents(scenario, 0), psutil.Process.kill)
            killed.set()
        elif earlier_hook:
            earlier_hook(request)

    cloud.on_request = strike
    scenario.pool.give_notice()
    # An earlier fault may have left no head to launch anything.
    scenario.note(f"killed: {killed.wait(LAUNCH_SECONDS)}")
    cloud.on_request = earlier_hook


def outage(scenario, fault):
    """SSH goes, with its connections. The jobs and the links between nodes stay."""
    for index in fault.nodes:
        scenario.pool.stop_ssh(index)
        scenario.cures.append(lambda index=index: scenario.pool.start_ssh(index))


def full_node_disk(scenario, fault):
    scenario.jobs_may_fail = True
    disk = scenario.pool.hosts[fault.nodes[0]].folder
    fill_disk(disk)
    scenario.cures.append(lambda: (disk / "ballast").unlink(missing_ok=True))


def full_client_disk(scenario, fault):
    # By a relative path, since the project may move before the cure.
    disk = Path("gpupool_runs")
    fill_disk(disk)
    scenario.cures.append(lambda: (disk / "ballast").unlink(missing_ok=True))


def bucket_errors(scenario, fault):
    from tests.emulators.gcp_discovery import Refusal

    def refuse(request):
        if request.action.startswith("storage.objects."):
            raise Refusal(503, "backendError", "We encountered an internal error. Please try again.")

    cloud = scenario.pool.cloud
    cloud.on_request = refuse
    scenario.cures.append(lambda: setattr(cloud, "on_request", None))


def clock_jump(scenario, fault):
    """The agent is held up across the jump, as on a busy node, so that the watchdog sees the new time first."""
    # A launched node's agent starts before the test could give it a clock.
    index = 0 if scenario.plan.is_range else fault.nodes[0]
    if scenario.plan.on_cloud and not scenario.pool.is_up(index):
        return
    agents = _agents(scenario, index)
    on_each(agents, psutil.Process.suspend)
    scenario.pool.clocks[index].jump(JUMP_SECONDS if fault.fraction < 0.7 else -JUMP_SECONDS)
    time.sleep(WATCHDOG_SECONDS)
    on_each(agents, psutil.Process.resume)


def moved_project(scenario, fault):
    moved = Path.cwd().with_name("moved")
    Path.cwd().rename(moved)
    os.environ["PWD"] = str(moved)
    if scenario.plan.on_cloud:
        sweep(scenario, fault)


def sweep(scenario, fault):
    with scenario.expecting_the_stack_to_stay():
        scenario.finish(scenario.clients.command("sweep", "--cloud", "gcp", "--yes"))


def down_at_work(scenario, fault):
    scenario.down(scenario.plan.early_down)


def has_reached(down, moment, saved_before):
    """Whether a `down` has got as far as one of the plan's moments."""
    if moment == "start" or down.is_over:
        return True
    if moment == "saving" and set(os.listdir("gpupool_runs")) - saved_before:
        return True
    return bool(having(" destroy ", psutil.Process(down.pid).children()))
