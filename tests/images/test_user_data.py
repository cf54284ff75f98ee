"""The user-data that boots a cloud node."""

import gzip

import pytest

from tests.provision import REPOSITORY
from tests.support.commands import run
from tests.support.user_data import files_in, user_data

OLD_STACK = {"cuda": {"version": "12.2", "cudnn": 8, "libraries": ["cudnn", "nccl"]}, "driver": "535"}


@pytest.mark.parametrize(
    ("image", "pool", "has", "lacks"),
    [
        ({"pip": ["torch"]}, {}, ["apt-daily.timer", "-ge 1"], ["cuda-keyring", "nvidia-open"]),
        (OLD_STACK, {"gpu": "v100"}, ["ubuntu2204", "libcudnn8", "cuda-drivers-535"], ["fabricmanager", "pinning"]),
        (
            {"driver": "550.54.15"},
            {"gpu": "h100:8"},
            ["version 550.54.15*", "drivers-550 nvidia-fabricmanager-550"],
            [],
        ),
        ({"driver": "570"}, {}, ["nvidia-open-570"], ["pinning"]),
        ({"driver": "580"}, {"gpu": "b200:8"}, ["pinning-580", "nvidia-open nvidia-fabricmanager nvlsm"], []),
        ({"driver": "580"}, {"gpu": "h100:8", "cloud": "gcp"}, ["nvidia-open", "mkfs"], ["fabricmanager"]),
        (None, {"gpu": "v100", "machine_image": "ami-1"}, [], ["cuda-drivers"]),
        (
            REPOSITORY / "images/cuda-extension.yaml",
            {},
            ["libcublas-12-8", "cuda-nvcc-12-8"],
            ["libcufft", "nvidia-open"],
        ),
        (REPOSITORY / "images/rapids.yaml", {"cloud": "gcp"}, ["nvidia-container-toolkit"], ["mkfs"]),
        (OLD_STACK, {"gpu": "h100:8", "nodes": 2}, ["efa_installer.sh", "libcudnn8"], []),
        ({"driver": "580"}, {"gpu": "h100:8"}, [], ["efa_installer.sh"]),
        (None, {"gpu": None}, [], ["nvidia-smi"]),
    ],
)
def test_cloud_init_is_valid_small_and_installs_what_was_asked(tmp_path, image, pool, has, lacks):
    (tmp_path / "user-data").write_text(text := user_data(image, **pool))
    assert "Valid" in run("cloud-init", "schema", "--config-file", tmp_path / "user-data").stdout
    files = files_in(text)
    run("shellcheck", "--exclude=SC2317", "-", input=(setup := files["/opt/gpupool/setup.sh"]))
    assert [word for word in has + lacks if word in setup] == has
    assert files["/opt/gpupool/watchdog.py"] == (REPOSITORY / "src/gpupool/node/watchdog.py").read_text()
    assert len(gzip.compress(text.encode())) < 13 * 1024
