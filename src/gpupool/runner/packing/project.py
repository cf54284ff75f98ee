"""Lists the project's files that travel. In a repository git decides, and elsewhere the .gitignore files do."""

from __future__ import annotations

import fnmatch
import functools
import logging
import os
import re
import shutil
import stat
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from gpupool.errors import SpecError
from gpupool.util import forks
from gpupool.util.home import home
from gpupool.util.terminal import say_once

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

log = logging.getLogger(__name__)

RUNS = "gpupool_runs"
MARKERS = ("Pulumi.yaml", "pyproject.toml", "setup.py", ".git")
_CACHES = (".git", "__pycache__", ".ipynb_checkpoints", ".mypy_cache", ".ruff_cache", ".pytest_cache", "node_modules")
_PRIVATE = (".env", ".env.*", RUNS)
_IS_PRIVATE = re.compile("|".join(map(fnmatch.translate, _PRIVATE)))

Files = dict[str, os.stat_result]
"""Regular files, by their names below some folder."""
Rules = tuple[tuple[str, str], ...]
"""Each .gitignore on the way to a folder: where it lies, and its text."""


def project_root() -> Path:
    """Return the nearest folder above the working one that looks like a project, short of the home folder."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        if folder in (Path.home(), Path(folder.anchor)):
            break
        if any((folder / marker).exists() for marker in MARKERS):
            return folder
    return here


def project_files(root: Path) -> Files:
    """Return the files below `root` that travel with a job."""
    if is_in_repository(root):
        return dict(_listed_by_git(str(root), ""))
    return folder_files(root)


def folder_files(folder: Path) -> Files:
    """List a folder without git: all but caches, environments, private files and what a .gitignore in it names."""
    return dict(_walk(str(folder), "", (), str(home())))


def included_files(root: Path, pattern: str) -> Files:
    """Return the files that a path or a pattern below `root` names, ignored or not."""
    fixed = re.split(r"[*?[]", pattern)[0]
    start = pattern if (root / pattern).exists() else fixed.rpartition("/")[0]
    found = {start: os.stat(root / start)} if (root / start).is_file() else {}
    entered = set()
    for folder, folders, names in os.walk(root / start, followlinks=True):
        # Links can lead round in a circle.
        entered.add(os.path.realpath(folder))
        paths = {name: os.path.join(folder, name) for name in folders if name not in _CACHES}
        folders[:] = [
            name for name, path in paths.items() if os.path.realpath(path) not in entered and not _is_environment(path)
        ]
        for path in filter(os.path.isfile, (os.path.join(folder, name) for name in names)):
            name = os.path.relpath(path, root)
            if start == pattern or fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}/*"):
                found[name] = os.stat(path)
    return found


def left_out(root: Path, sent: Files) -> Iterator[str]:
    """Yield the outermost files and folders of the project that do not travel, but for those that never would."""
    folders = {""}
    for name in sent:
        parent = name.rpartition("/")[0]
        while parent not in folders:
            folders.add(parent)
            parent = parent.rpartition("/")[0]
    for folder in folders:
        for entry in _entries(os.path.join(root, folder)):
            name = f"{folder}/{entry.name}".lstrip("/")
            expected = entry.name in _CACHES or _IS_PRIVATE.match(entry.name) or entry.path == str(home())
            if name not in sent and name not in folders and not expected and not _is_environment(entry.path):
                yield entry.path


def _is_environment(path: str) -> bool:
    return os.path.exists(f"{path}/pyvenv.cfg") or os.path.isdir(f"{path}/conda-meta")


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as listed:
            return list(listed)
    except PermissionError:
        log.info("Leaving out %s, which may not be read", folder)
        return []


def git(folder: str | Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    """Run git in a folder, whatever its exit code."""
    # Inside a git hook these point at one repository, whatever the folder.
    env = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE")}
    with forks.NO_FORK:
        return subprocess.run(["git", *arguments], cwd=folder, env=env, capture_output=True, check=False)


def is_in_repository(root: Path) -> bool:
    """Whether git decides about the project's files.

    A repository around the project counts, unless it ignores the whole project, as one of a home's dot files does.
    """
    folders = (root, *root.parents)
    top = next((each for each in folders if (each / ".git").is_file() or (each / ".git" / "objects").is_dir()), None)
    if top is None:
        return False
    if not shutil.which("git"):
        say_once("There is no git on PATH, so only .gitignore files decide which of the project's files are sent.")
        return False
    return top == root or git(root, "check-ignore", "--quiet", "--no-index", ".").returncode != 0


def _listed_by_git(folder: str, prefix: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yield tracked files, and untracked ones that are not ignored. A submodule or a clone decides for itself."""
    # Naming the usual environments spares git a walk through them.
    environments = [entry.name for entry in _entries(folder) if entry.is_dir() and _is_environment(entry.path)]
    excluded = [*_CACHES, *_PRIVATE, *("/" + re.sub(r"(\W)", r"\\\1", name) for name in environments)]
    options = ["-z", "-t", "--cached", "--others", "--exclude-standard", *(f"--exclude={each}" for each in excluded)]
    done = git(folder, "ls-files", *options)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        raise SpecError(f"git cannot list the files in {folder}. Mend what it names:\n{said}")
    own_home = str(home())

    @functools.cache
    def is_not_the_users(inner: str) -> bool:
        path = f"{folder}/{inner}"
        return bool(inner) and (path == own_home or _is_environment(path) or is_not_the_users(inner.rpartition("/")[0]))

    for row in os.fsdecode(done.stdout).split("\0")[:-1]:
        untracked = row[0] == "?"
        name = row[2:].rstrip("/")
        path = f"{folder}/{name}"
        if untracked and is_not_the_users(name.rpartition("/")[0]):
            continue
        try:
            status = os.stat(path)
        except FileNotFoundError:
            continue  # deleted and not yet committed, or a broken link
        except OSError as error:
            log.info("Leaving out %s: %s", path, error.strerror)
            continue
        if stat.S_ISREG(status.st_mode):
            yield prefix + name, status
        elif os.path.exists(f"{path}/.git") and not os.path.islink(path):
            yield from _listed_by_git(path, f"{prefix}{name}/")


