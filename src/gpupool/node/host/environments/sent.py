"""The caller's files that an environment is built from: local packages, wheels and the project itself."""

from __future__ import annotations

import json
import os
import posixpath
import re
import shutil
from pathlib import Path

from gpupool.protocol.failures import FailureKind, Refused
from gpupool.protocol.recipe import Recipe, Sent
from gpupool.util.files import inside, modified

# A change to any other file of an editable package is picked up when it is imported.
_BUILD_INPUT = (
    r"(.*/)?(pyproject\.toml|setup\.(py|cfg)|CMakeLists\.txt|meson\.build|Cargo\.\w+)"
    r"|(.*/)?(requirements|dependencies|deps)[^.]*\.(txt|in)"
    r"|.*\.(c|cc|cpp|cxx|cu|cuh|h|hpp|pyx|pxd|rs|f90)"
)


class SentFiles:
    """The caller's files that one recipe names.

    They lie in the job's snapshot. A job with none runs on the caller's machine, and uses them where they are.
    """

    def __init__(self, recipe: Recipe, blobs: Path, snapshot: str | None) -> None:
        self._recipe = recipe
        self._blobs = blobs
        self._sent = recipe.get("sent", [])
        self._in_place = bool(self._sent) and snapshot is None
        self._manifest: dict[str, str] = {}
        if self._sent and snapshot:
            self._manifest = json.loads((blobs / snapshot).read_bytes())

    def _files(self, sent: Sent) -> dict[str, str]:
        """The digest of each of its files, by the file's path from the recipe's root."""
        place = sent["place"]
        found = {
            posixpath.normpath(sent["path"] + name[len(place) :]): digest
            for name, digest in self._manifest.items()
            if name == place or name.startswith(f"{place}/")
        }
        if not found:
            raise Refused(
                f"did not get {sent['source']}, which the image installs. Send it with `include`", FailureKind.SETUP
            )
        return found

    def stamps(self) -> list[str]:
        """A fingerprint of the files, which changes when the environment must be built again."""
        stamps = set()
        for sent in self._sent:
            if self._in_place:
                inputs = ["pyproject.toml", "setup.py"] if os.path.isdir(sent["source"]) else ["."]
                stamps |= {f"{sent['source']} {modified(Path(sent['source'], name))}" for name in inputs}
                continue
            for name, digest in self._files(sent).items():
                if not sent["editable"] or re.fullmatch(_BUILD_INPUT, name):
                    stamps.add(f"{name} {digest}")
                # The install may have listed the packages that it found.
                elif package := re.match(r"(.*/)?src/\w+", name):
                    stamps.add(package[0])
        return sorted(stamps)

    def lay_out(self, prefix: Path) -> Path:
        """Copy them into the environment, and return the folder that stands for the recipe's root."""
        if self._in_place:
            return Path(self._recipe["root"])
        root = prefix / "sent"
        for sent in self._sent:
            for name, digest in self._files(sent).items():
                path = inside(root, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self._blobs / digest.rstrip("x"), path)
                path.chmod(0o755 if digest.endswith("x") else 0o644)
        for name, text in self._recipe.get("files", {}).items():
            path = inside(root, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        return root

    def follow_edits(self, prefix: Path, site: Path) -> None:
        """Have the environment import its editable packages from each job's own code."""
        places = {
            os.path.realpath(prefix / "sent" / sent["path"]): sent["place"] for sent in self._sent if sent["editable"]
        }
        if places and not self._in_place:
            shutil.copyfile(Path(__file__).with_name("editable.py"), site / "_gpupool_editable.py")
            line = f"import _gpupool_editable; _gpupool_editable.install({places!a})\n"
            # The name sorts after other packages' hooks, so that this finder goes in front of theirs.
            (site / "zz_gpupool_editable.pth").write_text(line)
