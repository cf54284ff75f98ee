"""What a builder leaves of an environment, and what a node on that disk then installs. uv is real."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import gpupool as gp
from gpupool.node import baking
from gpupool.node.host.environments.manager import Build
from gpupool.stack.images.builder import bake_order
from tests.provision.conda import CHANNEL
from tests.support.commands import run
from tests.support.containers import serving
from tests.support.images import blueprint_of
from tests.support.packages import Builder, caller_with, forget_index_settings, source_files, wheel, write_files

TOOL = {
    "tool.py": "import sys\ndef main(): print(sys.prefix)\n",
    "tool-1.0.dist-info/entry_points.txt": "[console_scripts]\ntool = tool:main\n",
}
SECRET_CODE = "my_unpublished_idea"


@pytest.fixture
def web(project, monkeypatch):
    forget_index_settings(monkeypatch)
    folder = project.parent / "web"
    for name, version in [("large", "1.0"), ("small", "1.0"), ("small", "2.0"), ("torch", "2.9.0"), ("torch", "2.9.1")]:
        wheel(folder / name, name, version)
    wheel(folder / "tool", "tool", files=TOOL)
    with serving(folder) as (url, asked):
        settings = {"UV_NO_CACHE": 1, "UV_HTTP_RETRIES": 0, "HOME": project.parent / "me", "PIP_INDEX_URL": url}
        for name, value in {**settings, "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, str(value))
        yield SimpleNamespace(url=url, folder=folder, asked=asked)


@pytest.fixture
def node(project, web):
    return Builder(project.parent / "node")


def bake(node, web, image):
    """Give the node the environment that a builder would leave. Returns its prefix."""
    order = bake_order(blueprint_of(gp.ClusterSpec(pools={"a": {"cloud": "aws", "image": image}})), str(node.root))
    baking.install(order, node.root, Build(order["secrets"], print, order["snapshot"]))
    web.asked.clear()
    return (node.root / "baked").resolve()


def downloaded(web):
    return {path.split("/")[1] for path in web.asked if path.endswith(".whl")}


def texts_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file() and not path.is_symlink())


def test_a_job_with_the_pools_image_asks_no_server(node, web):
    bake(node, web, {"pip": ["large"]})
    assert node.versions({"pip": ["large"]}) == {"large": "1.0"} and web.asked == []


def test_with_no_image_the_callers_own_environment_is_baked(node, web, project, monkeypatch):
    caller_with(project.parent / "mine", monkeypatch, ["--index-url", web.url, "small==1.0"])
    bake(node, web, None)
    assert node.versions(None) == {"small": "1.0"} and web.asked == []


def test_an_added_package_is_the_only_one_downloaded(node, web):
    bake(node, web, {"pip": ["large"]})
    assert node.versions({"pip": ["large", "small"]}) == {"large": "1.0", "small": "2.0"}
    assert downloaded(web) == {"small"}


def test_a_dropped_package_is_not_in_the_jobs_environment(node, web):
    bake(node, web, {"pip": ["large", "small"]})
    assert node.versions({"pip": ["large"]}) == {"large": "1.0"} and not downloaded(web)


def test_another_version_leaves_the_baked_environment_as_it_was(node, web):
    prefix = bake(node, web, {"pip": ["large", "small"]})
    before = texts_in(prefix)
    assert node.versions({"pip": ["large", "small==1.0"]})["small"] == "1.0"
    assert texts_in(prefix) == before


def test_a_baked_packages_command_runs_in_the_jobs_own_environment(node, web):
    bake(node, web, {"pip": ["tool"]})
    scripts = Path(node.build({"pip": ["tool", "small"]}).python).parent
    assert run(scripts / "tool").stdout == f"{scripts.parent}\n" and "tool" not in downloaded(web)


def test_with_another_torch_nothing_is_taken_from_the_image(node, web):
    bake(node, web, {"pip": ["large", "torch==2.9.0"]})
    assert node.versions({"pip": ["large", "torch==2.9.1"]})["torch"] == "2.9.1" and "large" in downloaded(web)


def test_with_another_index_nothing_is_taken_from_the_image(node, web):
    bake(node, web, {"pip": ["large"]})
    wheel(web.folder / "private" / "large", "large", "0.5")
    assert node.versions({"pip": [f"--index-url {web.url}/private", "large"]}) == {"large": "0.5"}
    assert "It takes nothing from the baked image, which has another index or option." in node.said


@pytest.mark.parametrize("name", ["uv.lock", "pylock.toml"])
def test_a_changed_lock_file_is_installed_as_locked(node, web, project, name):
    def lock(*dependencies):
        text = f'[project]\nname = "a"\nversion = "1"\ndependencies = {json.dumps(dependencies)}\n'
        (project / "pyproject.toml").write_text(text)
        run("uv", "lock", "--default-index", web.url, "--python", sys.executable)
        run("uv", "export", "--frozen", "--output-file", "pylock.toml")

    lock("large", "tool")
    bake(node, web, {"pip": name})
    lock("large", "small")
    web.asked.clear()
    assert node.versions({"pip": name}) == {"large": "1.0", "small": "2.0"} and downloaded(web) == {"small"}


def test_beside_conda_an_added_package_is_the_only_one_downloaded(node, web):
    def image(*pip):
        return {"conda": {"channels": [CHANNEL.as_uri()], "dependencies": ["toolz"], "pip": list(pip)}}

    (rattler,) = (CHANNEL.parent / "wheels").glob("py_rattler*")
    (web.folder / "py-rattler").mkdir()
    (web.folder / "py-rattler" / rattler.name).symlink_to(rattler)
    bake(node, web, image("large"))
    assert {"large", "small", "toolz"} <= node.versions(image("large", "small")).keys()
    assert downloaded(web) - {"py-rattler"} == {"small"}


@pytest.mark.parametrize("line", ["./mine", "-e ./mine"])
def test_the_image_has_an_own_packages_dependencies_and_none_of_its_code(node, web, project, line):
    write_files(project / "mine", {**source_files("mine", needs=["large"]), "src/mine/idea.py": f"{SECRET_CODE} = 1"})
    prefix = bake(node, web, {"pip": [line]})
    assert SECRET_CODE.encode() not in texts_in(prefix)
    run(prefix / "bin" / "python", "-I", "-c", "import mine", code=1)
    assert node.versions({"pip": [line]}) == {"large": "1.0", "mine": "1.0"} and not downloaded(web)


def test_the_image_has_no_token_that_was_in_a_packages_url(node, web, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2hunter2")
    prefix = bake(node, web, {"pip": [f"large @ {web.url}/large/large-1.0-py3-none-any.whl?token=${{TOKEN}}"]})
    assert b"?token=" in texts_in(prefix) and b"hunter2hunter2" not in texts_in(prefix)


def test_a_colleague_whose_project_is_elsewhere_asks_no_server(node, web, project, monkeypatch):
    for folder in (project, project.parent / "theirs"):
        write_files(folder, {"pyproject.toml": '[project]\nname = "a"\nversion = "1"\ndependencies = ["large"]\n'})
    bake(node, web, {"pip": "pyproject.toml"})
    monkeypatch.chdir(project.parent / "theirs")
    assert node.versions({"pip": "pyproject.toml"}) == {"large": "1.0"} and web.asked == []


def test_the_baked_environment_is_never_pruned_for_its_age(node, web):
    prefix = bake(node, web, {"pip": ["large"]})
    other = Path(node.build({"pip": ["small"]}).python).parents[1]
    for each in (prefix, other):
        os.utime(each / "gpupool.json", (1, 1))
    node.environments.prune(before=2)
    assert prefix.exists() and not other.exists()
