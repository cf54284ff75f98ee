"""Reading what pip and conda read: requirement files, project files and environment.yml."""

import codecs
import json
import os
import sys

import pytest

import gpupool as gp
from gpupool.images.dockerfile import render_dockerfile
from gpupool.images.recipe import NodeGpus, image_recipe
from gpupool.node.host.environments.installing import steps
from gpupool.spec import find_image
from tests.support.commands import gpupool
from tests.support.packages import write_files

PYTHON = "{}.{}".format(*sys.version_info)
OTHER_PYTHON = f"3.{sys.version_info.minor + 1}"
HASH = "sha256:" + "0" * 64
SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "comments": lambda text: ("# café\n" + text + "\n  # the end").encode(),
    "empty-lines": lambda text: ("\n\n" + text + "\n  \n").encode(),
}


def read(project, text, name="requirements.txt"):
    (project / name).write_text(text)
    return find_image(name)


def conda_recipe(card=None, **conda):
    return image_recipe(gp.ImageSpec(conda={"dependencies": ["numpy"], **conda}), card or NodeGpus(True))


def notes_on(image):
    return str(gp.Stack("lab", gp.ClusterSpec(pools={"main": {"image": image}})).plan(offline=True))


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("requirements.txt", f"--pre\nnumpy==2.0 \\\n  --hash={HASH}\ntorch ; os_name == 'posix'\n"),
        ("environment.yml", "channels:\n  - bioconda\ndependencies:\n  - numpy\n  - pip:\n    - rich\n"),
    ],
    ids=["pip", "conda"],
)
def test_a_file_reads_the_same_however_it_was_saved(project, name, text, form):
    clean = read(project, text, name)
    (project / name).write_bytes(SAVED_AS[form](text))
    assert find_image(name) == clean and len(clean.requirements) in (1, 3)


def test_included_files_are_found_from_the_file_that_names_them(project):
    write_files(project, {"more/base.txt": "numpy\n-c ../limits.txt\n", "limits.txt": "--no-index\nnumpy<3\n"})
    image = read(project, "-rmore/base.txt\nrich  # for tables\n")
    assert (image.pip, image.constraints) == (["numpy", "--no-index", "rich"], ["numpy<3"])


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("-ihttps://a.example --no-index", ["--no-index", "--index-url https://a.example"]),
        ("--extra-index=https://a.example", ["--extra-index-url https://a.example"]),
        ("-i https://a.example\n-i https://b.example", ["--index-url https://b.example"]),
        ("--only-binary a,b", ["--only-binary a", "--only-binary b"]),
        ("-e git+https://a.example/t.git@v1#egg=tool", ["tool @ git+https://a.example/t.git@v1"]),
        ("git+ssh://git@a.example/t#egg=t[x]&subdirectory=py", ["t[x] @ git+ssh://git@a.example/t#subdirectory=py"]),
        ("t @ https://${TOKEN}@a.example/t.whl", ["t @ https://${TOKEN}@a.example/t.whl"]),
        ("t @ file:///on/the/node/t.whl", ["t @ file:///on/the/node/t.whl"]),
        ("git+ssh://ada@a.example/t.git", ["git+ssh://ada@a.example/t.git"]),
        ("numpy==${WANTED}", ["numpy==2.1"]),
        ("ruamel.yaml\ndiscord.py", ["ruamel.yaml", "discord.py"]),
        ('a; platform_version == "x/y"', ['a; platform_version == "x/y"']),
    ],
)
def test_pips_spellings_become_lines_that_uv_takes(project, monkeypatch, text, lines):
    monkeypatch.setenv("WANTED", "2.1")
    image = read(project, text)
    assert image.pip == gp.ImageSpec(**image.to_data()).pip == lines


