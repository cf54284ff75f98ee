"""Brings stacks/local.yaml up, trains with DDP on 2 nodes x 2 ranks, runs Ray on both nodes, and destroys it."""

import collections
import os
import sys
from pathlib import Path

import gpupool as gp


@gp.distributed(gpus=4)
def train(digits, labels, held_out, epochs=20):
    import torch
    import torch.distributed as dist

    from gpupool.pytorch import Runtime

    run = Runtime().setup()
    torch.manual_seed(0)
    x, y = torch.tensor(digits / 16, dtype=torch.float32), torch.tensor(labels)
    network = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    model = run.module(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    samples = torch.utils.data.TensorDataset(x[held_out:], y[held_out:])
    batches = run.dataloader(torch.utils.data.DataLoader(samples, batch_size=32, shuffle=True))
    for epoch in range(1, epochs + 1):
        for batch in batches:
            inputs, targets = run.to_device(batch)
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(inputs), targets)
            run.backward(loss)
            run.step(optimizer)
        mean_loss = run.mean(loss)
        if run.is_global_zero and epoch % 5 == 0:
            print(f"epoch {epoch}: loss {mean_loss:.4f} over {dist.get_world_size()} ranks")
    guesses = network(run.to_device(x[:held_out])).argmax(1).cpu()
    return (guesses == y[:held_out]).float().mean().item()


@gp.ray_launch(gpus=4)
def count_tasks_by_node():
    import ray

    @ray.remote(num_gpus=1)
    class Worker:
        def node(self):
            return os.environ["GPUPOOL_NODE"]

    workers = [Worker.remote() for _ in range(4)]
    return dict(collections.Counter(ray.get([worker.node.remote() for worker in workers for _ in range(25)])))


if __name__ == "__main__":
    from sklearn.datasets import load_digits
    from sklearn.utils import shuffle

    digits, labels = shuffle(*load_digits(return_X_y=True), random_state=0)
    with gp.Stack(Path(__file__).parents[1] / "stacks" / "local.yaml"):
        accuracy = train.distributed(digits, labels, held_out=360)[0]
        tasks = count_tasks_by_node.distributed()
    print(f"Held-out accuracy: {accuracy:.1%}")
    print(f"Ray tasks by node: {tasks}")
    sys.exit(accuracy < 0.95 or len(tasks) != 2)
