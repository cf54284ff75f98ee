"""The porting page's own SkyPilot and dstack files, given to the `gpupool` command."""

import ast
import re
import shlex

import pytest

from tests.provision import REPOSITORY
from tests.support.commands import gpupool

PAGE = (REPOSITORY / "docs" / "porting.md").read_text()
SECTIONS = {
    heading.lower().replace(" ", "-"): text for heading, text in re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", PAGE)
}
FILES = {"skypilot": "task.yaml", "dstack": ".dstack.yml"}


def write_their_file(project, tool):
    (project / FILES[tool]).write_text(re.findall(r"(?ms)^```text\n(.*?)^```", SECTIONS[tool])[0])
    return FILES[tool]


@pytest.mark.parametrize(
    ("tool", "command"),
    [
        ("skypilot", "up FILE --yes"),
        ("dstack", "up FILE --yes"),
        ("skypilot", "plan FILE"),
        ("dstack", "plan FILE --offline --local"),
        ("skypilot", "image render FILE"),
        ("dstack", "run lab.yaml --dry-run --image FILE -- train.py"),
        ("skypilot", "run FILE"),
        ("dstack", "run lab.yaml -- FILE"),
        ("skypilot", "run FILE --dry-run -- train.py"),
    ],
)
def test_their_file_gets_one_error_that_leads_to_its_section(project, tool, command):
    name = write_their_file(project, tool)
    (project / "lab.yaml").write_text("pools: {main: {gpus_per_node: 1}}")
    (project / "train.py").touch()
    done = gpupool(*command.replace("FILE", name).split(), code=2)
    (line,) = done.stderr.splitlines()
    assert f"{name}: is a {tool} task, which gpupool does not read" in line.lower()
    page, anchor = re.findall(r"See (\S+)#(\S+)\.$", line)[0]
    assert (REPOSITORY / page).read_text() == PAGE and anchor == tool and anchor in SECTIONS
    assert not done.stdout and not list(project.parent.glob("home/nodes/*"))


def test_a_slip_in_a_definition_keeps_its_suggestion(project):
    (project / "lab.yaml").write_text("pool:\n  main: {}\nvolumes: {corpus: auto}")
    assert "lab.yaml:1: pool: unknown key. Did you mean pools?" in gpupool("plan", "lab.yaml", code=2).stderr


def test_the_pages_links_to_its_own_sections_lead_somewhere():
    anchors = set(re.findall(r"\]\(#([^)]+)\)", PAGE))
    assert anchors == set(SECTIONS)


@pytest.mark.parametrize("tool", [tool for tool, text in SECTIONS.items() if "```text" in text and tool not in FILES])
def test_the_other_tools_program_is_well_formed(tool):
    """The other tools are not installed, so this is all that can be checked. torchrun is, and reads its own line."""
    (program,) = re.findall(r"(?ms)^```text\n(.*?)^```", SECTIONS[tool])
    if tool == "torchrun":
        from torch.distributed.run import parse_args

        assert parse_args(shlex.split(program, comments=True)[1:]).training_script == "train.py"
    else:
        ast.parse(program)
