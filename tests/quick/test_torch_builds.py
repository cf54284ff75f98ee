"""Which build of torch a node gets."""

import pytest

import gpupool as gp
from gpupool.images.compatibility import check_image
from gpupool.images.torch_builds import torch_backend

CLOUD_POOL = {"cloud": "aws", "gpu": "t4"}


@pytest.mark.parametrize("torch", ["torch", "torch==2.4.1", "torch==2.13.0", "torch==2.16.0", "torch>=2.40", "vllm"])
@pytest.mark.parametrize(("capability", "driver"), [(7.5, 580), (9.0, 620), (None, None)])
def test_a_node_of_today_takes_pypis_own_wheel(torch, capability, driver):
    assert torch_backend([torch], capability, driver, None, True) is None


@pytest.mark.parametrize(
    ("requirements", "capability", "driver", "system_cuda", "build"),
    [
        (["torch==2.11.0"], 7.0, 580, None, "cu126"),
        (["torch==2.9.0"], 6.0, 580, "12.8", "cu126"),
        (["torch"], 7.0, 580, None, "cu126"),
        (["vllm"], 7.0, 580, None, "cu126"),
        (["torch==2.13.0"], 8.0, 550, None, "cu126"),
        (["torch==2.13.0"], 9.0, 580, "12.8", "cu126"),
        (["torch"], 9.0, 580, "12.8", "cu128"),
        (["torch==2.7.1"], 10.0, 580, None, "cu128"),
        (["torch==2.9.1"], 10.3, 580, None, "cu130"),
        (["torch==2.0.1"], 9.0, 580, None, "cu118"),
        (["torch==2.0.0+cu117"], 8.0, 580, None, "cu117"),
        (["torch==1.13.1+cu116"], 8.0, 580, None, "cu116"),
        (["torch==2.13.0+cpu"], 8.0, 580, None, "cpu"),
        (["torch==2.0.1; sys_platform == 'darwin'", "torch==2.7.1"], 10.0, 580, None, "cu128"),
        (["--index-url https://download.pytorch.org/whl/cpu", "torch"], 8.0, 550, None, None),
        (["--extra-index-url https://download.pytorch.org/whl/cu118", "torch==2.13.0"], 8.0, 580, None, None),
        (["torch==2.13.0 --hash=sha256:00"], 8.0, 550, None, None),
    ],
)
def test_other_nodes_and_requirements_get_the_build_that_suits(requirements, capability, driver, system_cuda, build):
    assert torch_backend(requirements, capability, driver, system_cuda, True) == build


def test_a_node_with_no_gpu_gets_the_cpu_build():
    assert torch_backend(["torch==2.13.0"], None, None, None, False) == "cpu"


@pytest.mark.parametrize(
    ("torch", "said"),
    [("torch==2.11.0+cu128", "no kernels for cards older than a T4. Use cu126"), ("torch==2.40", "torch==2.14.*")],
)
def test_a_build_without_the_v100s_kernels_is_refused(torch, said):
    with pytest.raises(ValueError, match=said):
        torch_backend([torch], 7.0, 580, None, True)


@pytest.mark.parametrize(
    ("image", "notes"),
    [
        ({"cuda": {"version": "13.4"}, "driver": "615"}, []),
        ({"driver": "620"}, []),
        ({"driver": "700"}, ["Driver 700"]),
        ({"cuda": {"version": "14.1"}, "pip": ["torch==3.1+cu141"]}, ["torch==3.1+cu141", "CUDA 14.1"]),
    ],
)
def test_what_is_newer_than_the_table_is_accepted_with_a_note(image, notes):
    said = check_image(gp.ImageSpec(**image), "t4", gp.PoolSpec(**CLOUD_POOL))
    assert [note.partition(" is newer than gpupool knows")[0] for note in said] == notes
