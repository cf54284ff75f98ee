"""What uv really installs from an image or a mirror, out of small indexes on loopback."""

import base64
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import gpupool as gp
from gpupool.protocol.failures import Refused
from gpupool.runner.packing import recipes
from gpupool.runner.packing.mirror import read_mirror
from gpupool.runner.packing.packages import local_packages, site_stamps
from tests.support.commands import run
from tests.support.containers import serving
from tests.support.packages import (
    Builder,
    caller_with,
    forget_index_settings,
    sdist,
    sha256,
    source_files,
    wheel,
    write_files,
)

V100 = {"devices": [0], "capability": 7.0, "driver": 580}
PROJECT = '[project]\nname = "mine"\nversion = "1.0"\nrequires-python = ">=3.10"\ndependencies = {}\n'


@pytest.fixture
def web(project, monkeypatch):
    """A server whose `public` index stands for PyPI. Any other address leads to a proxy that is not there."""
    forget_index_settings(monkeypatch)
    folder = project.parent / "web"
    wheel(folder / "public" / "common", "common", "1.0")
    wheel(folder / "public" / "common", "common", "2.0")
    settings = {"UV_CACHE_DIR": project.parent / "cache", "UV_HTTP_RETRIES": 0, "HOME": project.parent / "me"}
    settings |= {"https_proxy": "http://127.0.0.1:9", "no_proxy": "127.0.0.1"}
    with serving(folder) as (url, _):
        for name, value in {**settings, "PIP_INDEX_URL": f"{url}/public"}.items():
            monkeypatch.setenv(name, str(value))
        yield SimpleNamespace(url=url, folder=folder, public=folder / "public", private=folder / "private")


@pytest.fixture
def node(project, web):
    return Builder(project.parent / "a node")


def lock(web, *arguments):
    run("uv", *arguments, "--default-index", f"{web.url}/public", "--python", sys.executable)


def test_constraints_hold_and_install_nothing(node, project):
    write_files(project, {"requirements.txt": "-c limits.txt\ncommon\n", "limits.txt": "common<2\nabsent==1\n"})
    assert node.versions({"pip": "requirements.txt"}) == {"common": "1.0"}


def test_a_wrong_hash_fails_the_build(node):
    with pytest.raises(Refused, match="(?i)hash mismatch"):
        node.build({"pip": [f"common==1.0 --hash=sha256:{'0' * 64}"]})


def test_a_file_of_hashes_lets_in_no_package_without_one(node, web):
    needy = wheel(web.public / "needy", "needy", needs=["common"])
    with pytest.raises(Refused, match="(?i)hash.*common"):
        node.build({"pip": [f"needy==1.0 --hash={sha256(needy)}"]})


def test_pre_takes_a_prerelease(node, web):
    wheel(web.public / "common", "common", "3.0a1")
    assert node.versions({"pip": ["--pre", "common"]}) == {"common": "3.0a1"}


def test_prefer_binary_takes_an_older_wheel_and_builds_what_has_none(node, web):
    sdist(web.public / "common", "common", "3.0")
    sdist(web.public / "plain", "plain")
    assert node.versions({"pip": ["--prefer-binary", "common", "plain"]}) == {"common": "2.0", "plain": "1.0"}


def test_local_wheels_folders_and_repositories_are_installed(node, project):
    wheel(project / "dist", "linked")
    wheel(project.parent / "elsewhere", "outside")
    write_files(project / "libs" / "inner", source_files("inner"))
    write_files(repository := project.parent / "repository", source_files("tool"))
    run("sh", "-c", "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm a", cwd=repository)
    lines = ["-f dist", "linked", "../elsewhere/outside-1.0-py3-none-any.whl", "./libs/inner"]
    lines.append(f"-e git+{repository.as_uri()}#egg=tool")
    write_files(project, {"requirements.txt": "\n".join(lines), ".gitignore": "dist\n"})
    assert node.versions({"pip": "requirements.txt"}).keys() == {"linked", "outside", "inner", "tool"}


