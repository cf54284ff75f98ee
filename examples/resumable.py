"""Training that goes on where it was cut off. GPUPOOL_STACK names where it runs: this machine, Slurm or a cloud."""

import os
import time
from pathlib import Path

import gpupool as gp


@gp.distributed(gpus=2)
def train(steps, seconds_a_step=0):
    import torch
    import torch.distributed as dist

    has_gpu = torch.cuda.is_available()
    device = f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu"
    dist.init_process_group("nccl" if has_gpu else "gloo")
    torch.manual_seed(0)
    network = torch.nn.Linear(4, 1).to(device)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.5)
    checkpoint, first = Path("checkpoint.pt"), 0
    # A new attempt finds the files that the last one committed.
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device)
        network.load_state_dict(saved["network"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["steps"]
        print(f"Going on after step {first}")
    model = torch.nn.parallel.DistributedDataParallel(network)
    for step in range(first, steps):
        x = torch.randn(8, 4, generator=torch.Generator().manual_seed(2 * step + dist.get_rank())).to(device)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), x.sum(1, keepdim=True)).backward()
        optimizer.step()
        time.sleep(seconds_a_step)  # stands for a real model's work
        if (step + 1) % 10 == 0:
            if dist.get_rank() == 0:
                state = {"network": network.state_dict(), "optimizer": optimizer.state_dict(), "steps": step + 1}
                torch.save(state, checkpoint)
            gp.runtime.commit()
    dist.destroy_process_group()
    return network.weight.flatten().tolist()


if __name__ == "__main__":
    print("Weights:", *(f"{weight:.2f}" for weight in train.distributed(20)[0]))
