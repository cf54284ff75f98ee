"""One folder for all of a job's nodes, through real sshfs, sftp-server and TLS."""

import errno
import json
import os
import shutil
import signal
import sys

import pytest

from gpupool.node.peers import connect_peer, tls_context
from gpupool.protocol.failures import FailureKind, Refused
from gpupool.protocol.sharing import OpenSftp
from tests.support.processes import alive, wait_for
from tests.support.sharing import TOKEN, Rig

NOBODY = 65534
# It prints the error that a write by the absolute path gets, once it is told to go.
WRITER = """
path = os.path.abspath("late")
print("ready")
input()
try:
    open(path, "w").close()
    print(0)
except OSError as error:
    print(error.errno)
"""


@pytest.fixture
def rig():
    made = Rig()
    yield made
    made.close()


@pytest.fixture(scope="module")
def mounted():
    """Two nodes that share no disk, with the folder mounted. The second runs as a user other than root."""
    rig = Rig()
    try:
        nodes = [rig.machine().node(), rig.machine(NOBODY).node()]
        rig.share(nodes)
        yield nodes
    finally:
        rig.close()


@pytest.fixture
def first(mounted):
    return mounted[0].machine


@pytest.fixture
def second(mounted):
    return mounted[1].machine


def refusal_of(node, seconds=30):
    return pytest.raises(Refused, node.answer, seconds).value


def start_writer(machine):
    writer = machine.rig.start(machine.rank_command(WRITER))
    assert writer.stdout.readline() == "ready\n"
    return writer


def error_of(writer):
    print(file=writer.stdin, flush=True)
    writer.wait(10)
    return int(writer.stdout.readline())


def programs_without_sshfs(rig, sudo=None):
    """A folder for the PATH. `sudo` is the script of a stand-in, which may `install` sshfs there."""
    folder = rig.base / "common" / "bin"
    folder.mkdir()
    (folder / "fusermount3").symlink_to(shutil.which("fusermount3"))
    if sudo:
        install = f'install() {{ ln -s {shutil.which("sshfs")} "{folder}"; }}'
        (folder / "sudo").write_text(f'#!/bin/sh\nPATH={os.defpath}\ncd "{folder}"\n{install}\n{sudo}\n')
        (folder / "sudo").chmod(0o755)
    return folder


# What the ranks see.


def test_every_node_has_the_same_working_folder(first, second):
    assert first.rank("print(os.getcwd())") == second.rank("print(os.getcwd())") == str(first.rig.mount_point)


def test_the_files_lie_on_the_first_node_alone(first, second):
    second.rank("open('mine', 'w').close()")
    assert "mine" in first.ls(first.rig.folder)
    assert "job" not in second.ls(first.rig.folder.parent)


@pytest.mark.parametrize(
    "write",
    [
        pytest.param("Path('draft').write_text(text); os.rename('draft', name)", id="a rename over it"),
        pytest.param(
            "file = open(name, 'r+' if os.path.exists(name) else 'w'); file.write(text); file.close()", id="in place"
        ),
    ],
)
def test_a_change_of_the_same_size_is_seen_at_once(first, second, write, request):
    start = f"from pathlib import Path\nname = {request.node.name!r}\nfor text in sys.stdin:\n"
    writer = first.rig.start(second.rank_command(f"{start} {write}; print()"))
    reader = first.rig.start(first.rank_command(f"{start} print(os.path.exists(name) and open(name).read().strip())"))

    def tell(process, text):
        print(text, file=process.stdin, flush=True)
        return process.stdout.readline().strip()

    assert tell(reader, "") == "False"
    for number in range(100, 150):
        tell(writer, number)
        assert tell(reader, "") == str(number)


def test_a_listing_shows_a_new_file_at_once(first, second):
    first.rank("os.mkdir('listed'); assert os.listdir('listed') == []")
    second.rank("open('listed/new', 'w').close()")
    assert first.rank("print(*os.listdir('listed'))") == "new"


