"""The import paths, stacks and images that earlier releases showed their users still load."""

import pkgutil

import pytest

import gpupool as gp
from tests.provision import REPOSITORY
from tests.support.examples import PRINTED
from tests.support.releases import label, recorded, shown_names


@pytest.mark.parametrize("name", shown_names(need_torch=False))
def test_a_name_that_a_release_showed_can_be_imported(name):
    assert pkgutil.resolve_name(name)


@pytest.mark.parametrize("path", recorded("stacks/*.yaml"), ids=label)
def test_a_stack_of_a_release_is_planned_and_priced(path, project):
    plan = gp.Stack(path).plan(offline=True)
    assert bool(plan.usd_per_hour) == path.stem.startswith(("aws", "gcp"))


@pytest.mark.parametrize("path", recorded("images/*.yaml"), ids=label)
def test_an_image_of_a_release_loads(path):
    assert gp.ImageSpec.load(path) != gp.ImageSpec()


def test_every_example_of_today_is_run():
    """Those of a release are not run again if they are the same."""
    assert {path.stem for path in REPOSITORY.glob("examples/*.py")} == set(PRINTED)
