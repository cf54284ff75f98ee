"""The code as it is at submission, as files named by their content."""

from __future__ import annotations

import functools
import io
import itertools
import json
import os
import stat
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpupool.errors import GpuPoolError, SpecError, argument
from gpupool.node.storage.snapshots import content_digest
from gpupool.protocol.transfer import send_file
from gpupool.protocol.wire import Empty, Link
from gpupool.runner.packing.modules import import_places
from gpupool.runner.packing.project import Files, folder_files, included_files, left_out, project_files, project_root
from gpupool.util.files import Signature, signature
from gpupool.util.terminal import say
from gpupool.util.units import parse_size, show_bytes

DEFAULT_LIMIT = "256MB"
LARGE_BYTES = 20 << 20
_roots_looked_over: set[Path] = set()
_digests: dict[str, tuple[Signature, str]] = {}


@dataclass
class Snapshot:
    """A job's files. The project lies under `project/`, and the caller's other code under `extra/` and `archives/`."""

    root: Path
    manifest: bytes
    sources: dict[str, str]
    """The path of each file on this machine, by its digest."""

    @functools.cached_property
    def digest(self) -> str:
        """Its name in a node's store."""
        return content_digest(self.manifest)

    def files(self) -> dict[str, str]:
        """The path on this machine of each file's content, by the file's name in the snapshot."""
        return {name: self.sources[entry.rstrip("x")] for name, entry in json.loads(self.manifest).items()}

    def place_of(self, path: Path) -> str | None:
        """The name in the snapshot of a path in the project."""
        return f"project/{path.relative_to(self.root)}" if path.is_relative_to(self.root) else None

    def import_path(self) -> list[str]:
        """The names in the snapshot that a rank's `sys.path` starts with."""
        return [*import_places(self.root), "extra"]

    def send(self, link: Link, digests: list[str]) -> None:
        """Send the files that a node has asked for."""
        for digest in digests:
            content = self.manifest if digest == self.digest else Path(self.sources[digest]).read_bytes()
            if content_digest(content) != digest:
                raise GpuPoolError(f"{self.sources[digest]} changed while it was sent. Submit again, or ignore it.")
            send_file(link, digest, io.BytesIO(content))
        link.send(Empty())


def take_snapshot(
    include: Sequence[str] = (), also: Mapping[str, Path] | None = None, without: Sequence[Path] = ()
) -> Snapshot:
    """Read the project as it is now, `without` some files and folders. `also` has further ones, by their places."""
    root = project_root()
    own = project_files(root)
    for each in include:
        own |= included_files(root, _pattern(root, each))
    files = {f"project/{name}": (f"{root}/{name}", status) for name, status in own.items()}
    if left := tuple(f"{path}/" for path in without):
        files = {name: file for name, file in files.items() if not f"{file[0]}/".startswith(left)}
    for place, path in (also or {}).items():
        if place in files:
            continue
        if path.is_dir():
            files |= {f"{place}/{name}": (f"{path}/{name}", status) for name, status in folder_files(path).items()}
        elif path.is_file():
            files[place] = str(path), path.stat()
    _check_size(root, files)
    _mention_large_ignored(root, own, left)
    manifest, sources = {}, {}
    for name, (source, status) in sorted(files.items()):
        if _digests.get(source, (None,))[0] != signature(status):
            try:
                _digests[source] = signature(status), content_digest(Path(source).read_bytes())
            except OSError as error:
                raise SpecError(f"{source} cannot be read: {error.strerror}. Add it to .gitignore.") from None
        digest = _digests[source][1]
        sources[digest] = source
        manifest[name] = f"{digest}x" if status.st_mode & stat.S_IXUSR else digest
    return Snapshot(root, json.dumps(manifest).encode(), sources)


def _pattern(root: Path, include: str) -> str:
    path = Path(os.path.abspath(include))
    if not path.is_relative_to(root) or not (path.exists() or any(sign in include for sign in "*?[")):
        raise SpecError(f"include={include!r} names nothing inside the project, {root}. Check the path.")
    return str(path.relative_to(root))


def _check_size(root: Path, files: dict[str, tuple[str, os.stat_result]]) -> None:
    limit = os.environ.get("GPUPOOL_SNAPSHOT_LIMIT", DEFAULT_LIMIT)
    with argument(f"GPUPOOL_SNAPSHOT_LIMIT={limit}"):
        most = parse_size(limit) * 2**30
    if (size := sum(status.st_size for _, status in files.values())) > most:
        largest = sorted(files.values(), key=lambda file: -file[1].st_size)[:5]
        listed = ", ".join(
            f"{path.removeprefix(f'{root}/')} ({show_bytes(status.st_size)})" for path, status in largest
        )
        raise SpecError(
            f"The project at {root} is {show_bytes(size)}, over the limit of {limit}. The largest files: {listed}. "
            "Add them to .gitignore, or raise GPUPOOL_SNAPSHOT_LIMIT."
        )


def _mention_large_ignored(root: Path, sent: Files, data: tuple[str, ...]) -> None:
    """Name the large files that do not travel: once in a process, since it reads every folder again."""
    if root not in _roots_looked_over:
        _roots_looked_over.add(root)
        for path in left_out(root, sent):
            if not f"{path}/".startswith(data):
                _mention_if_large(path)


def _mention_if_large(path: str) -> None:
    inside = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    sample = [path, *itertools.islice(inside, 2000)]
    if (size := sum(os.path.getsize(each) for each in sample if os.path.isfile(each))) > LARGE_BYTES:
        amount = show_bytes(size) + (" or more" if len(sample) > 2000 else "")
        say(f"Left out {os.path.relpath(path)} ({amount}), which is ignored. include= or --include sends it.")
