"""gpupool outside the checkout, for a user who is not root, in a path with spaces."""

import os
import pwd
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.provision import REPOSITORY, TOOLS
from tests.provision.wheels import TRAINING_WHEELS, WHEELS
from tests.support.commands import run
from tests.support.manual import EXAMPLES
from tests.support.processes import kill_under, processes_under


def as_nobody(folder, *command):
    """In a mount namespace, where the folders above Python and the engine are open to all."""
    shared = [Path(sys.base_prefix), TOOLS / "engine"]
    closed = {parent for path in shared for parent in path.parents if not parent.stat().st_mode & 0o001}
    script = [f"exec {3 + index}<{shlex.quote(str(path))}" for index, path in enumerate(shared)]
    script += [f"mount -t tmpfs none {shlex.quote(str(path))}" for path in closed if not closed & set(path.parents)]
    for index, path in enumerate(map(shlex.quote, map(str, shared))):
        script += [f"mkdir -p {path}", f"mount --bind --no-canonicalize /proc/self/fd/{3 + index} {path}"]
    nobody = pwd.getpwnam("nobody")
    script += [f'exec setpriv --reuid {nobody.pw_uid} --regid {nobody.pw_gid} --clear-groups "$@"']
    env = {
        "HOME": str(folder),
        "PATH": f"{folder}/my env/bin:{TOOLS}/engine/bin:/usr/bin:/bin:/usr/sbin",
        "USER": "nobody",
    }
    env |= {"PULUMI_HOME": f"{folder}/.pulumi", "PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION": "true"}
    return run("unshare", "--mount", "sh", "-ec", "\n".join(script), "-", *command, cwd=folder / "my work", env=env)


@pytest.fixture(scope="module", params=["wheel", "git"])
def folder(request, tmp_path_factory):
    """The user's home, with an environment into which gpupool[torch] was installed from one kind of source."""
    with tempfile.TemporaryDirectory(prefix="a user ") as made:
        install(request.param, Path(made), tmp_path_factory.mktemp("install"))
        yield Path(made)
        kill_under(made)


def install(source, folder, tmp_path):
    copy = tmp_path / "gpupool"
    shutil.copytree(REPOSITORY / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, copy)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", copy)
        (wheel,) = copy.glob("dist/*.whl")
        url = wheel.as_uri()
    else:
        for step in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "All"],
        ):
            run("git", *step, cwd=copy)
        url = f"git+{copy.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", folder / "my env")
    offline = ["--no-index", "--find-links", WHEELS, "--find-links", TRAINING_WHEELS, "--no-cache"]
    run("uv", "pip", "install", *offline, "--python", folder / "my env", f"gpupool[torch] @ {url}")
    (folder / "my work").mkdir()
    (folder / "my work" / "hello.py").write_text(
        "import os, gpupool\nprint(gpupool.runtime.get_global_rank(), os.getuid())\n"
    )
    run("chown", "-Rh", "nobody", folder)


def test_the_readmes_example_runs(folder):
    example = next(each for each in EXAMPLES if each.page == "README" and each.language == "python")
    (folder / "my work" / "example.py").write_text(example.text)
    assert as_nobody(folder, "python", "example.py").stdout == "['y = 3.0x + 2.0', 'y = 3.0x + 2.0']\n"


def test_init_up_run_and_down(folder):
    as_nobody(folder, "gpupool", "init")
    as_nobody(folder, "gpupool", "up", "local", "--yes")
    lines = as_nobody(folder, "gpupool", "run", "local", "--", "hello.py").stdout.splitlines()
    assert sorted(lines) == [f"[rank {rank}] {rank} {pwd.getpwnam('nobody').pw_uid}" for rank in range(4)]
    as_nobody(folder, "gpupool", "down", "local", "--yes")
    assert not processes_under(folder) and not os.listdir(folder / ".gpupool" / "nodes")
