"""SSH hosts as people really have them."""

import contextlib
import hashlib
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import psutil
import pytest

import gpupool as gp
from gpupool.clouds.retirement import FORCE, retire
from gpupool.protocol.rpc import GetLimits
from gpupool.runner.nodes.ssh import command_line
from tests.support.commands import run
from tests.support.pools import Machines
from tests.support.processes import wait_for
from tests.support.sshd import GREETING

AWKWARD = ["a!b", "it's", '"$HOME" `x` $(y)', "two\nlines", "back\\slash\\!\\\n", "*", "", "~", "é"]


def one_host(project, **host):
    return Machines(project.parent / "machines", "ssh", nodes=1, gpus=1, **host)


@pytest.fixture
def configure(project, monkeypatch):
    """Adds lines to the user's SSH settings, for this test alone."""

    def add(*lines):
        usual = Path(os.environ["GPUPOOL_SSH_CONFIG"])
        # The hosts' keys are kept beside the settings.
        own = usual.with_name(project.parent.name)
        own.write_text("\n".join([usual.read_text(), *lines, ""]))
        monkeypatch.setenv("GPUPOOL_SSH_CONFIG", str(own))

    return add


def plain_ssh(machines, *options):
    config, key, port = os.environ["GPUPOOL_SSH_CONFIG"], machines.access["identity_file"], machines.hosts[0].port
    return ["ssh", "-F", config, "-i", key, "-p", str(port), *options, "root@127.0.0.1"]


def use_and_retire(machines):
    """Every way in which gpupool runs ssh: a job, a tunnel each way, a command, and the node's removal."""
    with machines.runner() as runner, socket.create_server(("127.0.0.1", 0)) as server:
        assert gp.function(abs)(-1) == 1
        agent = runner.agent()
        round_trip = agent.forward(agent.reverse(*server.getsockname()))
        with socket.create_connection(("127.0.0.1", round_trip)) as client, server.accept()[0] as accepted:
            accepted.sendall(b"there and back")
            assert client.recv(100) == b"there and back"
        assert subprocess.check_output(agent.shell(["echo", "ran"]), stdin=subprocess.DEVNULL).endswith(b"ran\n")
        runner.close()
    agent = machines.agent(0)
    retire(asdict(runner.nodes[0]) | machines.access)
    assert not machines.root(0).exists()
    wait_for(lambda: agent not in machines.processes(0))


def test_the_test_hosts_share_no_disk_and_have_a_login_of_their_own(project, signals):
    machines = Machines(project.parent / "machines", "ssh", gpus=1)
    places = [project, signals, *(host.home for host in machines.hosts)]

    @gp.distributed(torch=False)
    def look():
        Path("/tmp/mark").open("x").close()
        return [place.exists() for place in places], os.environ["SHELL"][-4:], os.environ["LD_LIBRARY_PATH"]

    with machines.runner():
        first, second = look.distributed()
    assert first[:2] == ([False, True, True, False], "tcsh") and second[0] == [False, True, False, True]
    assert f"{machines.hosts[0].home}/lib" in first[2].split(":")


def test_a_host_that_allows_no_forwarding_and_one_session(project):
    use_and_retire(one_host(project, settings="DisableForwarding yes\nMaxSessions 1\nPermitTTY no", shell="bash"))


def test_settings_that_are_meant_for_the_users_own_sessions(project, configure):
    machines = one_host(project)
    taken = machines.hosts[0].port
    configure(
        *("RequestTTY force", "RemoteCommand tmux attach", "SessionType none", "StdinNull yes", "LogLevel DEBUG"),
        *(f"LocalForward {taken} localhost:1", f"RemoteForward {taken} localhost:1", "ExitOnForwardFailure yes"),
        *("ForkAfterAuthentication yes", "PermitLocalCommand yes", "LocalCommand echo connected", "EscapeChar g"),
        *("ControlMaster auto", f"ControlPath {project.parent}/master", "ControlPersist yes"),
        *("IgnoreUnknown UseKeychain", "UseKeychain yes"),
    )
    use_and_retire(machines)
    assert not (project.parent / "master").exists()


def test_a_host_behind_a_jump_host(project, configure):
    machines, gate = one_host(project), Machines(project.parent / "gate", "ssh", nodes=1)
    configure(
        *("Host gate", "HostName 127.0.0.1", f"Port {gate.hosts[0].port}", f"IdentityFile {gate.folder}/key"),
        *("Host 127.0.0.1", "ProxyJump root@gate"),
    )
    use_and_retire(machines)
    assert "Accepted publickey" in (gate.hosts[0].folder / "log").read_text()


def test_a_host_that_wants_a_second_factor_is_entered_through_the_users_master(project, configure):
    machines = one_host(project)
    configure("ControlMaster auto", f"ControlPath {project.parent}/master")
    master = subprocess.Popen(plain_ssh(machines, "-N"), stdin=subprocess.DEVNULL)
    wait_for((project.parent / "master").exists)
    (machines.hosts[0].folder / "authorized_keys").write_text("")
    use_and_retire(machines)
    assert master.poll() is None
    # OpenSSH 9.2 sleeps through a SIGTERM that comes just before it polls, as it does after a session has closed.
    master.kill()
    master.wait()
    with pytest.raises(gp.NodeError, match="Permission denied.*keep an `ssh -M` to it open"):
        machines.runner()


