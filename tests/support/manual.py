"""The manual's pages and fenced examples, and how each kind of example is run."""

import ast
import functools
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import gpupool as gp
from tests.provision import REPOSITORY
from tests.support.commands import run

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted(REPOSITORY.glob("docs/*.md"))]
FENCE = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")


@dataclass(frozen=True)
class Example:
    """One fenced block of a page."""

    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}-{self.line}"

    @property
    def file(self):
        """The file that the reader saves it as, which a comment on its first line names."""
        named = re.match(r"# (\S+\.(?:py|yaml))\n", self.text)
        return named and Path(named[1])


def examples_of(page):
    text = page.read_text()
    return [Example(page.stem, text.count("\n", 0, each.start()) + 1, *each.groups()) for each in FENCE.finditer(text)]


EXAMPLES = [example for page in PAGES for example in examples_of(page)]


def prose_of(page):
    """A page without its fenced blocks."""
    return FENCE.sub("", page.read_text())


def anchors_of(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def follow(example):
    """Do what a reader does with an example, in the working folder."""
    if example.file:
        example.file.parent.mkdir(exist_ok=True)
        example.file.write_text(example.text)
    if example.language == "yaml":
        _check_definition(example.text)
    elif example.language == "console":
        _type_session(example)
    elif example.language == "sh":
        run("sh", "-e", "-c", example.text)
    elif not example.file:
        _run_program(example.text)


def _check_definition(text):
    Path("snippet.yaml").write_text(text)
    if "pools:" in text:
        is_rented = bool(re.search("cloud: (aws|gcp)", text))
        assert bool(gp.Stack("snippet.yaml").plan(offline=True).usd_per_hour) == is_rented
    else:
        assert gp.ImageSpec.load("snippet.yaml").pip


def _run_program(text):
    """Run a program, which must print what a `# prints` comment says."""
    env = dict(os.environ)
    if re.search('cloud="(aws|gcp)"|vm_type=', text):
        env["GPUPOOL_CLOUD"] = "local"
    elif "remote=True" in text:
        env["GPUPOOL_STACK"] = "lab"
    printed = run(sys.executable, "-c", text, env=env).stdout
    for promised in re.findall(r"# prints (.*)", text):
        assert promised in printed.splitlines(), printed


def _type_session(example):
    """Run each `$` line. The lines below it must be whole lines of its output, in order, with `...` for any text."""
    for command, *lines in (each.splitlines() for each in re.split(r"(?m)^\$ ", example.text)[1:]):
        done = subprocess.run(
            command, shell=True, input="", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        said = f"`{command}` gave {done.returncode}:\n{done.stdout}"
        assert done.returncode == 0 or example.page == "errors", said
        shown = iter(done.stdout.splitlines())
        for line in lines:
            pattern = ".*".join(map(re.escape, line.split("...")))
            assert any(re.fullmatch(pattern, each) for each in shown), f"No line is {line!r}. {said}"


@functools.cache
def _strings_of_the_source():
    trees = [ast.parse(path.read_text()) for path in REPOSITORY.glob("src/gpupool/**/*.py")]
    constants = [node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    return "\0".join(value for value in constants if isinstance(value, str))


def wording_not_in_the_source(message):
    """The fixed parts of a quoted message, between `...` and `<names>`, that no string of the product has."""
    parts = [part.strip(" .") for part in re.split(r"\.\.\.|<\w+>|\n", message)]
    return [part for part in parts if part not in _strings_of_the_source()]