def test_an_editable_project_is_built_once_and_imported_from_each_jobs_code(node, project):
    generates = "pathlib.Path('src/mine/built.py').write_text('WORD = 1')"
    write_files(project, {**source_files("mine", needs=["common"], before=generates), "reqs/dev.txt": "-e .\n"})
    first = node.build({"pip": "reqs/dev.txt"})
    write_files(project, {"src/mine/__init__.py": "VERSION = 'edited'"})
    assert node.build({"pip": "reqs/dev.txt"}) == first
    write_files(code := project.parent / "code", {"project/src/mine/__init__.py": "VERSION = 'edited'"})
    look = "import common, mine.built; print(mine.VERSION, mine.built.WORD)"
    assert run(first.python, "-c", look, env={"GPUPOOL_CODE_DIR": str(code)}).stdout == "edited 1\n"


def test_an_editable_project_is_built_again_when_its_dependencies_change(node, project):
    write_files(project, source_files("mine", project=PROJECT.format([])))
    assert node.versions({"pip": ["-e ."]}) == {"mine": "1.0"}
    write_files(project, source_files("mine", needs=["common"], project=PROJECT.format(["common"])))
    assert node.versions({"pip": ["-e ."]}) == {"mine": "1.0", "common": "2.0"}


def test_a_pyproject_is_installed_with_its_own_sources(node, web, project, monkeypatch):
    wheel(web.private / "inhouse", "inhouse")
    sources = f'[tool.uv.sources]\ninhouse.index = "own"\n[[tool.uv.index]]\nname = "own"\nurl = "{web.url}/private"\n'
    (project / "pyproject.toml").write_text(PROJECT.format(["inhouse", "common<2"]) + sources + "explicit = true\n")
    monkeypatch.delenv("UV_NO_CONFIG")
    assert node.versions({"pip": "pyproject.toml"}) == {"inhouse": "1.0", "common": "1.0"}


@pytest.mark.parametrize("name", ["uv.lock", "pylock.toml"])
def test_a_lock_file_is_installed_as_locked(node, web, project, name):
    write_files(project, source_files("mine", needs=["common"], project=PROJECT.format(["common"])))
    lock(web, "export", "--output-file", "pylock.toml")
    wheel(web.public / "common", "common", "3.0")
    assert node.versions({"pip": name}) == {"mine": "1.0", "common": "2.0"}


@pytest.mark.parametrize("way", ["listed", "needed", "folder", "uv.lock", "pylock.toml"])
def test_a_package_that_imports_another_while_it_builds_is_installed(node, web, project, monkeypatch, way):
    imports = "import common; assert common.VERSION == '1.0'"
    sdist(web.public / "kernel", "kernel", before=imports)
    wheel(web.public / "model", "model", needs=["kernel"])
    write_files(project / "kernel", source_files("kernel", before=imports))
    pip = {"listed": ["kernel"], "needed": ["model"], "folder": ["./kernel"]}.get(way)
    if pip is None:
        metadata = '[[tool.uv.dependency-metadata]]\nname = "kernel"\n'
        (project / "pyproject.toml").write_text(PROJECT.format(["kernel", "common<2"]) + metadata)
        monkeypatch.delenv("UV_NO_CONFIG")
        lock(web, "export", "--output-file", "pylock.toml")
    assert "kernel" in node.versions({"pip": [*pip, "common<2"] if pip else way})


def test_packages_that_import_each_other_in_a_chain_are_built_in_order(node, web, project):
    sdist(web.public / "kernel", "kernel", before="import common")
    write_files(project, source_files("mine", before="import kernel", project=PROJECT.format([])))
    assert node.versions({"pip": ["-e .", "kernel", "common"]}).keys() == {"mine", "kernel", "common"}


def test_a_build_that_lacks_an_import_says_to_list_it(node, web):
    sdist(web.public / "kernel", "kernel", before="import common")
    with pytest.raises(Refused, match="imports common while it builds. List"):
        node.build({"pip": ["kernel"]})


