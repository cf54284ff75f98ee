"""Every public name has a docstring, and docs/api.md is made from them."""

import dataclasses

import gpupool as gp
from scripts import api_reference
from tests.provision import REPOSITORY


def test_every_public_name_has_a_docstring():
    assert api_reference.undocumented() == []


def test_a_made_up_docstring_does_not_count(monkeypatch):
    monkeypatch.setattr(gp, "Compute", dataclasses.make_dataclass("Compute", ["gpus"]), raising=False)
    assert "gp.Compute" in api_reference.undocumented()


def test_the_page_is_up_to_date():
    assert (REPOSITORY / "docs" / "api.md").read_text() == api_reference.page(), "Run scripts/generate_docs.py"
