"""A loop of your own. `launch()` reruns this script on the pool; under torchrun it does nothing."""

import gpupool as gp

gp.launch(gpus=2)

import torch  # noqa: E402

from gpupool.pytorch import Runtime, seed_everything  # noqa: E402

seed_everything(0)
run = Runtime(precision="32-true").setup()
x = torch.randn(256, 4)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True)), 16, shuffle=True)
model = run.module(network := torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batches = run.dataloader(loader)
for epoch in range(3):
    for batch in batches:
        inputs, targets = run.to_device(batch)
        optimizer.zero_grad()
        with run.autocast():
            loss = torch.nn.functional.mse_loss(model(inputs), targets)
        run.backward(loss)
        run.step(optimizer, model.parameters(), clip_val=1.0)
    mean_loss = run.mean(loss)
    if run.is_global_zero:
        print(f"epoch {epoch}: loss {mean_loss:.4f}")
if run.is_global_zero:
    torch.save(network.state_dict(), run.output_dir() / "model.pt")
run.teardown()
