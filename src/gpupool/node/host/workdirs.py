"""The folders that jobs run in: private copies of a snapshot, kept and brought up to date for the next job."""

from __future__ import annotations

import contextlib
import filecmp
import os
import posixpath
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from gpupool.node.host.inotify import WriteWatcher
from gpupool.node.storage.snapshots import SnapshotStore
from gpupool.protocol.failures import FailureKind, Refused
from gpupool.protocol.job_folder import other_name
from gpupool.protocol.tree import Tree, apply_layout, scan
from gpupool.util.files import Signature, inside, listing, signature

MOST_SPARE = 16
WATCH_SECONDS = 60
BYTECODE = "__pycache__"
_ENVIRONMENT_PARTS = ("bin/", "include/", "lib/", "lib64/", "share/", "etc/", "pyvenv.cfg", "CACHEDIR.TAG")


def _with_parents(folders: Iterable[str]) -> set[str]:
    found = {""}
    for folder in folders:
        while folder not in found:
            found.add(folder)
            folder = posixpath.dirname(folder)
    return found


def _in_output(name: str) -> str:
    """The name that a file has in the output folder: with no first level, which tells the project from other code."""
    return name.partition("/")[2] or name


class Workdir:
    """One copy of a project, which one job at a time runs in."""

    def __init__(self, path: Path, project: str) -> None:
        self.path = path
        self.project = project
        self.watcher = WriteWatcher()
        self.used = 0.0
        self._holds: tuple[str, str] | None = None
        self._files: dict[str, tuple[str, Signature]] = {}
        self._folders: set[str] = set()

    def update(self, store: SnapshotStore, snapshot: str, cwd: str) -> None:
        """Make it hold a snapshot, changing only the files that differ."""
        if self._holds == (snapshot, cwd) and self.watcher.is_set:
            return
        wanted = store.manifest(snapshot)
        folders = _with_parents([posixpath.normpath(cwd), *{name.rpartition("/")[0] for name in wanted}])
        for name in [name for name, (entry, _) in self._files.items() if wanted.get(name) != entry]:
            (self.path / name).unlink(missing_ok=True)
            self._forget(name)
        for folder in self._folders - folders:
            shutil.rmtree(self.path / folder, ignore_errors=True)
        lacking = wanted.keys() - self._files.keys()
        # If no job has written here, only the folders of the changed files need a look.
        is_intact = self._holds and self.watcher.is_set and folders == self._folders
        in_doubt = {posixpath.dirname(name) for name in lacking} if is_intact else folders
        paths = [inside(self.path, folder) for folder in sorted(in_doubt)]
        for path in paths:
            path.mkdir(parents=True, exist_ok=True)
        for name in lacking:
            path = inside(self.path, name)
            shutil.copyfile(store.blobs / wanted[name].rstrip("x"), path)
            if wanted[name].endswith("x"):
                path.chmod(0o755)
            self._files[name] = wanted[name], signature(path.stat())
        self._holds = snapshot, cwd
        self._folders = folders
        self.watcher.set(paths)

    def _forget(self, name: str) -> None:
        self._files.pop(name, None)
        # Bytecode is trusted by size and whole seconds, which a quick edit can leave the same.
        shutil.rmtree((self.path / name).with_name(BYTECODE), ignore_errors=True)

    def _environments(self, names: Iterable[str]) -> tuple[str, ...]:
        """What the names of a virtual or conda environment's files start with."""
        starts: set[str] = set()
        for name in names:
            folder, _, file = name.rpartition("/")
            if folder.endswith("/conda-meta"):
                folder = posixpath.dirname(folder)
            elif file != "pyvenv.cfg":
                continue
            # One that was made in a folder of the project shares it with the job's results.
            parts = _ENVIRONMENT_PARTS if folder in self._folders else ("",)
            starts.update(f"{folder}/{part}" for part in parts)
        return tuple(starts)

    def sweep(self, output: Path, earlier: dict[str, Signature]) -> list[str]:
        """Move what a job wrote to `output`, and remove all else that it left. Returns remarks for its log.

        It may replace the files that `output` had `earlier`, before the job began.
        """
        if not self.watcher.saw_write():
            return []
        self._holds = None
        tree = scan(self.path)
        found = tree.files
        written = [name for name, signed in found.items() if self._files.get(name, ("", None))[1] != signed]
        environments = self._environments(written)

        def is_result(name: str) -> bool:
            return not f"{name}/".startswith(environments) and f"{BYTECODE}/" not in f"{name}/"

        remarks = [
            f"{_in_output(name)} is not saved: it {why}." for name, why in tree.missing.items() if is_result(name)
        ]
        # Links go first, while what they point to is still here.
        for name in sorted(filter(is_result, written), key=lambda name: not (self.path / name).is_symlink()):
            if remark := self._move(name, output, earlier):
                remarks.append(remark)
        remarks += self._copy_layout(tree, is_result, output)
        gone = (self._files.keys() - found.keys()) | (self._files.keys() & written)
        self._remove_all_but("", self._files.keys() - gone)
        for name in gone:
            self._forget(name)
        return remarks

    def _move(self, name: str, output: Path, earlier: dict[str, Signature]) -> str | None:
        """Move one file to `output`. Returns a remark if it does not arrive there under its name."""
        source = self.path / name
        shown = _in_output(name)
        remark = None
        target = output / shown
        if not source.resolve().is_relative_to(self.path.resolve()):
            return f"{shown} is not saved: it is a link to {source.resolve()}, outside the working folder."
        if target.exists() and signature(target.stat()) != earlier.get(shown):
            if filecmp.cmp(source, target, shallow=False):
                return None
            target = output / other_name(shown, "workdir")
            remark = f"The output folder has a {shown} too, so that of the working folder is kept as {target.name}."
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_symlink():
            shutil.copy2(source, target)
        else:
            shutil.move(source, target)
        return remark

    def _copy_layout(self, tree: Tree, is_result: Callable[[str], bool], output: Path) -> list[str]:
        """Make in `output` the folders that the job made, and its links to them. Returns remarks."""
        made = [name for name in tree.folders if name not in self._folders and "/" in name and is_result(name)]
        folders = {_in_output(name): tree.folders[name] for name in made}
        links, remarks = {}, []
        for name in filter(is_result, tree.links):
            shown = _in_output(name)
            target = posixpath.normpath(posixpath.join(name, "..", tree.links[name]))
            is_taken = (output / shown).exists() and not (output / shown).is_symlink()
            if _in_output(target) in folders and not is_taken:
                links[shown] = os.path.relpath(_in_output(target), posixpath.dirname(shown) or ".")
            else:
                remarks.append(f"The link {shown} is not saved: it leads to no folder that the job made.")
        apply_layout(output, {"folders": folders, "links": links})
        return remarks

    def _remove_all_but(self, folder: str, files: set[str]) -> None:
        """Remove what the snapshot lacks. It follows no link, which a job may have put in a folder's place."""
        for entry in [*os.scandir(self.path / folder)]:
            name = posixpath.join(folder, entry.name)
            if not entry.is_dir(follow_symlinks=False):
                if name not in files:
                    os.unlink(entry)
            elif name in self._folders:
                self._remove_all_but(name, files)
            elif entry.name != BYTECODE:
                shutil.rmtree(entry)

    def remove(self) -> None:
        """Delete the folder."""
        self.watcher.close()
        shutil.rmtree(self.path, ignore_errors=True)