def test_options_that_uv_ignores_in_a_file_reach_its_command_line(project):
    image = read(project, "--pre\n--trusted-host a.example\n--require-hashes\nnumpy\n")
    (step,) = steps(image_recipe(image, NodeGpus(True)), "/env", "/work", "/sent")
    assert step.arguments[-3:] == ["--prerelease=allow", "--allow-insecure-host=a.example", "--require-hashes"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--use-feature fast-deps", "has --use-feature, which uv cannot honour"),
        ("numpy --config-settings a=b", "has --config-settings"),
        ("numpy --pre", "has --pre after a requirement"),
        (f"--hash={HASH}", "is a hash of no requirement"),
        ("-r missing.txt", "missing.txt, which cannot be read"),
        ("-r inner.txt", "includes a file that includes this one"),
        ("-e ./missing", "names no archive, or folder"),
        ("-e hg+https://a.example/t#egg=t", "a repository that uv cannot fetch"),
        ("base.txt", "is a file's name, not a package's"),
        ("numpy=2", "is not a requirement"),
        ("-i https://me:hunter2@a.example", r"'-i https://\*\*\*@a.example' holds a credential"),
    ],
)
def test_a_line_that_cannot_work_is_refused_where_it_stands(project, line, said):
    (project / "inner.txt").write_text(f"# why\nrich \\\n  >=13\n{line}\n")
    with pytest.raises(gp.SpecError, match=f"inner.txt:4: .*{said}"):
        read(project, "-r inner.txt\n")


@pytest.mark.parametrize(
    "name",
    ["poetry.lock", "Pipfile", "Pipfile.lock", "setup.py", "environment.yml", "uv.lock", "deps.txt", "requirements"],
)
@pytest.mark.parametrize("listed", [False, True])
def test_a_files_name_is_never_a_packages(project, name, listed):
    with pytest.raises(gp.SpecError, match="names (a|the) file"):
        gp.ImageSpec(pip=[name] if listed else name)


def test_a_file_of_any_name_is_read_as_requirements(project):
    (project / "deps").write_text("numpy\n")
    assert gp.ImageSpec(pip="deps").pip == ["numpy"]


def test_a_large_hashed_file_is_saved_and_rendered_whole(project):
    lines = [f"p{n}==1" + "".join(f" --hash=sha256:{n:032}{k:032}" for k in range(40)) for n in range(100)]
    (project / "lock.txt").write_text("\n".join(lines).replace(" --", " \\\n    --"))
    gp.create_software_environment("locked", pip="lock.txt")
    assert find_image("locked").pip == lines
    dockerfile = render_dockerfile(find_image("locked"))
    assert dockerfile.count("--hash=") == 4000 and max(map(len, dockerfile.split("\nRUN "))) < 128 << 10


def test_a_file_past_the_limit_is_refused(project):
    with pytest.raises(gp.SpecError, match="over the limit of 8 MiB"):
        read(project, "#" * (9 << 20))


def test_a_credential_in_a_project_file_is_refused_at_its_line(project):
    with pytest.raises(gp.SpecError, match="pyproject.toml:3: holds a credential"):
        read(project, '[project]\n[[tool.uv.index]]\nurl = "https://me:hunter2@a.example"\n', "pyproject.toml")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("requirements.txt", "tabulate\n"),
        ("environment.yml", "name: x\ndependencies: [tabulate]\n"),
        ("pyproject.toml", '[project]\nname = "x"\ndependencies = ["tabulate"]\n'),
    ],
)
def test_such_a_file_is_an_image_by_itself(project, name, text):
    (project / name).write_text(text)
    installed = f"COPY {name} " if name.endswith(".toml") else "tabulate"
    assert installed in gpupool("image", "render", name).stdout


def test_an_image_is_rendered_as_utf8_in_any_locale(project):
    (project / "image.yaml").write_text("env: {CITY: Zürich}", "utf-8")
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "Zürich" in gpupool("image", "render", "image.yaml", env=ascii_only, encoding="utf-8").stdout


def test_an_environment_files_variables_and_includes_count(project):
    text = "variables: {MODE: fast, KEPT: a}\ndependencies:\n  - numpy\n  - pip: [-r more.txt]\n"
    write_files(project, {"env/more.txt": "rich\n", "env/environment.yml": text})
    image = gp.ImageSpec(conda="env/environment.yml", env={"KEPT": "b"})
    assert (image.conda.pip, image.env) == (["rich"], {"MODE": "fast", "KEPT": "b"})


