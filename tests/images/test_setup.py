"""A cloud node's set-up script, under real systemd and real apt. One of the host's repositories is out of order."""

import os
import shutil

import pytest

from gpupool.images import user_data as rendering
from tests.emulators import Instance
from tests.support.commands import run
from tests.support.efa import library, make_installer
from tests.support.fleet import Host
from tests.support.processes import wait_for
from tests.support.user_data import setup_script, user_data

ROOT = rendering.NODE_ROOT


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """Booted once, with no network. Each test then runs another set-up script on it."""
    instance = Instance("alone", "zone", "machine", user_data(), None, "", {}, {})
    booted = Host(tmp_path_factory.mktemp("setup") / "host", instance, {"GPUS": 8, "RETRY_PAUSES": 0})
    try:
        wait_for(booted.path(f"{ROOT}/setup").exists, what="set-up to end")
        booted.first_log = booted.path(f"{ROOT}/setup.log").read_text()
        # apt is slow to read the list of all that this machine has installed, and needs only the entries that it skips.
        wanted = ["python3-venv", "python3-dev", "build-essential", "git", "curl", "ca-certificates", "cuda-keyring"]
        wanted.append(f"linux-headers-{os.uname().release}")
        entries = [f"{control(name)}Status: install ok installed\n" for name in wanted]
        booted.path("/var/lib/dpkg/status").write_text("\n".join(entries))
        yield booted
    finally:
        booted.stop()


def control(name):
    return f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: nobody\nDescription: stand-in\n"


def publish(host, name, contents):
    """Put a package with the files under `contents` into the host's working repository."""
    (contents / "DEBIAN").mkdir(parents=True)
    (contents / "DEBIAN/control").write_text(control(name))
    run("dpkg-deb", "--build", contents, host.path(f"/srv/packages/{name}.deb"))
    host.run("sh", "-c", "cd /srv/packages && dpkg-scanpackages . >Packages")


def set_up(host, image=None, outcome="ok", **pool):
    """Run the script of such a pool, and return its log."""
    host.path(f"{ROOT}/setup.log").write_text("")
    host.path("/tmp/setup.sh").write_text(setup_script(image, **pool))
    host.run("sh", "-c", "RETRY_PAUSES=0 bash /tmp/setup.sh || true")
    log = host.path(f"{ROOT}/setup.log").read_text()
    assert host.path(f"{ROOT}/setup").read_text() == f"{outcome}\n", log
    return log


def test_apt_is_left_alone_when_the_image_has_all_that_is_wanted(host):
    assert "/srv/" not in host.first_log and "Reading package lists" not in host.first_log


def test_automatic_upgrades_are_off_though_the_image_lacks_one_of_their_units(host):
    assert host.run("systemctl", "is-enabled", "apt-daily.timer", code=1).stdout == "disabled\n"


def test_persistence_mode_is_turned_on_at_every_boot(host):
    assert host.path("/run/persistence-mode").exists()
    assert "gpupool-persistence" in host.run("systemctl", "show", "--property=Wants", "multi-user.target").stdout


def test_a_package_installs_though_another_repository_is_out_of_order(host, tmp_path):
    publish(host, "first-tool", tmp_path)
    log = set_up(host, {"apt": ["first-tool"]})
    assert "Failed to fetch file:/srv/missing" in log and "Setting up first-tool" in log


@pytest.mark.parametrize(
    ("package", "source"),
    [
        ("second-tool", "<html>Not Found</html>"),
        ("third-tool", "deb [trusted=yes signed-by=/etc/another.gpg] file:/srv/packages ./"),
    ],
    ids=["malformed", "another key"],
)
def test_a_package_installs_though_apt_cannot_read_a_source(host, tmp_path, package, source):
    publish(host, package, tmp_path)
    host.path(f"/etc/apt/sources.list.d/{package}.list").write_text(f"{source}\n")
    assert f"Setting up {package}" in set_up(host, {"apt": [package]})
    assert host.path("/etc/apt/sources.list.d/broken.list").exists()


def test_a_missing_package_is_asked_for_again_while_a_repository_is_out_of_order(host):
    log = set_up(host, {"apt": ["no-such-package"]}, "failed")
    assert log.count("Unable to locate package no-such-package") > 1


def test_a_missing_package_fails_at_once_when_every_repository_answers(host):
    host.run("sh", "-c", "mkdir /srv/missing && touch /srv/missing/Packages")
    log = set_up(host, {"apt": ["no-such-package"]}, "failed")
    host.run("rm", "-r", "/srv/missing")
    assert log.count("Unable to locate package no-such-package") == 1


def test_ubuntus_own_nccl_is_not_taken_while_nvidias_repository_is_out_of_order(host, tmp_path):
    publish(host, "libnccl2", tmp_path)
    log = set_up(host, {"cuda": {"version": "12.8", "libraries": ["nccl"]}}, "failed")
    assert log.count("NVIDIA has no libnccl2 for CUDA 12.8") > 1


def test_a_node_with_efa_gets_the_plugin_and_the_runtime_that_it_opens(host, tmp_path, monkeypatch):
    # This machine may have CUDA, which plain Ubuntu has not.
    host.run("sh", "-c", "rm -f /etc/ld.so.conf.d/*cuda* && ldconfig")
    library(tmp_path / "cudart/usr/local/cuda-12.8/targets/x86_64-linux/lib/libcudart.so.12")
    publish(host, "cuda-cudart-12-8", tmp_path / "cudart")
    shutil.copyfile(make_installer(tmp_path), host.path("/srv/efa.tar.gz"))
    monkeypatch.setattr(rendering, "EFA_INSTALLER", "file:///srv/efa.tar.gz")
    assert "Setting up cuda-cudart" in set_up(host, gpu="l40s:4", nodes=2)
    host.run("python3", "-c", "import ctypes; ctypes.CDLL('libnccl-net.so'); ctypes.CDLL('libcudart.so')")
    # An image that has them, as the Deep Learning AMI does, is left as it is.
    host.run("rm", "/srv/efa.tar.gz")
    set_up(host, gpu="l40s:4", nodes=2)
