"""The checks of `gpupool doctor --live` pass on a card that works. On emulated hosts they can only be seen to fail."""

import pytest
import torch

import gpupool as gp
from gpupool.node import checkup

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU on this machine")


@pytest.mark.parametrize(
    ("check", "found"),
    [
        (checkup.cuda_with_torch, "convolution"),
        (checkup.cuda_with_driver, "read back"),
    ],
    ids=["torch", "driver"],
)
def test_a_check_passes(tmp_path, monkeypatch, check, found):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPUPOOL_HOME", str(tmp_path / "home"))
    (result,) = gp.distributed(check, gpus=1, remote=False, timeout="2m").distributed()
    assert found in result