def test_a_login_that_prints_anything_and_never_stops(project):
    machines = one_host(project, shell="bash")
    (machines.hosts[0].home / ".bashrc").write_text(
        "printf '\\377\\0\\ngpupool {\\nno newline'; printf '\\377 x: not found' >&2\n"
        "(while echo You have mail; do sleep 0.002; done) &\n"
    )
    with machines.runner():
        assert gp.function(lambda: bytes(range(256)) * 100_000)() == bytes(range(256)) * 100_000
    retire(asdict(machines.inventory().nodes[0]) | machines.access)
    assert not machines.root(0).exists()


def test_a_login_that_hangs_is_given_up(project, monkeypatch, capfd):
    machines = one_host(project, shell="bash")
    (machines.hosts[0].home / ".bashrc").write_text("while echo Mounting your home; do sleep 0.1; done")
    monkeypatch.setattr("gpupool.runner.nodes.session.LOGIN_SECONDS", 0.5)
    with pytest.raises(gp.NodeError, match="main-0 .* gave no answer in 0.5 s. Check that `ssh` runs a command"):
        machines.runner()
    with pytest.raises(gp.CouldNotLook, match="gave no answer.*--discard"):
        retire(asdict(machines.inventory().nodes[0]) | machines.access)
    monkeypatch.setenv(FORCE, "1")
    retire(asdict(machines.inventory().nodes[0]) | machines.access)
    assert "stays on 127.0.0.1: it gave no answer" in capfd.readouterr().err


def test_a_missing_python_is_named_in_spite_of_the_greeting(project):
    with pytest.raises(gp.NodeError, match="/no such!/python: Command not found. Install Python 3.10"):
        one_host(project, python="/no such!/python").runner()


def test_an_agent_is_started_and_found_whether_or_not_tmp_can_be_written(project):
    machines = one_host(project)
    machines.runner().close()
    first = machines.agent(0)
    # This is where the agents of release 0.1.0 listen too.
    name = hashlib.sha256(f"{machines.root(0)} {machines.root(0).stat().st_dev}".encode()).hexdigest()[:16]
    assert first.cmdline()[-1] == f"/tmp/gpupool-0/{name}"
    machines.run_on(0, "mount", "-o", "remount,bind,ro", "/tmp")
    machines.runner().close()
    assert machines.agent(0) == first
    first.kill()
    machines.runner().close()
    assert machines.agent(0).cmdline()[-1].startswith("/var/tmp/gpupool-0/")


def test_tunnels_come_back_on_their_ports_after_a_cut(project):
    machines = one_host(project)
    agent = machines.runner().agent()
    port = agent.forward(agent.reverse("127.0.0.1", machines.hosts[0].port))
    with pytest.raises(gp.NodeError, match=f"Port {port} here cannot be used: Address already in use"):
        agent.forward(1, port)
    assert machines.hosts[0].cut_connections()
    agent.ask(GetLimits())
    assert socket.create_connection(("127.0.0.1", port)).recv(4) == b"SSH-"


@pytest.mark.parametrize("shell", ["sh", "bash", "tcsh"])
def test_words_reach_a_program_as_they_are(shell):
    line = command_line([sys.executable, "-Sc", "import sys; print(sys.argv[1:])", *AWKWARD], shell)
    assert run(shell, "-c", line).stdout == f"{AWKWARD}\n"


def test_one_word_is_a_line_for_the_nodes_shell(pool):
    said = run(*pool.agent().shell(["cd /usr; pwd; echo a!b 'c!d' | cat; test 1 != 2 && exit 3"]), code=3).stdout
    assert said.removeprefix(f"{GREETING}\n") == "/usr\na!b c!d\n"


@gp.function(gpus=0)
def echo(value):
    return value


def call(value):
    return echo(value)


def sockets_of(pid):
    links = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            links.append(os.readlink(path))
    return {link for link in links if link.startswith("socket:")}


def test_forked_clients_get_their_own_answers_although_a_lock_was_held(pool):
    assert echo("warm") == "warm"
    helpers = psutil.Process().children()
    held, forked = threading.Event(), threading.Event()

    def hold():
        with pool.agent()._lock:
            held.set()
            forked.wait()

    with ThreadPoolExecutor() as threads:
        threads.submit(hold)
        held.wait()
        with multiprocessing.get_context("fork").Pool(3) as children:
            forked.set()
            assert children.map_async(call, range(12), chunksize=1).get(120) == list(range(12))
    assert echo("still") == "still"
    # No helper was replaced. One that an earlier test started may have left for being idle.
    assert set(psutil.Process().children()) <= set(helpers)


def test_a_forked_child_holds_none_of_its_parents_sockets(machines):
    before = sockets_of("self")
    agent = machines.runner(1).agent()
    agent.forward(1)
    opened = sockets_of("self") - before
    with multiprocessing.get_context("fork").Pool(1) as child:
        assert opened and not opened & child.apply(sockets_of, ["self"])
