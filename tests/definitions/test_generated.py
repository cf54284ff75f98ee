"""What the scripts generate is what is checked in."""

import runpy

import pytest

from tests.provision import REPOSITORY


@pytest.mark.parametrize("script", sorted(REPOSITORY.glob("scripts/generate_*.py")), ids=lambda path: path.stem)
def test_generated_files_are_up_to_date(script):
    for path, text in runpy.run_path(script)["files"]().items():
        assert path.read_text() == text, f"Run scripts/{script.name}"