class Workdirs:
    """A node's working folders."""

    def __init__(self, root: Path, store: SnapshotStore) -> None:
        self._folder = root / "work"
        self._kept = root / "kept"
        self._store = store
        shutil.rmtree(self._folder, ignore_errors=True)
        self._kept.mkdir(exist_ok=True)  # while there is room
        self._spare: list[Workdir] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def borrow(self, snapshot: str, project: str, cwd: str, output: Path, say: Callable[[str], None]) -> Iterator[Path]:
        """Lend a folder that holds a snapshot. What the job writes in it ends up in `output`.

        `say` is told of what is renamed or left out.
        """
        with self._lock:
            fitting = [spare for spare in self._spare if spare.project == project]
            work = fitting[-1] if fitting else Workdir(self._folder / os.urandom(4).hex(), project)
            self._spare = [spare for spare in self._spare if spare is not work]
        try:
            work.update(self._store, snapshot, cwd)
            earlier = listing(output)
            try:
                yield work.path
            finally:
                self._sweep(work, output, earlier, say)
        except BaseException:
            work.remove()
            raise
        work.used = time.monotonic()
        with self._lock:
            self._spare.append(work)
            surplus = self._spare[:-MOST_SPARE]
            del self._spare[:-MOST_SPARE]
        for old in surplus:
            old.remove()

    def _sweep(self, work: Workdir, output: Path, earlier: dict[str, Signature], say: Callable[[str], None]) -> None:
        try:
            for remark in work.sweep(output, earlier):
                say(remark)
        except OSError as error:
            kept = work.path.rename(self._kept / f"{output.parent.name}.{work.path.name}")
            problem = f"could not move the files that the job wrote to its output folder: {error}"
            raise Refused(
                f"{problem}. They are in {kept} there: `gpupool ssh` reaches them", FailureKind.SETUP
            ) from None

    def tidy(self) -> None:
        """Stop watching the folders that have gone unused, since the kernel allows only so many watches."""
        with self._lock:
            for spare in self._spare:
                if time.monotonic() - spare.used > WATCH_SECONDS:
                    spare.watcher.close()