@functools.lru_cache(256)
def _compiled(text: str) -> GitIgnoreSpec:
    from pathspec import GitIgnoreSpec

    lines = []
    for line in text.splitlines():
        try:
            GitIgnoreSpec.from_lines([line])
            lines.append(line)
        except ValueError:
            log.debug("Skipping the broken .gitignore pattern %r, as git does", line)
    return GitIgnoreSpec.from_lines(lines)


@functools.lru_cache(1 << 18)
def _ignored(name: str, rules: Rules) -> bool:
    for base, text in reversed(rules):
        verdict = _compiled(text).check_file(name[len(base) :]).include
        if verdict is not None:
            return bool(verdict)
    return False


def _walk(folder: str, prefix: str, rules: Rules, own_home: str) -> Iterator[tuple[str, os.stat_result]]:
    entries = _entries(folder)
    if any(entry.name == ".gitignore" and entry.is_file() for entry in entries):
        rules = (*rules, (prefix, Path(folder, ".gitignore").read_text("utf-8-sig", "replace")))
    for entry in entries:
        is_folder = entry.is_dir(follow_symlinks=False)
        name = f"{prefix}{entry.name}/" if is_folder else prefix + entry.name
        if entry.name in _CACHES or _IS_PRIVATE.match(entry.name) or (rules and _ignored(name, rules)):
            continue
        if entry.is_file():
            yield name, entry.stat()
        elif is_folder and _is_clone(entry.path):
            yield from _listed_by_git(entry.path, name)
        elif is_folder and entry.path != own_home and not _is_environment(entry.path):
            yield from _walk(entry.path, name, rules, own_home)


def _is_clone(folder: str) -> bool:
    return os.path.isdir(f"{folder}/.git/objects") and bool(shutil.which("git"))