def test_large_files_cross_in_both_directions_at_once(first, second):
    code = """
import concurrent.futures, pathlib, random
def copy(seed):
    data = random.Random(seed).randbytes(12 << 20)
    pathlib.Path(f"large{seed}").write_bytes(data)
    return pathlib.Path(f"large{seed}").read_bytes() == data
print(list(concurrent.futures.ThreadPoolExecutor(2).map(copy, range(4))))
"""
    assert second.rank(code) == str([True] * 4)


def test_a_write_through_mmap_reaches_another_nodes_mmap(first, second):
    start = "import mmap\nfile = open(os.open('mapped', os.O_RDWR | os.O_CREAT), 'r+b')\n"
    second.rank(f"{start}file.truncate(5)\nview = mmap.mmap(file.fileno(), 5)\nview[:] = b'hello'\nview.flush()")
    assert first.rank(f"{start}print(mmap.mmap(file.fileno(), 0)[:].decode())") == "hello"


def test_torch_loads_what_it_saved(first):
    code = "import torch\ntorch.save(torch.arange(9), 'a.pt')\nprint(torch.load('a.pt', mmap=True).sum().item())"
    assert first.rank(code, sys.executable) == "36"


def test_a_hard_link_is_one_on_the_first_nodes_disk(first, second):
    second.rank("open('one', 'w').close(); os.link('one', 'two')")
    assert first.as_root("stat", "-c%h", first.rig.folder / "two") == "2\n"


@pytest.mark.parametrize("target", ["../elsewhere", "/etc/passwd"])
def test_a_symbolic_link_keeps_its_target(first, second, target):
    second.rank(f"os.symlink({target!r}, 'link{len(target)}')")
    assert first.rank(f"print(os.readlink('link{len(target)}'))") == target


def test_what_is_synced_is_there_before_the_file_is_closed(first, second):
    code = "file = os.open('synced', os.O_CREAT | os.O_WRONLY); os.write(file, b'abc'); os.fsync(file)"
    code += "; os.fsync(os.open('.', os.O_RDONLY)); print(); input()"
    writer = first.rig.start(second.rank_command(code))
    assert writer.stdout.readline() == "\n"
    assert first.rank("print(open('synced').read())") == "abc"


def test_a_program_in_the_folder_runs(first, second):
    first.rank("import shutil; shutil.copy('/bin/echo', 'echo')")
    assert second.rank("os.execv('./echo', ['echo', 'ran'])") == "ran"


def test_a_new_file_has_the_mode_that_the_ranks_umask_gives(first, second):
    second.rank("os.umask(0o002); open('moded', 'w').close()")
    assert first.as_root("stat", "-c%a", first.rig.folder / "moded") == "664\n"


def test_files_belong_to_the_login_whatever_its_number(second):
    assert second.rank("open('owned', 'w').close(); print(os.stat('owned').st_uid)") == str(NOBODY)


def test_a_container_reaches_a_users_mount_through_its_parent(second):
    """As under docker, root sets the container up, and the mount is closed to root."""
    rig = second.rig
    second.rank("print('inside', file=open('contained', 'w'))")
    bundle = rig.base / "common"
    (bundle / "rootfs").mkdir()
    system = [path for path in ("/usr", "/lib", "/lib64") if os.path.exists(path)]
    mounts = [{"source": path, "destination": path, "options": ["rbind", "ro"]} for path in system]
    mounts.append({"source": str(rig.mount_point.parent), "destination": "/job", "options": ["rbind", "rprivate"]})
    mounts.append({"source": "proc", "destination": "/proc", "type": "proc"})
    config = {
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs"},
        "process": {"cwd": "/", "user": {"uid": NOBODY, "gid": NOBODY}, "args": ["/usr/bin/cat", "/job/run/contained"]},
        "mounts": mounts,
        "linux": {"namespaces": [{"type": "mount"}, {"type": "pid"}]},
    }
    (bundle / "config.json").write_text(json.dumps(config))
    name = f"gpupool-sharing-{os.getpid()}"
    assert second.as_root("runc", "--root", bundle / "state", "run", "--bundle", bundle, name) == "inside\n"


def test_another_token_gets_no_sftp_server(mounted):
    node = mounted[0]
    link = connect_peer("127.0.0.1", node.ask("port"), tls_context(node.rig.base / "lib" / "link.pem", server=False))
    with link.stream, pytest.raises(Refused, match="no longer shares"):
        link.ask(OpenSftp("another secret"))


