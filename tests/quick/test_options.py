"""A job's options: one declaration gives their checks, their help and their flags."""

import datetime
import pickle
from pathlib import Path

import pytest

import gpupool as gp
from gpupool.cli.run import options_from, run
from gpupool.runner.options import OPTIONS, Options


def parsed(*flags):
    values = run.make_context("run", ["lab", *flags, "--", "train.py"]).params
    return options_from({name: value for name, value in values.items() if name in OPTIONS})


def test_the_typed_keywords_are_the_options():
    assert list(gp.JobOptions.__annotations__) == list(OPTIONS)


@pytest.mark.parametrize(
    "function", [gp.distributed, gp.function, gp.ray_launch, gp.launch, gp.function(print).options]
)
def test_help_explains_every_option(function):
    assert [name for name, info in OPTIONS.items() if f"{name}: {info.help}" not in function.__doc__] == []


def test_shorthands_are_expanded():
    given = Options().but(
        timeout=datetime.timedelta(minutes=2), keepalive="1h", secrets="A", include=Path("b"), gpu_type=gp.GPUType.A10
    )
    assert given == Options(timeout=120, keepalive=3600, secrets=["A"], include=["b"], gpu_type="a10g")


def test_none_stands_for_the_default():
    assert Options(retries=3, warm=False, env={"A": 1}).but(**dict.fromkeys(OPTIONS)) == Options()


def test_a_timeout_of_never_is_no_timeout():
    assert Options().but(timeout="never").timeout is None


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"gpu": 2}, "gpu is not an option. Did you mean gpus?"),
        ({"gpus": "8"}, "gpus='8' should be a whole number, 0 or more."),
        ({"nodes": 0}, "nodes=0 should be a whole number, 1 or more."),
        ({"warm": "no"}, "warm='no' should be True or False."),
        ({"vm_type": ["a", "b"]}, "vm_type=['a', 'b'] should be one name, in quotes."),
        ({"include": 3}, "include=3 should be a path or a pattern, or a list of them."),
        ({"timeout": "10"}, "timeout='10' is not a duration."),
        ({"secrets": ["TOKEN=hunter2"]}, "'TOKEN' cannot be set."),
        ({"secrets": {"TOKEN": "hunter2"}}, "env maps names to values, and secrets lists names"),
        ({"env": ["TOKEN=hunter2"]}, "env maps names to values, and secrets lists names"),
    ],
)
def test_a_bad_option_is_refused_where_it_is_written(options, said):
    with pytest.raises(gp.SpecError) as caught:
        gp.distributed(**options)
    assert str(caught.value).startswith(said)
    assert "hunter2" not in str(caught.value)


def test_gpus_given_twice_is_refused():
    with pytest.raises(gp.SpecError, match="gpus is given twice"):
        gp.distributed(2, gpus=4)


def test_options_that_were_pickled_before_a_field_existed_have_its_default():
    older = Options(gpus=2)
    del vars(older)["retries"]
    assert pickle.loads(pickle.dumps(older)) == Options(gpus=2)


def test_no_flags_leave_the_defaults():
    assert parsed() == Options()


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--gpus 0 --nodes 2", {"gpus": 0, "nodes": 2}),
        ("--gpu-type H100 --pool a --image b", {"gpu_type": "h100", "pool": "a", "image": "b"}),
        ("--env A=b=c --env D=", {"env": {"A": "b=c", "D": ""}}),
        ("--secret A --secret B --include c", {"secrets": ["A", "B"], "include": ["c"]}),
        ("--timeout 2m --retries 3 --retry-on-error", {"timeout": 120, "retries": 3, "retry_on_error": True}),
        ("--cold", {"warm": False}),
        ("--mlflow", {"mlflow": True}),
        ("--no-mlflow", {"mlflow": False}),
    ],
)
def test_flags_set_their_options(flags, options):
    assert parsed(*flags.split()) == Options(**options)


def test_a_variable_with_no_value_is_refused():
    with pytest.raises(gp.SpecError, match="--env TOKEN has no value"):
        parsed("--env", "TOKEN")