def test_a_mirror_has_each_package_from_where_it_came(node, web, project, monkeypatch):
    compiled = wheel(project.parent / "downloads", "compiled", files={"compiled.py": "", "libcompiled.so": ""})
    wheel(web.folder / "releases", "released")
    wheel(web.folder / "releases", "signed")
    wheel(web.public / "common", "common", "2.0+ours")
    wheel(web.public / "common", "common", "2.0+theirs")
    sdist(web.public / "kernel", "kernel", before="import compiled")
    urls = [f"{web.url}/releases/{name}-1.0-py3-none-any.whl" for name in ("released", "signed")]
    first = ["-i", f"{web.url}/public", compiled, urls[0], f"{urls[1]}?token=hunter2", "common==2.0+ours"]
    caller_with(
        project.parent / "caller", monkeypatch, first, [*first[:2], "--no-cache", "--no-build-isolation", "kernel"]
    )
    others = dict.fromkeys(["compiled", "released", "signed", "kernel"], "1.0")
    assert node.versions(None) == {"common": "2.0+ours", **others}
    assert "hunter2" not in json.dumps(node.recipe(None))


def test_a_compiled_package_whose_wheel_is_gone_travels_as_files(web, project, monkeypatch):
    compiled = wheel(project.parent / "downloads", "compiled", files={"compiled.so": ""})
    site = caller_with(project.parent / "caller", monkeypatch, [compiled])
    compiled.unlink()
    assert site / "compiled.so" in local_packages(site_stamps(), False)
    assert read_mirror(site_stamps()).requirements == []


def test_a_local_packages_command_is_in_the_mirror(node, project, monkeypatch):
    points = "[console_scripts]\ngreet = tool:main\n"
    files = {"tool.py": "def main(): print('hello')", "tool-1.0.dist-info/entry_points.txt": points}
    site = caller_with(project.parent / "caller", monkeypatch, [wheel(project / "dist", "tool", files=files)])
    assert run("greet", env={**node.build(None).variables, "PYTHONPATH": str(site)}).stdout == "hello\n"


@pytest.mark.parametrize("way", ["pip.conf", "uv.toml", "PIP_FIND_LINKS", "UV_FIND_LINKS"])
def test_the_callers_index_settings_reach_a_node_that_has_none(node, web, project, monkeypatch, way):
    wheel(web.private / "inhouse", "inhouse")
    (project / "pip.conf").write_bytes(f"\ufeff[install]\r\nextra_index_url =\r\n  {web.url}/private\r\n".encode())
    (project / "uv.toml").write_text(f'[[index]]\nurl = "{web.url}/private"\n')
    with monkeypatch.context() as caller:
        if way == "uv.toml":
            caller.delenv("UV_NO_CONFIG")
        elif way == "pip.conf":
            caller.setenv("PIP_CONFIG_FILE", str(project / "pip.conf"))
        else:
            caller.setenv(way, str(web.private / "inhouse"))
        recipe = node.recipe({"pip": ["inhouse"]})
        assert recipes.build_secrets(recipe) == {}
    assert Path(node.prepare(recipe, {}).site[0], "inhouse.py").exists()


def test_a_mirror_finds_each_version_on_the_index_that_has_it(node, web, project, monkeypatch):
    wheel(web.private / "common", "common", "0.5")
    caller_with(project.parent / "caller", monkeypatch, ["-i", f"{web.url}/public", "common"])
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{web.url}/private")
    assert node.versions(None) == {"common": "2.0"}


def test_a_nodes_own_pip_conf_counts(node, web, project, monkeypatch):
    wheel(web.private / "inhouse", "inhouse")
    recipe = node.recipe({"pip": ["inhouse"]})
    settings = f"[install]\nextra-index-url =\nfind-links = /absent {web.url}/private/inhouse/\n"
    write_files(Path.home(), {".pip/pip.conf": settings})
    monkeypatch.delenv("PIP_CONFIG_FILE")
    assert Path(node.prepare(recipe, {}).site[0], "inhouse.py").exists()


@pytest.mark.parametrize("variable", ["UV_NO_INDEX", "PIP_NO_INDEX"])
def test_no_index_keeps_a_build_off_the_index(node, monkeypatch, variable):
    with monkeypatch.context() as caller:
        caller.setenv(variable, "1")
        recipe = node.recipe({"pip": ["common"]})
    with pytest.raises(Refused, match="index lookups were disabled"):
        node.prepare(recipe, {})


