"""The memory of a cloud pool's own head, with a full pool and a long queue."""

import contextlib
import subprocess
import sys
import threading
import time

import psutil

import gpupool as gp
from benchmarks.head import share_of_a_core
from benchmarks.measure import Row, under
from gpupool.node.head.cloud.machines import AGENT_PORT
from gpupool.protocol.rpc import ListActive
from tests.support import cloud_ranges as ranges
from tests.support.clouds import emulated, stack_of
from tests.support.fleet import Fleet, ip
from tests.support.processes import wait_for

NODES, GPUS, JOBS = 200, 8, 10_000
PATIENCE = 3600


class PeakMemory:
    """The most that a process and all its descendants have held together, in MB."""

    def __init__(self, process):
        self.megabytes = 0
        threading.Thread(target=self._watch, args=[process], daemon=True).start()

    def _watch(self, process):
        while process.is_running():
            with contextlib.suppress(psutil.NoSuchProcess):
                held = sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])
                self.megabytes = max(self.megabytes, held / 1e6)
            time.sleep(0.5)


@contextlib.contextmanager
def stand_ins(head, gate):
    """Have one process answer at every address that the head's nodes can get."""
    network, _, own = head.instance.private_ip.rpartition(".")
    others = [f"address add {network}.{host}/32 dev fleet" for host in range(int(own) + 1, 255)]
    ip(*others, f"route add {head.instance.private_ip} dev fleet")
    certificate = head.path(f"{ranges.NODE_ROOT}/link.pem")
    command = [sys.executable, "-m", "benchmarks.stand_in_nodes", certificate, str(AGENT_PORT), gate]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=sys.path[0]) as process:
        assert process.stdout.readline()
        try:
            yield
        finally:
            process.kill()


def cloud_head(folder):
    gate = folder.parent / "gate"
    with emulated("gcp", "0.0.0.0") as cloud, Fleet(cloud, folder.parent / "hosts") as fleet:
        runner = stack_of(cloud, gpu=f"l4:{GPUS}", nodes=f"0..{NODES}", release_after="5s").up()
        fleet.has_power = False
        head = ranges.host_of(fleet, ranges.head_of(cloud))
        (agent,) = ranges.agents_on(head)
        memory = PeakMemory(agent)

        def active():
            time.sleep(5)
            # The emulator's record of requests would fill this machine's memory.
            cloud.requests.clear()
            return len(runner.groups[0].ask(ListActive()).jobs)

        with stand_ins(head, gate), runner, ranges.showing_logs(fleet):
            trial = gp.function(gpus=1)(abs)
            ranges.set_stock(cloud, **{"on-demand": 0})
            jobs = [trial.submit(number) for number in range(JOBS)]
            cloud.clear_faults()
            last_to_start = jobs[NODES * GPUS - 1]
            wait_for(lambda: active() and last_to_start.status() == "running", PATIENCE)
            assert len(ranges.launched(cloud)) == NODES and active() == JOBS
            share = share_of_a_core(agent)
            gate.touch()
            wait_for(lambda: not active(), PATIENCE)
            assert {job.record.state for job in runner.jobs()} == {"succeeded"}
            wait_for(lambda: not ranges.launched(cloud), PATIENCE)
    return [
        under(f"A cloud pool's head, with {NODES} nodes and {JOBS:,} jobs: its peak", memory.megabytes, 1000, "MB"),
        Row(f"Its share of a core while {NODES * GPUS:,} of them run", f"{share:.0f}%"),
    ]


ROWS = {"cloud-head": cloud_head}
