"""The folders that jobs run in: private copies of a snapshot, kept and brought up to date for the next job."""

from __future__ import annotations

import contextlib
import os
import posixpath
import shutil
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpupool.node.files import Signature, inside, listing, signature
from gpupool.node.store import Store
from gpupool.node.tripwire import Tripwire
from gpupool.node.wire import Refused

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


class Workdir:
    def __init__(self, path: Path, project: str) -> None:
        self.path, self.project = path, project
        self.tripwire = Tripwire()
        self.used = 0.0
        self._holds: tuple[str, str] | None = None
        self._files: dict[str, tuple[str, Signature]] = {}
        self._folders: set[str] = set()

    def update(self, store: Store, snapshot: str, cwd: str) -> None:
        if self._holds == (snapshot, cwd) and self.tripwire.is_set:
            return
        wanted = store.manifest(snapshot)
        folders = _with_parents([posixpath.normpath(cwd), *{name.rpartition("/")[0] for name in wanted}])
        for name in [name for name, (entry, _) in self._files.items() if wanted.get(name) != entry]:
            (self.path / name).unlink(missing_ok=True)
            self._forget(name)
        for folder in self._folders - folders:
            shutil.rmtree(self.path / folder, ignore_errors=True)
        paths = [inside(self.path, folder) for folder in sorted(folders)]
        for path in paths:
            path.mkdir(parents=True, exist_ok=True)
        for name in wanted.keys() - self._files.keys():
            shutil.copyfile(store.blobs / wanted[name].rstrip("x"), path := inside(self.path, name))
            if wanted[name].endswith("x"):
                path.chmod(0o755)
            self._files[name] = wanted[name], signature(path.stat())
        self._holds, self._folders = (snapshot, cwd), folders
        self.tripwire.set(paths)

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

    def sweep(self, output: Path) -> None:
        """Move the files that a job wrote to `output`, and remove all else that it left."""
        if not self.tripwire.tripped():
            return
        self._holds, found = None, listing(self.path)
        written = [name for name, signed in found.items() if self._files.get(name, ("", None))[1] != signed]
        environments = self._environments(written)
        results = [name for name in written if not name.startswith(environments)]
        # Links go first, while what they point to is still here. One that leads outside is not the job's work.
        for name in sorted(results, key=lambda name: not (self.path / name).is_symlink()):
            source, target = self.path / name, output / name.partition("/")[2]
            if f"{BYTECODE}/" not in name and source.resolve().is_relative_to(self.path.resolve()):
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, target) if source.is_symlink() else shutil.move(source, target)
        gone = self._files.keys() - found.keys() | self._files.keys() & written
        self._remove_all_but("", self._files.keys() - gone)
        for name in gone:
            self._forget(name)

    def _remove_all_but(self, folder: str, files: set[str]) -> None:
        """Never through a link, which a job may have put in a folder's place."""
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
        self.tripwire.close()
        shutil.rmtree(self.path, ignore_errors=True)


class Workdirs:
    def __init__(self, root: Path, store: Store) -> None:
        self._folder, self._kept, self._store = root / "work", root / "kept", store
        shutil.rmtree(self._folder, ignore_errors=True)
        self._kept.mkdir(exist_ok=True)  # while there is room
        self._spare: list[Workdir] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def borrow(self, snapshot: str, project: str, cwd: str, output: Path) -> Iterator[Path]:
        """What the job writes in it ends up in `output`."""
        with self._lock:
            fitting = [spare for spare in self._spare if spare.project == project]
            work = fitting[-1] if fitting else Workdir(self._folder / os.urandom(4).hex(), project)
            self._spare = [spare for spare in self._spare if spare is not work]
        try:
            work.update(self._store, snapshot, cwd)
            try:
                yield work.path
            finally:
                self._sweep(work, output)
        except BaseException:
            work.remove()
            raise
        work.used = time.monotonic()
        with self._lock:
            self._spare.append(work)
            surplus, self._spare = self._spare[:-MOST_SPARE], self._spare[-MOST_SPARE:]
        for old in surplus:
            old.remove()

    def _sweep(self, work: Workdir, output: Path) -> None:
        try:
            work.sweep(output)
        except OSError as error:
            kept = work.path.rename(self._kept / f"{output.parent.name}.{work.path.name}")
            problem = f"could not move the files that the job wrote to its output folder: {error}"
            raise Refused(f"{problem}. They are in {kept} there: `gpupool ssh` reaches them", "setup") from None

    def tidy(self) -> None:
        with self._lock:
            for spare in self._spare:
                if time.monotonic() - spare.used > WATCH_SECONDS:
                    spare.tripwire.close()
