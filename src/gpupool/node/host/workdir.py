"""The folder that a job runs in: a private copy of a snapshot, which tells the job's own files from the snapshot's."""

from __future__ import annotations

import filecmp
import os
import posixpath
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gpupool.node.host.inotify import WriteWatcher
from gpupool.node.storage.finished import set_aside_unlisted
from gpupool.node.storage.snapshots import SnapshotStore
from gpupool.protocol.codec import to_json
from gpupool.protocol.job_folder import link_in_output, name_in_output, other_name
from gpupool.protocol.tree import Tree, apply_layout, parents_of, scan
from gpupool.util.files import Signature, inside, signature, write_whole
from gpupool.util.log import ignoring

BYTECODE = "__pycache__"
_ENVIRONMENT_PARTS = ("bin/", "include/", "lib/", "lib64/", "share/", "etc/", "pyvenv.cfg", "CACHEDIR.TAG")


@dataclass(frozen=True)
class WorkdirUse:
    """What the next agent must know to find a job's files in a working folder, if this one dies."""

    output: str
    began: int
    """The snapshot's own files are older. It is a time of status change, in nanoseconds."""
    data_links: list[str]


class Workdir:
    """One copy of a project, which one job at a time runs in."""

    def __init__(self, path: Path, project: str) -> None:
        self.path = path
        self.project = project
        self.use_file = path.with_suffix(".use")
        self.journal = path.with_suffix(".finished")
        self.watcher = WriteWatcher()
        self.used = 0.0
        self.data_links: set[str] = set()
        self.is_saved = False
        """The store has what the job wrote here, so that need not go to the output folder."""
        self._holds: tuple[str, str] | None = None
        self._files: dict[str, tuple[str, Signature]] = {}
        self._folders: set[str] = set()
        self._output = Path()
        self._use: WorkdirUse | None = None
        self._was_written = False

    def update(self, store: SnapshotStore, snapshot: str, cwd: str) -> None:
        """Make it hold a snapshot, changing only the files that differ."""
        if self._holds == (snapshot, cwd) and self.watcher.is_set:
            return
        wanted = store.manifest(snapshot)
        folders = {"", *parents_of([*wanted, f"{posixpath.normpath(cwd)}/."])}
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

    def begin(self, output: Path) -> None:
        """Lend it to a job whose output folder that is."""
        self._output = output
        self.data_links = set()
        self.is_saved = self._was_written = False

    def written(self, root: Path) -> Tree:
        """What the job has written so far, without environments and bytecode. `root` is where the folder is now."""
        if not self._was_written and not self.watcher.saw_write():
            return Tree()
        self._was_written = True
        tree = self._results_in(root, self._scan(root))
        if tree.files and not self._use:
            began = max((signed[2] for _, signed in self._files.values()), default=0)
            with ignoring("noting a working folder's job", OSError):
                use = WorkdirUse(str(self._output), began, sorted(self.data_links))
                write_whole(self.use_file, [to_json(use)], durable=True)
                self._use = use
        return tree

    def _scan(self, root: Path) -> Tree:
        # A job may put a file of its own in a link's place.
        return scan(root, skip={name for name in self.data_links if (root / name).is_symlink()})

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

    def _results_in(self, root: Path, found: Tree) -> Tree:
        """The part of a scan that is the job's own work."""
        written = {name: signed for name, signed in found.files.items() if self._files.get(name, ("", 0))[1] != signed}
        environments = self._environments(written)

        def is_result(name: str) -> bool:
            return not f"{name}/".startswith(environments) and f"{BYTECODE}/" not in f"{name}/"

        results = Tree(modes=found.modes)
        results.missing = {name: why for name, why in found.missing.items() if is_result(name)}
        for name in filter(is_result, written):
            if name in found.file_links and not (target := (root / name).resolve()).is_relative_to(root.resolve()):
                results.missing[name] = f"is a link to {target}, outside the working folder"
            else:
                results.files[name] = written[name]
        results.file_links = found.file_links & results.files.keys()
        given = self._folders | parents_of(self.data_links)
        results.folders = {name: each for name, each in found.folders.items() if name not in given and is_result(name)}
        for name in filter(is_result, found.links):
            if posixpath.normpath(posixpath.join(name, "..", found.links[name])) in results.folders:
                results.links[name] = found.links[name]
            else:
                results.missing[name] = "is a link that leads to no folder that the job made"
        return results

    def sweep(self, earlier: dict[str, Signature]) -> list[str]:
        """Move what the job wrote to its output folder, and remove all else that it left. Returns remarks for its log.

        It may replace the files that the output folder had `earlier`, before the job began.
        """
        if not self._was_written and not self.watcher.saw_write():
            return []
        self._holds = None
        found = self._scan(self.path)
        results = self._results_in(self.path, found)
        remarks = [f"{name_in_output(name)} is not saved: it {why}." for name, why in results.missing.items()]
        if not self.is_saved:
            remarks += _move_to_output(self.path, results, self._output, earlier)
        gone = {name for name, (_, signed) in self._files.items() if found.files.get(name) != signed}
        self._remove_all_but("", self._files.keys() - gone)
        for name in gone:
            self._forget(name)
        self.end_use()
        return remarks

    def end_use(self) -> None:
        """Note that it holds nothing of a job's any more."""
        self._use = None
        self.use_file.unlink(missing_ok=True)

    def sweep_after_crash(self, use: WorkdirUse) -> None:
        """Move to its output folder what a job wrote here under an earlier agent."""
        self.data_links = set(use.data_links)
        found = self._scan(self.path)
        self._files = {name: ("", signed) for name, signed in found.files.items() if signed[2] <= use.began}
        self._folders = parents_of(self._files)
        set_aside_unlisted(self.path, self._results_in(self.path, found).files, self.journal)
        _move_to_output(self.path, self._results_in(self.path, self._scan(self.path)), Path(use.output), {})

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
        self.end_use()
        shutil.rmtree(self.path, ignore_errors=True)


def _move_to_output(root: Path, results: Tree, output: Path, earlier: dict[str, Signature]) -> list[str]:
    """Returns a remark for each thing that does not arrive under its name."""
    remarks = []
    # Links go first, while what they point to is still here.
    for name in sorted(results.files, key=lambda name: name not in results.file_links):
        source, shown = root / name, name_in_output(name)
        target = output / shown
        if target.exists() and signature(target.stat()) != earlier.get(shown):
            if filecmp.cmp(source, target, shallow=False):
                continue
            target = output / other_name(shown, "workdir")
            remarks.append(
                f"The output folder has a {shown} too, so that of the working folder is kept as {target.name}."
            )
        target.parent.mkdir(parents=True, exist_ok=True)
        if name in results.file_links:
            shutil.copy2(source, target)
        else:
            shutil.move(source, target)
    folders = {name_in_output(name): status for name, status in results.folders.items() if "/" in name}
    links = {}
    for name, to in results.links.items():
        shown = name_in_output(name)
        if (output / shown).exists() and not (output / shown).is_symlink():
            remarks.append(f"The link {shown} is not saved: the output folder has something of that name.")
        else:
            links[shown] = link_in_output(name, to)
    apply_layout(output, {"folders": folders, "links": links})
    return remarks
