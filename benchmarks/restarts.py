"""From a rank's crash to the first step of the retry, against `torchrun --max-restarts`."""

import os
import statistics
import subprocess

from benchmarks.measure import faster
from benchmarks.training import watched_node

SCRIPT = """
import os, pathlib, signal, sys, time, torch, torch.distributed as dist
crashed, resumed = (pathlib.Path(sys.argv[1], name) for name in ("crashed", "resumed"))
is_retry = crashed.exists()
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
optimizer = torch.optim.Adam(model.parameters())
for step in range(1000):
    model(torch.ones(256, 256)).sum().backward()
    optimizer.step()
    if is_retry:
        break
    if step == 500 and dist.get_rank() == 1:
        crashed.write_text(str(time.time()))
        {crash}
if dist.get_rank() == 0:
    resumed.write_text(str(time.time()))
dist.barrier()
os._exit(0)
"""
CRASHES = {"raises": "raise ValueError", "is killed": "os.kill(os.getpid(), signal.SIGKILL)"}
RUNS = 5


def gap(run, notes):
    """The seconds between the two moments that the script notes."""
    for path in notes.iterdir():
        path.unlink()
    run()
    return float((notes / "resumed").read_text()) - float((notes / "crashed").read_text())


def restart(folder):
    notes = folder.parent / "notes"
    notes.mkdir()

    def ours():
        runner.launch("train.py", [notes], retries=1, retry_on_error=True, hang_timeout="10m").result()

    def torchrun():
        command = ["torchrun", "--standalone", "--nproc-per-node=2", "--max-restarts=1", "train.py", notes]
        # With the store that it shares by default, the retry reads the dead ranks' addresses, and fails.
        subprocess.run(command, check=True, env={**os.environ, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})

    rows = []
    with watched_node(folder).runner() as runner:
        for how, crash in CRASHES.items():
            (folder / "train.py").write_text(SCRIPT.format(crash=crash))
            pairs = [(gap(ours, notes), gap(torchrun, notes)) for _ in range(RUNS)]
            own, peer = map(statistics.median, zip(*pairs, strict=True))
            rows.append(faster(f"From a rank that {how} to the retry's first step", own, "torchrun", peer, 10))
    return rows


ROWS = {"restart": restart}
