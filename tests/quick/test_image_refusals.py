"""Images that cannot work are refused at plan time."""

import pytest

import gpupool as gp
from tests.support.user_data import user_data


@pytest.mark.parametrize(
    ("gpu", "image", "said"),
    [
        ("v100", {"cuda": {"version": "13.0"}}, "CUDA 13 dropped cards older than a T4. Use CUDA 12.9"),
        ("b200:8", {"cuda": {"version": "12.6"}}, "Blackwell cards need CUDA 12.8 or later. Use CUDA 12.8"),
        ("t4", {"cuda": {"version": "13.0"}, "driver": "570"}, "needs driver 580 or later, not 570"),
        ("t4", {"cuda": {"version": "12.2"}, "ubuntu": "24.04"}, "Use `ubuntu: '22.04'`"),
        ("t4", {"cuda": {"version": "13.0", "cudnn": 8}}, "cuDNN 8 exists only for"),
        ("v100", {"driver": "590"}, "driver 590 has dropped the v100. Use driver 580"),
        ("b200:8", {"driver": "550"}, "too old for the b200"),
        ("b200:8", {"pip": ["torch==2.13.0+cu126"]}, "cu126 build cannot work: Blackwell.*Use cu130"),
        ("b200:8", {"pip": ["torch==2.6.0"]}, "has no build that can work.*Use torch==2.16.* with cu132"),
        ("v100", {"pip": ["torch>=2.15"]}, "Use torch==2.14.* with cu126"),
        ("t4", {"pip": ["torch==2.13.0+cu128"]}, "has no such build"),
    ],
)
def test_the_plan_refuses_what_cannot_work_and_names_what_can(gpu, image, said):
    with pytest.raises(gp.SpecError, match=said):
        user_data(image, gpu=gpu)


@pytest.mark.parametrize("package", ["cuda", "cuda-12-8", "cuda-runtime-12-8", "cuda-toolkit", "cuda-toolkit-12=1"])
def test_metapackages_are_refused_with_the_list_to_use(package):
    with pytest.raises(gp.SpecError, match=r"metapackage.*libraries: \[cublas"):
        gp.ImageSpec(apt=[package])