def test_a_mistake_in_an_environment_file_names_its_line(project):
    with pytest.raises(gp.SpecError, match="environment.yml:4: .*'rich=13' is not a requirement"):
        read(project, "dependencies:\n  - numpy\n  - pip:\n    - rich=13\n", "environment.yml")


def test_channels_mean_what_they_mean_to_conda():
    recipe = conda_recipe(channels=["conda-forge", "defaults", "nodefaults"], dependencies=["pytorch::pytorch"])
    anaconda = ["https://repo.anaconda.com/pkgs/main", "https://repo.anaconda.com/pkgs/r"]
    assert recipe["channels"] == ["conda-forge", *anaconda, "pytorch"]


@pytest.mark.parametrize("entry", ["python", "python>=3.8", "python 3.*", "conda-forge::python>=3.10,<4"])
def test_a_range_of_pythons_gets_the_callers(entry):
    assert conda_recipe(dependencies=[entry])["dependencies"] == [entry, f"python={PYTHON}"]


@pytest.mark.parametrize("entry", ["python={}", "python {}.*", "python={}.2=h1_0", "conda-forge::python>={}"])
def test_the_plan_remarks_on_another_python(project, entry):
    assert f"The image has Python {OTHER_PYTHON} and" in notes_on({"conda": [entry.format(OTHER_PYTHON)]})


def test_a_projects_python_counts(project):
    image = read(project, f'[project]\nrequires-python = ">={OTHER_PYTHON}"\n', "pyproject.toml")
    assert image_recipe(image, NodeGpus(False))["python"] == OTHER_PYTHON


@pytest.mark.parametrize(
    ("image", "said"),
    [
        ({"conda": ["python=3.6"]}, "admits no Python from 3.10 on"),
        ({"conda": ["python<3.10"]}, "admits no Python from 3.10 on"),
        ({"conda": ["python=3.12"], "python": "3.11"}, "clashes with python=3.12"),
        ({"conda": ["pytorch-cuda=11.7", {"pip": ["torch==2.13.0"]}]}, "clashes with pip's torch==2.13.0"),
        ({"conda": ["pytorch-cuda=11.8"], "cuda": {"version": "12.8"}}, "clashes with the image's CUDA 12.8"),
    ],
)
def test_the_plan_finds_a_clash(project, image, said):
    with pytest.raises(gp.SpecError, match=said):
        notes_on(image)


@pytest.mark.parametrize(("entry", "build"), [("pytorch-cuda=11.7", "cu117"), ("cpuonly", "cpu"), ("scipy", None)])
def test_the_pip_part_gets_condas_build_of_torch(entry, build):
    assert conda_recipe(dependencies=[entry, {"pip": ["timm"]}])["torch_build"] == build


def test_a_locked_torch_is_checked_against_the_card(project):
    image = read(project, 'lock-version = "1.0"\n[[packages]]\nname = "torch"\nversion = "2.13.0"\n', "pylock.toml")
    with pytest.raises(ValueError, match="the locked torch==2.13.0 is built for CUDA 13.0"):
        image_recipe(image, NodeGpus(True, 7.0, 580))


def test_condas_cuda_is_checked_against_the_card():
    with pytest.raises(ValueError, match="pytorch-cuda=11.7 cannot work: Hopper"):
        conda_recipe(NodeGpus(True, 9.0, 580), dependencies=["pytorch-cuda=11.7"])


def test_an_environment_saved_by_the_first_release_opens(project):
    pip = ["-i https://${TOKEN}@a.example", "--find-links=/on/the/node", "git+https://a.example/t.git", "numpy>=2"]
    saved = {"version": 1, "pip": pip, "conda": {"dependencies": ["python=3.6"], "pip": ["--pre"]}}
    write_files(project.parent / "home", {"software/old.yaml": json.dumps(saved, indent=2)})
    assert find_image("old").requirements == [
        "--index-url https://${TOKEN}@a.example",
        "--find-links file:///on/the/node",
        *pip[2:],
        "--pre",
    ]