# How the nodes reach the folder.


def test_nodes_that_all_see_the_folder_use_it_as_it_is_with_no_sshfs(rig):
    path = programs_without_sshfs(rig)
    folder = rig.base / "common" / "job"
    assert rig.share([rig.machine().node(path=path) for _ in range(2)], folder) == [folder] * 2
    assert os.listdir(folder) == []


def test_a_folder_of_the_same_name_is_not_taken_for_the_first_nodes(rig):
    nodes = rig.nodes(2)
    nodes[1].machine.as_root("mkdir", rig.folder)
    assert rig.share(nodes) == [rig.mount_point] * 2


@pytest.mark.parametrize("same_mounts", [True, False], ids=["one machine", "one /tmp"])
def test_a_node_keeps_the_folder_while_its_neighbour_leaves(rig, same_mounts):
    machine = rig.machine(own_tmp=False)
    other = machine if same_mounts else rig.machine(own_tmp=False)
    first, early, late = rig.machine().node(), machine.node("early"), other.node("late")
    first.ask("offer", TOKEN, rig.folder, 3)
    port = first.ask("port")
    for node in early, late, first:
        node.start_to_join(port)
        node.answer()
    early.send("leave")
    early.answers_within(0.5)
    other.rank("open('still', 'w').close()")
    assert first.machine.ls(rig.folder) == ["still"]
    rig.leave([late, first])
    early.answer()
    assert os.listdir(rig.mount_point.parent) == other.sshfs_mounts() == []


def test_a_node_waits_for_the_offer_longer_than_it_would_for_a_silent_node(rig):
    first, second = rig.nodes(2)
    first.ask("hurry", 0.05, 15)
    second.ask("hurry", 0.05, 1)
    second.start_to_join(first.ask("port"))
    assert not second.answers_within(1.3)
    first.ask("offer", TOKEN, rig.folder, 2)
    assert second.answer() == str(rig.mount_point)


def test_a_stopped_node_gives_up_waiting_even_for_a_frozen_one(rig):
    first, second = rig.nodes(2)
    port = first.ask("port")
    first.process.send_signal(signal.SIGSTOP)
    second.start_to_join(port)
    assert not second.answers_within(0.3)
    second.send("stop")
    assert "was stopped" in str(refusal_of(second, 5))


def test_a_node_that_comes_after_the_offer_is_refused(rig):
    first, second = rig.nodes(2)
    first.ask("offer", TOKEN, rig.folder, 2)
    first.ask("leave")
    second.start_to_join(first.ask("port"))
    assert refusal_of(second).kind is FailureKind.NODE


# Leaving, and accidents.


def test_users_other_than_root_leave_nothing_behind(rig):
    nodes = rig.nodes(2, NOBODY)
    assert rig.share(nodes) == [rig.mount_point] * 2
    rig.leave(nodes)
    for node in nodes:
        assert node.children() == node.machine.sshfs_mounts() == []
        assert node.machine.ls(rig.mount_point.parent) == node.machine.ls(rig.base / "disk/node/mounts") == []
    assert nodes[0].machine.ls(rig.folder) == []


def test_the_first_node_serves_until_the_others_have_left(rig):
    first, second = nodes = rig.nodes(2)
    rig.share(nodes)
    first.send("leave")
    assert not first.answers_within(0.5)
    second.machine.rank("open('checkpoint', 'w').close()")
    second.ask("leave")
    first.answer(5)
    assert first.machine.ls(rig.folder) == ["checkpoint"]


def test_the_first_node_does_not_wait_for_a_silent_one(rig):
    first, second = nodes = rig.nodes(2)
    for node in nodes:
        node.ask("hurry", 0.05, 1)
    rig.share(nodes)
    second.process.send_signal(signal.SIGSTOP)
    first.send("leave")
    first.answer(10)
    assert first.children() == []


