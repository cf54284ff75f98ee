"""A release's own package and programs, as scripts/record_release.py keeps them and as tests bring them back.

`package.tar.xz` is its `src/`. `programs/` has its examples, stacks, images and Pulumi.yaml, the code blocks of its
manual in `blocks/`, and in `names.txt` every name that the manual and those programs take from gpupool.
"""

import io
import lzma
import re
import subprocess
import tarfile
import tempfile
from pathlib import Path

from tests.provision import REPOSITORY

STORED = REPOSITORY / "tests" / "stacks" / "stored"
PACKAGE = "package.tar.xz"
PROJECT = ("examples", "stacks", "images", "Pulumi.yaml")
SUFFIXES = {"python": ".py", "sh": ".sh", "yaml": ".yaml"}


def record_package(commit, sample):
    """Keep the package as it was at `commit`."""
    sample.write_bytes(lzma.compress(_git_archive(commit, "src")))


def record_programs(commit, sample):
    """Keep what `commit` showed its users."""
    _extract(_git_archive(commit, *PROJECT), sample)
    with tempfile.TemporaryDirectory() as folder:
        _extract(_git_archive(commit, "README.md", "docs"), folder)
        pages = {page.stem: page.read_text() for page in Path(folder).rglob("*.md")}
    # That page is about the inside, of which nothing is promised.
    del pages["architecture"]
    (sample / "blocks").mkdir()
    for page, text in pages.items():
        blocks = re.findall(r"(?ms)^```(python|sh|yaml)\n(.*?)^```", text)
        for number, (language, code) in enumerate(blocks, 1):
            if not code.startswith(("make", "pip install")):
                (sample / "blocks" / f"{page}-{number}{SUFFIXES[language]}").write_text(code)
    texts = [*pages.values(), *(path.read_text() for path in sample.rglob("*.py"))]
    (sample / "names.txt").write_text("".join(f"{name}\n" for name in sorted(names_in("\n".join(texts)))))


def names_in(text):
    """The dotted names that `text` takes from gpupool, as in `gp.Stack` or `from gpupool.pytorch import Runtime`."""
    names = {f"gpupool{rest}" for rest in re.findall(r"(?<![\w./-])(?:gp|gpupool)((?:\.[A-Za-z_]\w*)+)", text)}
    for module, imported in re.findall(r"from (gpupool[\w.]*) import (\w+(?:, \w+)*)", text):
        names.update(f"{module}.{name}" for name in imported.split(", "))
    return names


def unpack_package(release, folder):
    """Unpack a release's package, and return the folder to put on PYTHONPATH."""
    _extract((STORED / release / PACKAGE).read_bytes(), folder)
    return folder / "src"


def recorded(*patterns):
    """The paths that match in every release's `programs/`."""
    found = [path for pattern in patterns for path in sorted(STORED.glob(f"*/programs/{pattern}"))]
    assert found, f"No release has {patterns}"
    return found


def shown_names(need_torch):
    """The names that any release showed: those that need torch, or the rest."""
    names = {name for path in recorded("names.txt") for name in path.read_text().split()}
    return sorted(name for name in names if name.startswith("gpupool.pytorch") == need_torch)


def label(path):
    """A test's id for a recorded path, such as `57815ad-examples-hello.py`."""
    release, _, *rest = path.relative_to(STORED).parts
    return "-".join([release, *rest])


def programs_of(path):
    """The `programs/` folder that a recorded path lies in."""
    return STORED / path.relative_to(STORED).parts[0] / "programs"


def is_unchanged(path):
    """Whether the repository has a recorded file, or each file of a recorded folder, byte for byte."""
    if path.is_dir():
        return all(is_unchanged(each) for each in path.iterdir() if each.name != "__pycache__")
    today = REPOSITORY / path.relative_to(programs_of(path))
    return today.is_file() and today.read_bytes() == path.read_bytes()


def _git_archive(commit, *paths):
    return subprocess.run(["git", "archive", commit, *paths], cwd=REPOSITORY, stdout=subprocess.PIPE, check=True).stdout


def _extract(archive, folder):
    with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
        # Early patch releases of Python 3.10 and 3.11 have no filters, and later ones warn unless one is chosen.
        opened.extraction_filter = getattr(tarfile, "data_filter", None)
        opened.extractall(folder)
