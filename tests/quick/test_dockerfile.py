"""The Dockerfile has only what its image asks for, and is safe for any text."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpupool as gp
from gpupool.images.dockerfile import build_context, render_dockerfile
from gpupool.spec import find_image
from tests.provision import REPOSITORY
from tests.support.commands import gpupool, run
from tests.support.user_data import files_in, user_data

RECORDED = Path(__file__).with_name("dockerfiles")
PROJECT = '[project]\nname = "a"\nversion = "1"\ndependencies = ["tabulate"]\n'
PIECES = [
    "'",
    '"',
    "\n",
    "\r",
    "\\",
    " ",
    "$(touch pwned)",
    "`touch pwned`",
    "{{ 7*7 }}",
    "{% x %}",
    "${HOME}",
    ";",
    "#",
    "é😀",
    "a",
]
NASTY = st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join)


def instructions(image=None, **fields):
    """Each on one line."""
    return re.sub(r" \\\n +", " ", render_dockerfile(image or gp.ImageSpec(**fields))).splitlines()


def installs(image=None, **fields):
    """What each `uv pip install` is asked for."""
    return [line.partition("--compile-bytecode ")[2] for line in instructions(image, **fields) if "uv pip" in line]


@pytest.mark.parametrize("name", ["pytorch", "cuda-extension", "conda"])
def test_a_ready_image_renders_as_recorded(name):
    image = find_image(REPOSITORY / "images" / f"{name}.yaml").model_copy(update={"python": "3.12"})
    assert render_dockerfile(image) == (RECORDED / f"{name}.Dockerfile").read_text()


def test_a_container_that_asks_for_nothing_is_one_line():
    assert instructions(container="team/base:1") == ["FROM team/base:1"]


def test_a_cuda_library_brings_no_step_for_another():
    text = "\n".join(instructions(cuda={"version": "12.8", "libraries": ["cublas"]}))
    assert "libcublas-12-8" in text and not re.search("cudnn|nccl|apt-mark|mamba", text)


def test_a_compiler_alone_leaves_nvidias_repository_out_of_the_image():
    lines = instructions(cuda={"version": "12.8", "build": ["nvcc"]})
    (adds,) = [index for index, line in enumerate(lines) if line.startswith("ADD ")]
    assert adds > lines.index("FROM runtime AS build")


def test_an_extension_of_torch_is_built_after_it_and_with_it_in_view():
    lines = instructions(pip=["flash-attn>=2", "torch"], python="3.12")
    assert installs(pip=["flash-attn>=2", "torch"]) == ["torch", "'flash-attn>=2' torch"]
    last = max(index for index, line in enumerate(lines) if "uv pip" in line)
    assert lines[last - 1] == "ENV PYTHONPATH=/opt/env/lib/python3.12/site-packages"


@pytest.mark.parametrize("line", ["a==1 --hash=sha256:00", "a @ https://${TOKEN}@example.com/a.whl"])
def test_a_line_that_only_a_file_can_hold_goes_in_one(line):
    (asked,) = installs(pip=[line])
    assert asked.startswith("-r /tmp/requirements.txt") and line in render_dockerfile(gp.ImageSpec(pip=[line]))


def test_the_option_that_uv_lacks_is_remarked_on_and_kept_for_gpupools_own_build():
    image = gp.ImageSpec(pip=["--prefer-binary", "a"])
    assert installs(image) == ["a"] and "# uv has no --prefer-binary" in render_dockerfile(image)
    assert "--prefer-binary" in build_context(image)["Dockerfile"]


def test_a_project_file_is_copied_from_the_context(project):
    (project / "pyproject.toml").write_text(PROJECT)
    lines = instructions(pip="pyproject.toml")
    assert lines[0] == f'# Its context is the folder "{project}".'
    assert "COPY pyproject.toml /opt/env/sent/pyproject.toml" in lines


def test_a_project_file_that_was_edited_since_is_written_as_the_image_has_it(project):
    (project / "pyproject.toml").write_text(PROJECT)
    image = gp.ImageSpec(pip="pyproject.toml")
    (project / "pyproject.toml").write_text(PROJECT.replace("tabulate", "other"))
    text = render_dockerfile(image)
    assert text.startswith("FROM ") and "tabulate" in text and "COPY pyproject.toml" not in text


@given(NASTY)
def test_fields_that_reach_a_shell_bare_take_no_special_text(text):
    fields = [
        *({key: f"a{text}b"} for key in ("ubuntu", "python", "driver", "container")),
        {"apt": [f"a{text}b"]},
        {"env": {f"a{text}b": ""}},
        *(
            {"cuda": {"version": "12.8", key: f"http://a{text}b"}}
            for key in ("version", "libraries", "build", "repository")
        ),
    ]
    for field in fields if text.strip("a") else []:
        with pytest.raises(gp.SpecError):
            gp.ImageSpec(**field)
    if text.strip("a"):
        with pytest.raises(gp.SpecError):
            render_dockerfile(gp.ImageSpec(), f"a{text}b")


@settings(max_examples=60)
@given(NASTY)
def test_free_text_stays_text(tmp_path_factory, text):
    folder, requirement, line = tmp_path_factory.mktemp("text"), f"a @ file:///{text.replace(' ', '')}z", f"a{text}z"
    fields = {"pip": [requirement], "conda": {"channels": [line], "dependencies": [line]}}
    assert json.loads(instructions(command=[text])[-1].removeprefix("CMD ")) == [text]
    assert files_in(user_data({"env": {"A": text}, "command": text})) == files_in(user_data())
    if re.search("[\r\n]", text):
        for field in (*fields.items(), ("env", {"A": text})):
            with pytest.raises(gp.SpecError):
                instructions(**dict([field]))
        return
    # The programs print their arguments, and the file that uv may be given is printed too.
    script = ['uv() { printf "%s\\n" "$@"; }', 'micromamba() { uv "$@"; }']
    for step in instructions(**fields):
        if re.match("RUN (CONDA_OVERRIDE_CUDA|uv pip|printf)", step):
            script.append(step.removeprefix("RUN ").removesuffix("> /tmp/requirements.txt"))
    printed = run("sh", "-c", "\n".join(script), cwd=folder).stdout.splitlines()
    assert {requirement, line, f"--channel={line}"} <= set(printed)
    assert not list(folder.iterdir())


@pytest.mark.parametrize("path", sorted(REPOSITORY.glob("images/*.yaml")), ids=lambda path: path.stem)
def test_every_ready_image_renders_and_no_container_gets_a_driver(path):
    dockerfile = gpupool("image", "render", path).stdout
    assert dockerfile.startswith("FROM ") and not re.search("nvidia-(open|driver)|cuda-drivers", dockerfile)
    assert ("cuda-keyring" in dockerfile) == (path.stem == "cuda-extension")
    assert "/opt/gpupool/setup.sh" in files_in(gpupool("image", "render", path, "--cloud-init", "g5.xlarge").stdout)
