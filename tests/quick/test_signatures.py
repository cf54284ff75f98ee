"""The types that editors see stay in step with what runs."""

import ast
import inspect
import pydoc

import pytest

import gpupool as gp
from gpupool import spec
from gpupool.spec import arguments

MODELS = ["Cluster", "Pool", "Image", "Cuda", "Conda"]


@pytest.mark.parametrize("name", MODELS)
def test_a_constructors_typed_keywords_are_the_models_fields(name):
    typed = getattr(arguments, f"{name}Arguments")
    assert list(typed.__annotations__) == list(getattr(spec, f"{name}Spec").model_fields)


@pytest.mark.parametrize("name", MODELS)
def test_help_explains_every_field(name):
    model = getattr(spec, f"{name}Spec")
    shown = pydoc.getdoc(model)
    assert [key for key, field in model.model_fields.items() if f"{key}: {field.description}" not in shown] == []


def test_type_checkers_see_every_exported_name():
    imports = [node for node in ast.walk(ast.parse(inspect.getsource(gp))) if isinstance(node, ast.ImportFrom)]
    assert set(gp.__all__) <= {alias.name for node in imports for alias in node.names}


@pytest.mark.parametrize("name", gp.__all__)
def test_an_exported_name_loads(name):
    assert getattr(gp, name).__name__.rpartition(".")[2] == name