@pytest.mark.parametrize("accident", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "falls silent"])
def test_ranks_get_errors_and_the_node_is_blamed_when_the_first_one(rig, accident):
    first, second = nodes = rig.nodes(2)
    second.ask("hurry", 0.05, 1)
    rig.share(nodes)
    early, late = start_writer(second.machine), start_writer(second.machine)
    first.process.send_signal(accident)
    assert error_of(early) != 0
    wait_for(lambda: second.ask("said"), 10)
    assert error_of(late) == errno.ENOTCONN
    second.send("leave")
    assert refusal_of(second, 5).kind is FailureKind.NODE
    assert second.machine.ls(rig.mount_point.parent) == []


def test_sshfs_and_the_servers_end_with_a_killed_agent(rig):
    nodes = rig.nodes(2)
    rig.share(nodes)
    children = nodes[0].children()
    assert sorted(child.name() for child in children) == ["sftp-server", "sftp-server", "sshfs"]
    nodes[0].process.kill()
    wait_for(lambda: not any(alive(child.pid) for child in children), 10)


@pytest.mark.parametrize("accident", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "hung"])
def test_the_next_agent_removes_a_mount_that_is(rig, accident):
    _, second = nodes = rig.nodes(2, NOBODY)
    rig.share(nodes)
    (sshfs,) = second.children()
    second.process.send_signal(signal.SIGSTOP)
    sshfs.send_signal(accident)
    second.process.kill()
    second.process.wait()
    assert second.machine.sshfs_mounts()
    second.machine.node().ask("port")
    assert second.machine.sshfs_mounts() == second.machine.ls(rig.mount_point.parent) == []


def test_a_retry_mounts_where_a_killed_neighbour_left_its_mount(rig):
    first, second = nodes = rig.nodes(2)
    rig.share(nodes)
    (sshfs,) = second.children()
    sshfs.kill()
    second.process.kill()
    first.ask("leave")
    rig.share([first, second.machine.node("neighbour")], token="the next secret")
    second.machine.rank("open('retried', 'w').close()")
    assert first.machine.ls(rig.folder) == ["retried"]


# Nodes that lack something.


def join_alone(rig, node, may_install):
    first = rig.machine().node()
    first.ask("offer", TOKEN, rig.folder, 2)
    node.start_to_join(first.ask("port"), may_install)


def test_a_missing_sshfs_is_an_obstacle_only_where_it_may_not_be_installed(rig):
    node = rig.machine().node(path=programs_without_sshfs(rig))
    assert node.ask("obstacle", False).startswith("has no sshfs. Install it")
    assert node.ask("obstacle", True) is None


def test_a_closed_fuse_device_is_refused_with_the_remedy(rig):
    machine = rig.machine(NOBODY)
    machine.as_root("chmod", "600", rig.base / "disk" / "fuse")
    node = machine.node()
    join_alone(rig, node, may_install=True)
    refusal = refusal_of(node)
    assert refusal.kind is FailureKind.SETUP
    assert "cannot open /dev/fuse" in str(refusal)


def test_a_mount_that_fails_is_refused_in_the_words_of_sshfs(rig):
    machine = rig.machine(NOBODY)
    machine.as_root("mkdir", rig.mount_point)
    node = machine.node()
    join_alone(rig, node, may_install=False)
    refusal = refusal_of(node)
    assert refusal.kind is FailureKind.SETUP
    assert "no write access to mountpoint" in str(refusal)


def test_sshfs_is_installed_once_apt_is_free(rig):
    sudo = """case "$*" in
        *update) ;;
        "-n "*install*sshfs) [ -e tried ] && install || { touch tried; echo "E: Could not get lock"; exit 100; } ;;
    esac"""
    node = rig.machine().node(path=programs_without_sshfs(rig, sudo))
    join_alone(rig, node, may_install=True)
    assert node.answer() == str(rig.mount_point)
    assert node.ask("said")[0].startswith("Installing sshfs")


def test_an_install_that_fails_is_refused_in_the_words_of_apt(rig):
    node = rig.machine().node(path=programs_without_sshfs(rig, "echo 'E: Unable to locate package'; exit 100"))
    join_alone(rig, node, may_install=True)
    refusal = refusal_of(node)
    assert refusal.kind is FailureKind.SETUP
    assert "Unable to locate package" in str(refusal)
