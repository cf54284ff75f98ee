"""DDP with MLflow and a checkpoint. Every rank joins one run: on MLFLOW_TRACKING_URI, or in the output folder."""

import mlflow
import torch

import gpupool as gp
from gpupool.pytorch import Runtime


@gp.distributed(gpus=2, retries=2)
def train(steps):
    with Runtime() as run, mlflow.start_run():
        checkpoint = run.output_dir() / "checkpoint.pt"
        network, first = torch.nn.Linear(4, 1), 0
        if checkpoint.exists():  # this is a retry
            first, weights = torch.load(checkpoint)
            network.load_state_dict(weights)
        model = run.module(network)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(first, steps):
            x = run.to_device(torch.randn(32, 4))
            optimizer.zero_grad()
            loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
            loss.backward()
            optimizer.step()
            mlflow.log_metric(f"loss/rank{run.global_rank}", loss.item(), step=step)
            if run.is_global_zero and step % 10 == 9:
                torch.save((step + 1, network.state_dict()), checkpoint)
        return mlflow.active_run().info.run_id


if __name__ == "__main__":
    print("Runs:", *set(train.distributed(steps=20)))