def test_a_files_own_index_goes_before_the_callers(node, web):
    wheel(web.private / "common", "common", "0.5")
    assert node.versions({"pip": [f"-i {web.url}/private", "common"]}) == {"common": "0.5"}


def test_the_first_index_keeps_a_name_and_the_error_says_what_lifts_that(node, web):
    wheel(web.private / "common", "common", "0.5")
    pip = [f"--extra-index-url {web.url}/private", "common==2.0"]
    with pytest.raises(Refused, match="add the line `--index-strategy unsafe-best-match`"):
        node.build({"pip": pip})
    assert node.versions({"pip": [*pip, "--index-strategy unsafe-best-match"]}) == {"common": "2.0"}


@pytest.mark.parametrize("url", ["https://me:hunter2@a.example/simple", "https://a.example/hunter2Hunter2xyz/simple"])
def test_an_index_with_a_credential_is_a_secret_and_not_in_the_recipe(node, monkeypatch, url):
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", url)
    recipe = node.recipe({"pip": ["common"]})
    assert "hunter2" not in json.dumps(recipe) and recipes.build_secrets(recipe) == {"UV_EXTRA_INDEX_URL": url}


@pytest.mark.parametrize("named_by", ["PIP_INDEX_URL", "--index-url"])
def test_a_login_in_the_callers_netrc_reaches_the_build(node, web, project, monkeypatch, named_by):
    (project.parent / "netrc").write_text("machine 127.0.0.1 login me password a/b\n")
    with serving(web.public, "Basic " + base64.b64encode(b"me:a/b").decode()) as (url, _):
        with monkeypatch.context() as caller:
            caller.setenv("NETRC", str(project.parent / "netrc"))
            pip = ["common"]
            if named_by == "--index-url":
                pip.append(f"--index-url {url}")
            else:
                caller.setenv(named_by, url)
            recipe = node.recipe({"pip": pip})
            secrets = recipes.build_secrets(recipe)
        assert Path(node.prepare(recipe, secrets).site[0], "common.py").exists()


def test_with_its_credentials_lost_a_job_gets_only_an_environment_that_is_built(node):
    recipe = node.recipe({"pip": ["common"]})
    with pytest.raises(Refused, match="credentials .* were lost.* Submit the job again"):
        node.prepare(recipe, None)
    built = node.prepare(recipe, {})
    assert node.prepare(recipe, None) == built


def test_torch_comes_from_the_usual_index_when_pytorchs_fails(node, web):
    wheel(web.public / "torch", "torch", "2.10.0", files={"torch/version.py": "cuda: Optional[str] = '12.8'"})
    assert node.versions({"pip": ["torch"]}, V100) == {"torch": "2.10.0"}
    assert "PyTorch's cu126 index did not serve these requirements. Trying the usual index." in node.said


def test_a_torch_that_the_card_cannot_run_is_refused_however_it_came(node, web):
    wheel(web.public / "torch", "torch", "2.13.0", files={"torch/version.py": "cuda: Optional[str] = '13.0'"})
    with pytest.raises(Refused, match="built for CUDA 13, and its card or driver runs CUDA 12"):
        node.build({"pip": ["torch"]}, V100)


def test_a_recipe_stored_by_the_first_release_builds(node, web):
    requirements = [f"-i {web.url}/public", "--pre", "common<2"]
    recipe = {"kind": "pip", "requirements": requirements, "python": recipes.PYTHON, "torch_build": "cpu"}
    assert Path(node.prepare(recipe, {}).site[0], "common-1.0.dist-info").exists()


def test_an_image_whose_local_package_is_gone_says_so(node, project):
    image = gp.ImageSpec(pip=[str(built := wheel(project / "dist", "tool"))])
    built.unlink()
    with pytest.raises(gp.SpecError, match="tool-1.0-py3-none-any.whl, which is not on this machine"):
        node.recipe(image)
