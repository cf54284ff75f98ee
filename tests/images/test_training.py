"""A training script that knows nothing of gpupool, on untidy hosts that build the caller's environment."""

import shutil
import sys
import sysconfig
import zipfile

import pytest

from tests.provision import REPOSITORY
from tests.provision.wheels import TRAINING_PACKAGES, TRAINING_WHEELS
from tests.support.bare_hosts import bare_path
from tests.support.commands import run
from tests.support.packages import forget_index_settings
from tests.support.pools import Machines, as_json

TRAIN = """
import sys

import lightning
import torch


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1, bias=False)

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.layer(batch), 3 * batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.4)


model = Line()
trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", devices=1, num_nodes=2, max_epochs=2)
trainer.fit(model, torch.utils.data.DataLoader(torch.ones(8, 1)))
print(f"rank {trainer.global_rank} of {trainer.world_size} learnt {model.layer.weight.item():.2f} in {sys.prefix}")
"""
SUBMIT = """
import json, sys
import gpupool as gp
from gpupool.protocol.inventory import Inventory
from gpupool.runner.options import Options

with gp.Runner(Inventory.load(json.loads(sys.argv[1]))) as runner:
    job = runner.submit_command(["train.py"], False, Options(gpus=2), detached=False)
    print(job.wait(), job.logs(), sep="\\n")
    job.fetch(sys.argv[2])
"""


def trainers_python(folder):
    """An environment that holds Lightning and torch. It can import gpupool too, from where a mirror does not look."""
    run("uv", "venv", "--python", sys.executable, folder)
    tools = folder / "site-packages-of-tests"
    tools.symlink_to(sysconfig.get_path("purelib"))
    (site,) = folder.glob("lib/*/site-packages")
    (site / "more.pth").write_text(f"{TRAINING_PACKAGES}\n{tools}\n{REPOSITORY / 'src'}\n")
    return folder / "bin" / "python"


@pytest.mark.long
def test_a_lightning_script_trains_on_two_hosts_and_its_checkpoint_comes_home(project, monkeypatch):
    forget_index_settings(monkeypatch)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(TRAINING_WHEELS))
    (project / "train.py").write_text(TRAIN)
    path = bare_path(project.parent / "tools")
    machines = Machines(project.parent / "machines", "ssh", nodes=2, gpus=1, python=None, path=path)
    try:
        python = trainers_python(project.parent / "caller")
        said = run(python, "-c", SUBMIT, as_json(machines.inventory()), "results").stdout
    finally:
        machines.close()
        # Each holds a torch of its own.
        shutil.rmtree(machines.folder, ignore_errors=True)
    assert said.startswith("succeeded"), said
    for rank in range(2):
        assert f"rank {rank} of 2 learnt 3.00 in {machines.root(rank)}/envs/" in said
    (checkpoint,) = (project / "results").rglob("*.ckpt")
    assert checkpoint.name == "epoch=1-step=8.ckpt" and zipfile.ZipFile(checkpoint).testzip() is None
