"""Small packages on loopback indexes, and a node's builder in this process."""

import hashlib
import io
import os
import sys
import tarfile
import zipfile
from pathlib import Path

import gpupool as gp
from gpupool.node.host.environments.manager import Build, Environments
from gpupool.protocol.inventory import Pool
from gpupool.runner.packing import recipes
from gpupool.runner.packing.snapshot import take_snapshot
from tests.support.commands import run

NO_GPU = {"devices": [], "capability": None, "driver": None}
# A build backend with no dependencies, which makes a wheel of the files in `src`, or one that points at them.
BACKEND = """
import pathlib, zipfile
{before}
def _wheel(folder, files):
    name, info = "{name}-{version}-py3-none-any.whl", "{name}-{version}.dist-info"
    with zipfile.ZipFile(f"{{folder}}/{{name}}", "w") as archive:
        for path, text in {{**files, **{{f"{{info}}/{{key}}": text for key, text in {info!r}.items()}}}}.items():
            archive.writestr(path, text)
    return name

def build_wheel(folder, *_, **__):
    sources = pathlib.Path("src").rglob("*.py")
    return _wheel(folder, {{str(path.relative_to("src")): path.read_text() for path in sources}})

def build_editable(folder, *_, **__):
    return _wheel(folder, {{"{name}.pth": str(pathlib.Path("src").resolve())}})
"""


def forget_index_settings(monkeypatch):
    """Those of the machine that runs the tests."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("UV_NO_CONFIG", "1")


def _dist_info(name, version, needs):
    return {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        + "".join(f"Requires-Dist: {each}\n" for each in needs),
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }


def wheel(folder, name, version="1.0", needs=(), files=None):
    """A package whose module has its VERSION, unless `files` are given."""
    folder.mkdir(parents=True, exist_ok=True)
    info = {f"{name}-{version}.dist-info/{key}": text for key, text in _dist_info(name, version, needs).items()}
    content = {**(files or {f"{name}.py": f"VERSION = {version!r}"}), **info}
    content[f"{name}-{version}.dist-info/RECORD"] = "".join(f"{path},,\n" for path in content)
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for inner, text in content.items():
            archive.writestr(inner, text)
    return path


def source_files(name, version="1.0", needs=(), before="", project=""):
    """`before` is code that runs when it is built, and `project` is the rest of its pyproject.toml."""
    return {
        "pyproject.toml": f'[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n{project}',
        "backend.py": BACKEND.format(name=name, version=version, before=before, info=_dist_info(name, version, needs)),
        f"src/{name}/__init__.py": f"VERSION = {version!r}",
    }


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def sdist(folder, name, version="1.0", **source):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-{version}.tar.gz"
    with tarfile.open(path, "w:gz") as archive:
        for inner, text in source_files(name, version, **source).items():
            member = tarfile.TarInfo(f"{name}-{version}/{inner}")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return path


def sha256(path):
    return "sha256:" + hashlib.sha256(path.read_bytes()).hexdigest()


class Builder:
    """Takes an image the whole way of a job's, from the caller's recipe and snapshot to a node's environment."""

    def __init__(self, root):
        self.root, self.said = root, []
        (root / "blobs").mkdir(parents=True)
        self.environments = Environments(root, root / "blobs")

    def recipe(self, image, facts=NO_GPU):
        spec = gp.ImageSpec(**image) if isinstance(image, dict) else image
        # A pool's image is stored in the inventory, and read from there.
        stored = spec and gp.ImageSpec(**spec.to_data())
        pool = Pool(name="lab", cloud="ssh", nodes=[])
        return recipes.recipe_for(pool, stored, bool(facts["devices"]), facts["capability"], facts["driver"])

    def build(self, image, facts=NO_GPU):
        recipe = self.recipe(image, facts)
        return self.prepare(recipe, recipes.build_secrets(recipe))

    def prepare(self, recipe, secrets):
        snapshot = take_snapshot(also=recipes.sent_paths(recipe))
        (self.root / "blobs" / snapshot.digest).write_bytes(snapshot.manifest)
        for digest, source in snapshot.sources.items():
            (self.root / "blobs" / digest).write_bytes(Path(source).read_bytes())
        return self.environments.prepare(recipe, Build(secrets, self.said.append, snapshot.digest))

    def versions(self, image, facts=NO_GPU):
        """Of all that the environment has."""
        (site,) = set(self.build(image, facts).site)
        return dict(path.stem.split("-") for path in Path(site).glob("*.dist-info"))


def caller_with(folder, monkeypatch, *installs):
    """Make a new environment the caller's, as far as a mirror looks. Each install is a list of uv's arguments."""
    run("uv", "venv", "--python", sys.executable, folder)
    for arguments in installs:
        run("uv", "pip", "install", "--python", folder, *arguments)
    (site,) = folder.glob("lib/*/site-packages")
    monkeypatch.setattr("gpupool.runner.packing.packages.site_folders", lambda: [str(site)])
    return site
