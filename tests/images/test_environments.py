"""Environments that nodes really build."""

import base64
import importlib
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

import gpupool as gp
from tests.provision import REPOSITORY
from tests.provision.conda import CHANNEL
from tests.provision.wheels import WHEELS
from tests.support.bare_hosts import bare_path
from tests.support.commands import run
from tests.support.containers import BASE, serving, use_podman
from tests.support.packages import forget_index_settings, source_files, write_files
from tests.support.pools import Machines, as_json
from tests.support.processes import wait_for
from tests.support.terminals import Terminal

PASSWORD = "correct-horse-battery"


@pytest.fixture
def host(project, monkeypatch):
    """An SSH host that has uv and a bare Python, and an index that wants a password."""
    index = project.parent / "index"
    forget_index_settings(monkeypatch)
    for wheel in WHEELS.glob("*.whl"):
        folder = index / wheel.name.split("-")[0].lower().replace("_", "-").replace(".", "-")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / wheel.name).symlink_to(wheel)
    machines = Machines(
        project.parent / "machines", "ssh", nodes=1, python=None, path=bare_path(project.parent / "bin")
    )
    with serving(index, "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()) as (url, machines.asked):
        monkeypatch.setenv("PIP_INDEX_URL", url.replace("//", f"//me:{PASSWORD}@"))
        yield machines


def offline(project):
    return ["--no-index", "--find-links", WHEELS, "--cache-dir", project.parent / "cache"]


def stored_text(machines):
    files = [
        path
        for path in machines.root(0).rglob("*")
        if path.is_file() and not {"lib", "blobs", "work"} & set(path.parts)
    ]
    return b"".join(path.read_bytes() for path in files if "bin" not in path.parts)


def test_the_callers_environment_is_mirrored_once(host, project):
    mine, caller = project.parent / "mine", project.parent / "caller"
    (mine / "src" / "mine").mkdir(parents=True)
    (mine / "src" / "mine" / "__init__.py").write_text("WORD = 'first'")
    (mine / "pyproject.toml").write_text(
        '[project]\nname = "mine"\nversion = "3"\n'
        '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
    )
    run(sys.executable, "-m", "venv", "--without-pip", caller)
    run("uv", "pip", "install", *offline(project), "--python", caller, "tabulate", "-e", mine, "-e", REPOSITORY)
    (project / "call.py").write_text(
        "import json, sys, importlib.metadata as meta, gpupool as gp, gpupool.protocol.inventory\n"
        "def look():\n"
        "    import mine, tabulate\n"
        "    return [mine.WORD, meta.version('mine'), tabulate.__version__, sys.version[:4]], sys.prefix\n"
        "with gp.Runner(gpupool.protocol.inventory.Inventory.load(json.loads(sys.argv[1]))):\n"
        "    there, prefix = gp.function(look)()\n"
        "print(there == look()[0], there[0], '/envs/' in prefix)\n"
    )
    command = [caller / "bin" / "python", "call.py", as_json(host.inventory())]
    first = run(*command)
    assert first.stdout == "True first True\n" and "Building the environment" in first.stderr
    (mine / "src" / "mine" / "__init__.py").write_text("WORD = 'edited'")
    host.asked.clear()
    second = run(*command)
    assert second.stdout == "True edited True\n" and "Building" not in second.stderr and not host.asked
    assert PASSWORD.encode() not in stored_text(host) + first.stderr.encode()


def test_named_pip_and_conda_environments_run_jobs_and_a_conda_caller_is_mirrored(host, project):
    gp.create_software_environment("tables", pip=["tabulate"])
    conda = {"conda": {"channels": [CHANNEL.as_uri()], "dependencies": ["toolz", {"pip": ["tabulate"]}]}}

    @gp.function
    def look():
        return (
            [name for name in ("tabulate", "toolz", "pydantic") if importlib.util.find_spec(name)],
            sys.prefix,
            os.getenv("CONDA_PREFIX"),
        )

    with host.runner():
        assert look.options(software="tables")()[0] == ["tabulate"]
        write_files(project, {**source_files("mine"), "requirements.txt": "-e .\n"})
        version = gp.function(image="requirements.txt")(lambda: (importlib.import_module("mine").VERSION, sys.prefix))
        before = version()
        write_files(project, {"src/mine/__init__.py": "VERSION = 'edited'"})
        assert (before[0], version()) == ("1.0", ("edited", before[1]))
        found, prefix, activated = look.options(image=conda)()
        assert (found, activated) == (["tabulate", "toolz"], prefix)
        with pytest.raises(gp.JobError, match="(?s)could not build the environment.*no-such-package") as caught:
            look.options(image={"pip": ["no-such-package"]})()
        with pytest.raises(gp.SpecError, match="The image has Python 3.99"):
            look.options(image={"python": "3.99"})()
        assert PASSWORD.encode() not in stored_text(host) + str(caught.value).encode()

    # The conda environment that the node built now serves as a caller's own.
    run("uv", "pip", "install", *offline(project), "--python", f"{prefix}/bin/python", "-e", REPOSITORY)
    Path(prefix, "conda-meta", "appnope-1-0.json").write_text('{"name": "appnope", "files": ["lib/site-packages/x"]}')
    (project / "call.py").write_text(
        "import json, sys, gpupool as gp, gpupool.protocol.inventory\n"
        "def look():\n"
        "    import os, tabulate, toolz\n"
        "    return toolz.__version__, tabulate.__version__, toolz.__file__, os.getenv('CONDA_PREFIX')\n"
        "with gp.Runner(gpupool.protocol.inventory.Inventory.load(json.loads(sys.argv[1]))):\n"
        "    *versions, file, prefix = gp.function(look)()\n"
        "print(versions == [*look()[:2]], prefix != sys.prefix, file.startswith(prefix))\n"
    )
    mirrored = run(f"{prefix}/bin/python", "call.py", as_json(host.inventory()))
    assert mirrored.stdout == "True True True\n"
    assert "The conda package appnope cannot be had on the nodes, and is left out." in mirrored.stderr


def test_a_python_that_differs_is_refused_before_anything_is_provisioned(project):
    with pytest.raises(gp.SpecError, match="The image has Python 3.99"):
        gp.function(vm_type="g5.xlarge", image={"conda": ["python=3.99"]})(print)()
    assert not (project.parent / "home" / "state").exists()


def test_a_container_runs_a_function_and_two_ranks_of_ddp(project, monkeypatch):
    use_podman(project.parent, monkeypatch, volumes=[sys.base_prefix, sys.prefix])
    (project / "Containerfile").write_text(
        f"FROM {BASE}\nENV PATH={sysconfig.get_path('scripts')}:/usr/bin WHERE=inside\n"
    )
    run("podman", "build", "--tag=localhost/torch", project)

    @gp.distributed(gpus=2, image={"container": "localhost/torch"})
    def train():
        import torch

        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([[torch.distributed.get_rank() + 1.0]])).backward()
        return model.module.weight.grad.item(), os.environ["WHERE"], shutil.disk_usage("/dev/shm").total > 1 << 28

    with Machines(project.parent / "machines", "local", nodes=1).runner():
        assert train.distributed() == [(1.5, "inside", True)] * 2
        assert gp.function(image={"container": "localhost/torch"})(os.path.exists)("/run/.containerenv")
    wait_for(lambda: not run("podman", "ps", "--all", "--quiet").stdout, what="the containers to be removed")


