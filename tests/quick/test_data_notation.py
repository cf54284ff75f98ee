"""How `data=` and `--data` are read, and what is refused."""

from pathlib import Path

import pytest

import gpupool as gp
from gpupool.cli.run import options_from
from gpupool.runner.data_notation import MOST_SOURCES, parse_source
from gpupool.runner.options import Options


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("volume:models", ("volume", "models", "", False)),
        ("volume:models/a b//c/:ro", ("volume", "models", "a b/c", True)),
        ("job:0101-ab/out/", ("job", "0101-ab", "out", False)),
        ("S3://lab-data/val/", ("bucket", "s3://lab-data/", "val", False)),
        ("gs://lab-data", ("bucket", "gs://lab-data/", "", False)),
        ("/mnt/volume:x", ("path", "/mnt/volume:x", "", False)),
    ],
)
def test_a_source_is_read(text, parsed):
    source = parse_source(text)
    assert (source.kind, source.root, source.name, source.read_only) == parsed


def test_a_path_object_is_local_whatever_it_looks_like():
    assert parse_source(Options(data={"in": Path("volume:x")}).data["in"]).kind == "path"


def test_paths_are_kept_in_their_plain_form():
    assert Options(data={"./in/a/": " volume:x ", Path("b"): "job:1"}).data == {"in/a": "volume:x", "b": "job:1"}


@pytest.mark.parametrize("path", ["..", "a/../../b", "/data", "~/data", ".", "", "a/.."])
def test_a_path_that_is_not_inside_the_working_folder_is_refused(path):
    with pytest.raises(gp.SpecError, match="not inside the job's working folder. Name a folder there"):
        Options(data={path: "volume:x"})


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ("volume:x", "data maps paths to sources"),
        ({"a": 3}, "3 is no source of data"),
        ({"a": ""}, "is no source of data"),
        ({"a": "https://example.com/x"}, "is no source of data. Write volume:NAME"),
        ({"a": "s3:///x"}, "names no bucket"),
        ({"a": "job:"}, "names no job"),
        ({"a": "volume:x/../y"}, "leads out of its folder"),
        ({"a": "volume:x", "a/b": "volume:y"}, "overlap"),
        ({"a/": "volume:x", "./a": "volume:y"}, "overlap"),
        ({str(number): "volume:x" for number in range(MOST_SOURCES + 1)}, "a job takes 64"),
    ],
)
def test_bad_data_is_refused(data, said):
    with pytest.raises(gp.SpecError, match=said):
        Options(data=data)


def test_a_flags_source_may_have_an_equals_sign():
    assert options_from({"data": ["in=s3://lake/year=2026"]}).data == {"in": "s3://lake/year=2026"}


@pytest.mark.parametrize(("words", "said"), [(["volume:x"], "Write PATH=SOURCE"), (["a=./x", "a=./y"], "twice")])
def test_a_bad_flag_is_refused(words, said):
    with pytest.raises(gp.SpecError, match=said):
        options_from({"data": words})
