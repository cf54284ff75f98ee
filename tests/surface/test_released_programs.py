"""The examples and the manual's programs of earlier releases run unchanged.

One that is still today's, byte for byte, is run by test_examples.py or test_manual.py, and not again here.
"""

import pkgutil
import shutil

import pytest

import gpupool as gp
from tests.support.commands import gpupool
from tests.support.examples import PRINTED, run_example, run_own_program
from tests.support.manual import EXAMPLES, Example, follow
from tests.support.releases import SUFFIXES, is_unchanged, label, programs_of, recorded, shown_names

LANGUAGES = {suffix: language for language, suffix in SUFFIXES.items()}


@pytest.mark.parametrize("path", recorded("examples/*.py"), ids=label)
def test_an_example_is_todays_or_still_runs(path, project, monkeypatch):
    assert path.stem in PRINTED, "Nothing would run it."
    if not is_unchanged(path):
        run_example(programs_of(path), path.stem, project, monkeypatch)


@pytest.mark.parametrize("path", recorded("examples/own_program"), ids=label)
def test_a_pulumi_program_of_ones_own_is_todays_or_still_runs(path, project, monkeypatch):
    if not is_unchanged(path):
        run_own_program(programs_of(path), project, monkeypatch)


@pytest.mark.parametrize("path", recorded("Pulumi.yaml"), ids=label)
def test_the_examples_project_is_todays_or_still_comes_up(path, project):
    shared = [path, path.parent / "stacks" / "__main__.py", path.parent / "stacks" / "local.yaml"]
    if not all(is_unchanged(each) for each in shared):
        shutil.copytree(programs_of(path), project, dirs_exist_ok=True)
        with gp.Stack("stacks/local.yaml"):
            assert gp.function(torch=False)(abs)(-1) == 1


@pytest.mark.parametrize("path", recorded("blocks/*"), ids=label)
def test_a_block_of_the_manual_is_todays_or_still_runs(path, project):
    block = Example(path.stem, 1, LANGUAGES[path.suffix], path.read_text())
    if block.text in [example.text for example in EXAMPLES]:
        return
    gpupool("init")
    (project / "train.py").write_text("print('training')")
    follow(block)
    assert not list(project.parent.glob("home/nodes/*"))


@pytest.mark.parametrize("name", shown_names(need_torch=True))
def test_a_name_that_needs_torch_can_be_imported(name):
    assert pkgutil.resolve_name(name)