def test_a_container_sees_its_data_and_its_retrys_files_and_can_commit(project, monkeypatch):
    use_podman(project.parent, monkeypatch, volumes=[sys.base_prefix, sys.prefix])
    (project / "Containerfile").write_text(f"FROM {BASE}\nENV PATH={sysconfig.get_path('scripts')}:/usr/bin\n")
    run("podman", "build", "--tag=localhost/python", project)
    write_files(project.parent, {"corpus/a": "1"})

    @gp.function(image={"container": "localhost/python"}, data={"in": "../corpus"}, retries=1, retry_on_error=True)
    def train():
        if not os.path.exists("model"):
            shutil.copyfile("in/a", "model")
            gp.runtime.commit()
            raise ValueError
        return os.environ["GPUPOOL_ATTEMPT"], os.path.getsize("model")

    inventory = Machines(project.parent / "machines", "local", nodes=1).inventory()
    inventory.pools[0].cache = str(project.parent / "fast disk")
    with gp.Runner(inventory):
        assert train() == ("2", 1)
    wait_for(lambda: not run("podman", "ps", "--all", "--quiet").stdout, what="the containers to be removed")


@pytest.fixture
def in_container(project, monkeypatch):
    """The flags of a job in a container, on a stack that is up."""
    use_podman(project.parent, monkeypatch)
    write_files(project, {"lab.yaml": "pools: {main: {}}", "image.yaml": f"container: {BASE}"})
    gp.Stack("lab.yaml").up().close()
    yield ["lab.yaml", "--image", "image.yaml"]
    wait_for(lambda: not run("podman", "ps", "--all", "--quiet").stdout, what="the containers to be removed")


def test_a_shell_is_inside_the_jobs_container(in_container):
    with Terminal("gpupool", "shell", *in_container) as terminal:
        terminal.type("test -e /run/.containerenv && exit 7")
        assert terminal.finish() == 7


def test_a_rank_in_a_container_stops_at_a_breakpoint(in_container, project):
    (project / "train.py").write_text("import os\nbreakpoint()\npass\n")
    with Terminal("gpupool", "run", *in_container, "--", "train.py") as terminal:
        terminal.expect(r"\(Pdb\) ")
        terminal.answer("p os.path.exists('/run/.containerenv')", "True")
        terminal.type("c")
        assert terminal.finish() == 0
