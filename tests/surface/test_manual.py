"""Every example of the manual runs, its commands and messages are the product's, and its links lead somewhere.

Bringing a stack up is what takes time. So most pages share the one that docs/start.md brings up, as a reader's do.
"""

import importlib.metadata
import re

import click
import pytest

import gpupool as gp
from gpupool.cli import app
from tests.provision import REPOSITORY
from tests.support.commands import gpupool, run
from tests.support.manual import EXAMPLES, PAGES, anchors_of, follow, prose_of, wording_not_in_the_source

SHARING_A_STACK = ("start", "jobs", "training", "debugging", "health", "ssh", "errors", "porting", "data")
WITH_A_PROJECT_EACH = ("README", "stacks", "aws", "gcp", "cost", "images", "baking", "doctor", "pulumi")


def kind_of(example):
    """Which test has an example. None means that no test does."""
    page, language = example.page, example.language
    if page == "day" and language in ("python", "console"):
        return "tests/day/test_walk_through.py"
    if (page, language) in [("aws", "json"), ("gcp", "text")]:
        return "tests/support/clouds.py"
    if (page, language) == ("porting", "text"):
        return "tests/surface/test_porting.py"
    if language == "text":
        return {"errors": "message", "health": "message", "ssh": "ssh settings"}.get(page)
    if (page, language) == ("README", "sh"):
        return "set-up"
    if language == "yaml" and not example.file:
        return "definition"
    if language in ("python", "sh", "console", "yaml") and page in SHARING_A_STACK + WITH_A_PROJECT_EACH:
        return "step"
    return None


def of_kind(kind, page=None):
    return [example for example in EXAMPLES if kind_of(example) == kind and page in (None, example.page)]


def assert_no_node_is_left(project):
    assert not list(project.parent.glob("home/nodes/*"))


@pytest.mark.long
def test_the_first_page_and_those_that_use_its_stack(project):
    *opening, taking_down = of_kind("step", "start")
    later = [example for page in SHARING_A_STACK[1:] for example in of_kind("step", page)]
    for example in [*opening, *later, taking_down]:
        print("Following", example)
        follow(example)
    assert_no_node_is_left(project)


@pytest.mark.parametrize("page", WITH_A_PROJECT_EACH)
def test_a_page_that_stands_alone(project, page):
    # The README's program is for an empty folder, and the page on stacks runs `init` itself.
    if page not in ("README", "stacks"):
        gpupool("init")
    assert of_kind("step", page)
    for example in of_kind("step", page):
        follow(example)
    assert_no_node_is_left(project)


@pytest.mark.parametrize("example", of_kind("definition"), ids=str)
def test_a_definition_can_be_planned(project, example):
    follow(example)


@pytest.mark.parametrize("example", of_kind("message"), ids=str)
def test_a_quoted_message_stands_in_the_source(example):
    assert wording_not_in_the_source(example.text) == []


def test_a_message_that_the_product_lacks_is_noticed():
    assert wording_not_in_the_source("The stack <stack> has gone fishing.") == ["has gone fishing"]


@pytest.mark.parametrize("example", of_kind("ssh settings"), ids=str)
def test_ssh_takes_the_settings(project, example):
    (project / "config").write_text(example.text)
    assert "controlmaster auto" in run("ssh", "-G", "-F", "config", example.text.split()[1]).stdout


@pytest.mark.parametrize("example", of_kind("set-up"), ids=str)
def test_the_readmes_targets_and_extras_exist(example):
    """These commands made the environment in which this runs, and tests/stacks/test_install.py installs the package."""
    extras = importlib.metadata.metadata("gpupool").get_all("Provides-Extra")
    targets = re.findall(r"(?m)^([\w-]+):", (REPOSITORY / "Makefile").read_text())
    known = [f"pip install '.[{extra}]'" for extra in extras] + [f"make {target}" for target in targets]
    for line in example.text.splitlines():
        assert line.partition("#")[0].strip() in known


def test_the_readmes_line_for_a_cloud_can_be_planned(project):
    (line,) = re.findall(r"`pool = (gp.PoolSpec[^`]*)`", prose_of(PAGES[0]))
    assert gp.Stack("first", gp.ClusterSpec(pools={"train": eval(line)})).plan(offline=True).usd_per_hour


def test_no_example_escapes():
    # The indented blocks of these two are diagrams and the commands of benchmarks.
    pages = [page for page in PAGES if page.stem not in ("architecture", "performance")]
    assert [str(example) for example in EXAMPLES if not kind_of(example)] == []
    for page in pages:
        assert not re.findall(r"(?m)```.*|~~~.*|(?<=\n\n)    \S.*", prose_of(page)), (
            f"{page.name} has an untested block"
        )
    for example in EXAMPLES:
        if example.file and example.language == "python":
            commands = [each.text for each in EXAMPLES if each.page == example.page and each.language == "console"]
            assert any(example.file.name in text for text in commands), f"Nothing runs {example}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_commands_in_the_text_exist_with_their_flags(page):
    for line in re.findall(r"`gpupool ([a-z][^`]*)`", prose_of(page)):
        words = line.partition(" -- ")[0].split()
        command = app
        while words and isinstance(command, click.Group):
            command = command.get_command(click.Context(command), words.pop(0))
            assert command, line
        flags = {flag for each in command.params for flag in [*each.opts, *each.secondary_opts]}
        assert command.name == "pulumi" or {word for word in words if word.startswith("--")} <= flags, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme = (REPOSITORY / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"]({page.relative_to(REPOSITORY)})" not in readme] == []
