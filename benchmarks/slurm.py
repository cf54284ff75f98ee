"""How fast calls start inside a Slurm allocation, against `srun torchrun` and submitit on the same cluster."""

import contextlib
import subprocess
import sys

import gpupool as gp
from benchmarks.calls import DDP, LEAVE, PEER_LEAVES, QUIET, running
from benchmarks.measure import Row, faster, medians, seconds
from tests.support.processes import wait_for
from tests.support.ranges import attached
from tests.support.slurm import Cluster

# It stays on the login node between calls, as gpupool's client stays on its machine.
SUBMITIT = """
import submitit, sys
executor = submitit.SlurmExecutor("submitit")
executor.update_parameters(time=5, gres="gpu:1", cpus_per_task=1, srun_args=["--cpu-bind=none"])
for _ in sys.stdin:
    print("result", executor.submit(int).result(), flush=True)
"""
IDLE_SECONDS = 60


def warm_calls(folder):
    """Each side holds half of each node, and may use both cores. The peers wait for no one, and need no login."""
    cluster = Cluster(folder.parent / "site", binds_cpus=False)
    with contextlib.closing(cluster), attached(cluster.pool(cpus=1)) as runner:
        ada = cluster.on("login1", "ada")
        ddp = gp.distributed(gpus=2, nodes=2)(running(DDP + LEAVE)).distributed
        first = seconds(ddp)
        (function := gp.function(lambda: None))()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        with subprocess.Popen([*ada, sys.executable, "-c", SUBMITIT], **pipes) as submitter:

            def submitted():
                submitter.stdin.write("\n")
                assert "result 0\n" in submitter.stdout  # it reads up to that line

            submitted()
            called, by_submitit = medians(function, submitted, runs=9)
        wait_for(lambda: len(cluster.squeue()) == 1)

        (cluster.home / "peer.py").write_text(DDP + PEER_LEAVES)
        held = cluster.run("sbatch", "--parsable", "--nodes=2", "--gres=gpu:2", "--wrap=sleep 600", user="ada")
        wait_for(lambda: cluster.squeue("%T") == ["RUNNING"] * 2)
        torchrun = f"{sys.executable} -m torch.distributed.run --nnodes=2 --node-rank=$SLURM_NODEID --master-addr=gpu1"
        srun = [*ada, "srun", f"--jobid={held.stdout.strip()}", "--nodes=2", "sh", "-c", f"{torchrun} peer.py"]
        ours, theirs = medians(ddp, lambda: subprocess.run(srun, **QUIET))
        return [
            faster("Warm DDP call on 2 Slurm nodes", ours, "`srun torchrun` in a held allocation", theirs, 20),
            faster("Warm empty function call on Slurm", called, "submitit", by_submitit, 20),
            Row("A Slurm pool's first DDP call, on a free cluster (one run)", f"{first:.1f} s"),
            _footprint(cluster.head_of(runner)),
        ]


def _footprint(head):
    share = head.cpu_percent(IDLE_SECONDS)
    figure = f"{head.memory_info().rss / 1e6:.0f} MB, {share:.1f}% of a core"
    return Row("The head on the login node, holding 2 idle nodes", figure)


ROWS = {"slurm": warm_calls}
