"""The layer that gives a container EFA's libraries, built by real podman."""

import pytest

from gpupool.node.host.environments import efa
from gpupool.node.host.environments.manager import Build
from tests.support.commands import run
from tests.support.containers import BASE, inside, serving, use_podman
from tests.support.efa import library, make_installer

LOAD = """
import ctypes, os
ctypes.CDLL(f"libnccl-net-{os.environ['NCCL_NET_PLUGIN']}.so")
ctypes.CDLL("libcudart.so")
print(open("/opt/amazon/options").read())
"""


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """A machine with EFA, podman and an image with a CUDA runtime as torch's wheels bring it. Yields the downloads."""
    folder = tmp_path_factory.mktemp("efa")
    make_installer(folder)
    (folder / "0000:10:1b.0").touch()
    library(folder / "image/libcudart.so.12")
    recipe = f"FROM {BASE}\nRUN rm -f /etc/apt/sources.list /etc/apt/sources.list.d/*\nCOPY libcudart.so.12 /opt/env/\n"
    (folder / "image/Dockerfile").write_text(recipe)
    with pytest.MonkeyPatch.context() as patch, serving(folder) as (url, asked):
        use_podman(folder, patch)
        run("podman", "build", "--network=host", "--tag=localhost/torch", folder / "image")
        patch.setattr(efa, "INTERFACES", f"{folder}/*:*")
        patch.setattr(efa, "INSTALLER", f"{url}/efa.tar.gz")
        yield asked


def prepare(image):
    log = []
    return efa.image_with_plugin("podman", image, Build({}, log.append)), "\n".join(log)


def test_nccl_can_open_the_plugin_and_the_layer_is_built_once(node):
    image, log = prepare("localhost/torch")
    assert "--skip-kmod" in inside(image, "python3", "-c", LOAD), log
    assert prepare("localhost/torch") == (image, "")
    assert node.count("/efa.tar.gz") == 1


def test_an_image_that_cannot_take_the_plugin_still_runs_and_its_job_is_told(node, monkeypatch):
    monkeypatch.setattr(efa, "_SCRIPT", "echo Unsupported operating system; exit 1")
    image, log = prepare("localhost/torch")
    assert image == "localhost/torch"
    assert "Unsupported operating system" in log and "NCCL will use TCP" in log


def test_a_machine_without_efa_runs_the_image_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setattr(efa, "INTERFACES", f"{tmp_path}/*:*")
    assert prepare("localhost/torch") == ("localhost/torch", "")
