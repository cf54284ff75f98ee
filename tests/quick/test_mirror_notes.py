"""What a mirror of the caller's environment leaves out."""

import pytest
from packaging import markers

from gpupool.runner.packing.mirror import read_mirror


def test_a_laptops_own_builds_are_replaced_or_dropped(tmp_path):
    installed = {
        "torch 2.13.0+cu126": ["cuda-toolkit[cublas]"],
        "cuda-toolkit 12.6": ["nvidia-cublas; extra == 'cublas'"],
        "nvidia-cublas 12.6": [],
        "nvidia-dali 1.50": [],
        "appnope 0.1": [],
        "laptop-helper 1.0": [],
        "app 1.0": ["laptop-helper; platform_machine != 'x86_64' or sys_platform != 'linux' or os_name == 'none'"],
    }
    for described, needs in installed.items():
        name, version = described.split()
        folder = tmp_path / f"{name.replace('-', '_')}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(
            f"Name: {name}\nVersion: {version}\n" + "".join(f"Requires-Dist: {n}\n" for n in needs)
        )
    with pytest.MonkeyPatch.context() as patch:
        laptop = {**markers.default_environment(), "sys_platform": "darwin"}
        patch.setattr(markers, "default_environment", lambda: dict(laptop))
        mirror = read_mirror(((str(tmp_path), 0),), str(tmp_path))
    assert mirror.requirements == ["app==1.0", "nvidia-dali==1.50", "torch==2.13.0"]
    assert [note.split()[0] for note in mirror.notes] == ["appnope", "laptop-helper"]
