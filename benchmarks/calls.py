"""How fast calls start, against torchrun, Ray and submitit."""

import contextlib
import os
import shlex
import statistics
import subprocess
import sys
import time

import gpupool as gp
from benchmarks.measure import Row, faster, medians, seconds, under
from gpupool.runner.nodes.ssh import ssh_command
from gpupool.util.hardware import free_port
from tests.support.isolation import signals_folder
from tests.support.pools import Machines
from tests.support.processes import wait_for

GLOO = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
"""
DDP = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(8)).sum().backward()
optimizer.step()
"""
LEAVE = "dist.barrier()\ndist.destroy_process_group()\n"
# Under torchrun, a gloo rank sometimes aborts while its interpreter shuts down. Skipping that favours torchrun.
PEER_LEAVES = LEAVE + "import os\nos._exit(0)\n"
QUIET = {"stdout": subprocess.PIPE, "check": True}


def running(code):
    return lambda: exec(code, {})


def torchrun(folder, code):
    (folder / "peer.py").write_text(code + PEER_LEAVES)
    return lambda: subprocess.run(["torchrun", "--standalone", "--nproc-per-node=2", "peer.py"], **QUIET).stdout


def local_pool(folder, nodes=1, gpus=2):
    return Machines(folder.parent / "machines", "local", nodes, gpus)


def warm(folder):
    rows = []
    with local_pool(folder).runner():
        for work, code, target in [("Warm 2-rank gloo call", GLOO, 15), ("Warm 2-rank DDP call", DDP, 60)]:
            call = gp.distributed(gpus=2)(running(code + LEAVE)).distributed
            first = seconds(call)
            rows += [] if rows else [Row("Cold first gloo call, which imports torch", f"{first:.2f} s")]
            ours, theirs = medians(call, torchrun(folder, code), runs=11)
            rows.append(faster(work, ours, "torchrun", theirs, target))
        before, inside, after = (statistics.median(times) for times in zip(*[phases() for _ in range(21)], strict=True))
    figure = f"{before:.3f} s before its first line, {inside:.3f} s in its own code, {after:.3f} s after its last"
    return [*rows, Row("Where that call's time goes", figure)]


@gp.distributed(gpus=2)
def timed_ddp(code):
    began = time.time()
    exec(code, {})
    return began, time.time()


def phases():
    """The seconds of a DDP call until the last rank has begun, until the last has ended, and from then on."""
    time.sleep(0.2)
    called = time.time()
    began, ended = map(max, zip(*timed_ddp.distributed(DDP + LEAVE), strict=True))
    return began - called, ended - began, time.time() - ended


def over_ssh(folder):
    machines = Machines(folder.parent / "machines", "ssh", gpus=1, show=[folder])
    (folder / "peer.py").write_text(DDP + PEER_LEAVES)

    def peer():
        options = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", folder / "peer.py"]
        started = []
        for rank, node in enumerate(runner.nodes):
            command = [sys.executable, "-m", "torch.distributed.run", f"--node-rank={rank}", *map(str, options)]
            line = ssh_command(runner.inventory.pools[0], node, shlex.join(command))
            started.append(subprocess.Popen(line, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL))
        assert [each.wait() for each in started] == [0, 0]

    with machines.runner() as runner:
        (call := gp.distributed(gpus=2)(running(DDP + LEAVE)).distributed)()
        ours, theirs = medians(call, peer)
    return [faster("Warm DDP call on 2 SSH nodes", ours, "torchrun over SSH", theirs, 15)]


def new_client(folder):
    gp.Stack("bench", local_pool(folder).spec()).up()
    code = f"import gpupool as gp; gp.distributed(gpus=2, stack='bench')(exec).distributed({DDP + LEAVE!r}, {{}})"

    def call():
        subprocess.run([sys.executable, "-c", code], **QUIET)

    first = seconds(call)
    ours, theirs = medians(call, torchrun(folder, DDP))
    return [
        faster("First DDP call of a new client process", ours, "torchrun", theirs, 1),
        faster("The same as the pool's first job ever (one run)", first, "torchrun", theirs, 1),
    ]


@contextlib.contextmanager
def ray_cluster(nodes, dashboard=False):
    """As `ray start` makes it. Yields the variables that lead to it."""
    port, web = free_port(), free_port()
    env = {**os.environ, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0" * 64, "PYTHONUNBUFFERED": "1"}
    env["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] = "0"
    common = ["ray", "start", "--block", "--num-gpus=1", "--node-ip-address=127.0.0.2"]
    common += [] if dashboard else ["--dashboard-agent-listen-port=0"]
    head = ["--head", f"--port={port}", f"--include-dashboard={dashboard}", f"--dashboard-port={web}"]
    streams, started = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}, []
    try:
        for options in [head, *[[f"--address=127.0.0.2:{port}"]] * (nodes - 1)]:
            started.append(subprocess.Popen([*common, *options], env=env, **streams))
            assert any("Ray runtime started" in line for line in started[-1].stdout)
        yield {**env, "RAY_ADDRESS": f"127.0.0.2:{port}", "DASHBOARD": f"http://127.0.0.1:{web}"}
    finally:
        for process in reversed(started):
            process.terminate()
            process.communicate()


def empty(folder):
    import submitit
    from ray.job_submission import JobSubmissionClient

    with local_pool(folder).runner(), ray_cluster(1, dashboard=True) as env:
        os.environ.update({name: env[name] for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN")})
        jobs = JobSubmissionClient(env["DASHBOARD"], headers={"Authorization": f"Bearer {env['RAY_AUTH_TOKEN']}"})

        def ray_job():
            job = jobs.submit_job(entrypoint="python -c pass")
            wait_for(lambda: jobs.get_job_status(job).is_terminal())
            assert jobs.get_job_status(job) == "SUCCEEDED"

        def submitted():
            submitit.LocalExecutor(folder.parent / "submitit").submit(int).result()

        (call := gp.function(lambda: None))()
        time.sleep(5)
        ray_job()
        ours, by_ray, by_submitit = medians(call, ray_job, submitted, runs=9)
    return [
        faster("Warm empty function call", ours, *peer, 20)
        for peer in [("a Ray job", by_ray), ("submitit", by_submitit)]
    ]


def stopping(folder):
    failed = signals_folder() / "failed"

    @gp.distributed(gpus=4)
    def fail(killed):
        import signal

        import torch.distributed as dist

        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 3:
            failed.write_text(str(time.time()))
            os.kill(os.getpid(), 9) if killed else 1 / 0
        time.sleep(600)

    def once(killed):
        with contextlib.suppress(gp.JobError):
            fail.distributed(killed)
        return time.time() - float(failed.read_text())

    with Machines(folder.parent / "machines", "ssh").runner():
        slowest = max(once(killed) for killed in [True, False] * 2)
    return [under("From a rank's failure until 4 ranks that ignore SIGTERM are gone (slowest of 4)", slowest, 3)]


ROWS = {
    "warm": warm,
    "ssh": over_ssh,
    "new-client": new_client,
    "empty": empty,
    "stop": stopping,
}
