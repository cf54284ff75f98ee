"""Local and ssh stacks through the real engine, by all three ways in."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time

import pytest

import gpupool as gp
from gpupool.protocol.rpc import Ping
from tests.provision import REPOSITORY
from tests.support.commands import gpupool, run
from tests.support.pools import Machines, change_limits
from tests.support.processes import processes_under, wait_for

WAITS = "import os, time\nprint('waiting')\nopen('kept.txt', 'w').write('work')\ntime.sleep(600)\n"


def define(project, nodes, top=""):
    (project / "stacks").mkdir(exist_ok=True)
    (project / "stacks" / "lab.yaml").write_text(f"{top}pools:\n  main: {{nodes: {nodes}, gpus_per_node: 1}}\n")


def node_folders(project):
    return sorted(path.name for path in project.parent.glob("home/nodes/*/*"))


def test_plain_pulumi_the_command_and_python_share_one_state(project, monkeypatch):
    shutil.copy(REPOSITORY / "Pulumi.yaml", project)
    shutil.copytree(REPOSITORY / "stacks", project / "stacks")
    (project.parent / "backend").mkdir()
    monkeypatch.setenv("PULUMI_BACKEND_URL", f"file://{project.parent}/backend")
    monkeypatch.setenv("PULUMI_CONFIG_PASSPHRASE", "the user's own")
    define(project, 2)
    run("pulumi", "stack", "init", "lab")
    run("pulumi", "up", "--yes", "--skip-preview")
    stored = json.loads(run("pulumi", "stack", "output", "inventory", "--json").stdout)
    assert (stored["format"], stored["keys"]) == (1, "[secret]")
    where = gp.distributed(remote=True, torch=False)(
        lambda: (os.environ["GPUPOOL_NODE"], "PULUMI_CONFIG_PASSPHRASE" in os.environ)
    )
    assert where.distributed() == [("main-0", False), ("main-1", False)]
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", None)
        assert len(where.distributed()) == 2, "a warm call starts no program"

    define(project, 3)
    grown = gpupool("up", "lab", input="y\n").stdout
    assert "+ create Host pool.main.all.node.main-2" in grown and "replace" not in grown
    (project / "waits.py").write_text(WAITS)
    job = gpupool("run", "lab", "--detach", "--", "waits.py").stdout.strip()
    wait_for(lambda: gp.attach("lab").job(job).logs().count("waiting") == 3)

    define(project, 1)
    shrunk = gp.Stack("stacks/lab.yaml")
    plan = shrunk.plan()
    assert sorted(plan.doomed_nodes) == ["main-1", "main-2"]
    with pytest.raises(gp.ProvisionError, match=f"jobs at work on nodes that would go: {job}"):
        shrunk.up(plan=plan)
    assert [node.name for node in shrunk.up(force=True, plan=plan).nodes] == node_folders(project) == ["main-0"]
    run("pulumi", "preview", "--expect-no-changes")

    (project / "stacks" / "lab.yaml").write_text("pools: {}\n")
    assert "lab.yaml:1: pools" in run("pulumi", "up", "--yes", "--skip-preview", code=255).stdout
    assert gp.attach("lab").job(job).status() == "cancelled"
    run("pulumi", "destroy", "--yes", "--skip-preview")
    assert node_folders(project) == [] and not processes_under(project.parent / "home")


def test_the_commands_on_an_ssh_stack(project):
    machines = Machines(project.parent / "machines", "ssh", gpus=1)
    (project / "lab.yaml").write_text(json.dumps(machines.spec().to_data()))
    (project / "waits.py").write_text(WAITS)
    (project / "fails.py").write_text("import sys\nsys.exit(int(sys.argv[1]))\n")
    assert "is not up. Start it with `gpupool up lab`" in gpupool("jobs", "lab", code=2).stderr
    gpupool("up", "lab.yaml", "--yes")
    assert "exited with code 7" in gpupool("run", "lab", "--gpus", "1", "--cold", "--", "fails.py", "7", code=7).stderr
    said = gpupool("ssh", "lab", "--node", "1", "--", "sh", "-c", "echo $HOME; exit 3", code=3).stdout
    assert said.endswith(f"{machines.hosts[1].home}\n")
    assert gpupool("ssh", "lab", "--", "pwd; echo a!b").stdout.endswith(f"{machines.hosts[0].home}\na!b\n")

    first, second = (gpupool("run", "lab", "-d", "--gpus", "2", "--", "waits.py").stdout.strip() for _ in range(2))
    follower = subprocess.Popen(
        ["gpupool", "logs", "lab", first, "-f", "--rank", "1"], stdout=subprocess.PIPE, text=True
    )
    assert follower.stdout.readline() == "waiting\n"
    assert [job["state"] for job in json.loads(gpupool("jobs", "--json").stdout)] == ["failed", "running", "queued"]
    wait_for(lambda: gp.attach("lab").job(first).usage())
    assert re.search(r"(?s) up .* \d+%.*Jobs: 1 running, 1 queued", gpupool("status").stdout)
    assert "has jobs at work" in gpupool("down", "lab", "--yes", code=1).stderr
    assert gpupool("cancel", "lab", first).stdout == f"{first} cancelled\n"
    assert follower.wait() == 1
    assert re.search(f"(?s)queued +waits.py.*started.*{first} +cancelled", gpupool("events", "lab", first).stdout)
    gpupool("fetch", "lab", first, "--to", "got")
    assert (project / "got" / "kept.txt").read_text() == "work"
    assert first in (project / gpupool("report", "lab", first).stdout.strip()).read_text()

    tunnel = subprocess.Popen(
        ["gpupool", "forward", "lab", str(machines.hosts[1].port)], stdout=subprocess.PIPE, text=True
    )
    host, port = tunnel.stdout.readline().split()[0].split(":")
    assert int(port) != machines.hosts[1].port and socket.create_connection((host, port)).recv(4) == b"SSH-"
    tunnel.kill()

    wait_for(lambda: gp.attach("lab").job(second).logs().count("waiting") == 2)
    gpupool("down", "lab", "--yes", "--force")
    assert "[rank 1] waiting" in (project / "gpupool_runs" / second / "gpupool-job" / "log.txt").read_text()
    assert not [path for host in machines.hosts for path in host.home.glob(".gpupool/nodes/*")]
    wait_for(lambda: not any(processes_under(host.home / ".gpupool") for host in machines.hosts))


def test_two_folders_never_share_a_stack_and_a_block_destroys_only_its_own(project, monkeypatch):
    define(project, 1)
    runner = gp.Stack("lab").up()
    gpupool("init")
    with gp.Stack("lab"):
        job = gp.function(abs).submit(-1)
    assert gp.attach("lab").job(job.id).result() == 1

    other = shutil.copytree(project, project.parent / "copy")
    assert f"belongs to {project}" in gpupool("down", "lab", "--yes", cwd=other, code=1).stderr
    (other / "Pulumi.yaml").unlink(), (other / "Pulumi.lab.yaml").unlink()
    gpupool("init", cwd=other)
    monkeypatch.chdir(other)
    with gp.Stack("lab") as second:
        assert second.inventory.id != runner.inventory.id
        unfetched = gp.function(lambda: time.sleep(1) or "kept").submit()
    assert b"kept" in (other / "gpupool_runs" / unfetched.id / "gpupool-job" / "results" / "0").read_bytes()
    assert [path.name for path in project.parent.glob("home/nodes/*")] == [runner.inventory.id]


def test_limits_end_a_local_pool_without_powering_anything_off_and_up_brings_it_back(project):
    define(project, 2, "ttl: 1h\nidle_timeout: 1h\n")
    runner = gp.Stack("lab").up()
    assert "now end in 2h" in gpupool("extend", "lab", "90m").stdout
    with runner:
        job = gp.function(lambda: time.sleep(10) or "silent").submit()
        wait_for(lambda: job.status() == "running")
        for node in (0, 1):
            change_limits(runner.agent(node), idle_seconds=8, in_use=True)
        assert job.wait() == "succeeded" and runner.agent(1).ask(Ping("main-1", 99, "main-0")).leaving is None
    wait_for(lambda: not processes_under(project.parent / "home"), what="the agents to leave")
    assert "ended, because it was idle. `gpupool up` brings" in gpupool("run", "lab", "--", "true", code=1).stderr
    assert runner.job(job.id).result() == "silent"

    with gp.Stack("lab").up() as runner:
        job = gp.distributed(torch=False)(time.sleep).submit(600)
        change_limits(runner.agent(0), deadline=time.time(), extension=0)
        with pytest.raises(gp.NodeError, match="ended, because its ttl or budget ran out"):
            job.result()


def test_only_the_lock_of_a_dead_owner_on_this_machine_is_cleared(project, monkeypatch):
    stack = gp.Stack("lab", gp.ClusterSpec(pools={"main": {}}))
    with monkeypatch.context() as earlier:
        earlier.setattr(socket, "gethostname", lambda: "laptop.cafe.example")
        stack.engine.create()
    locks = project.parent / "home/state/.pulumi/locks/organization" / stack.engine.project.name / "lab"
    locks.mkdir(parents=True, exist_ok=True)
    dead = subprocess.Popen([sys.executable, "-c", ""])
    dead.wait()

    def lock(pid, host):
        owner = {"pid": pid, "username": "me", "hostname": host, "timestamp": "2020-01-01T00:00:00Z"}
        (locks / "held.json").write_text(json.dumps(owner))

    for pid, host in [(os.getpid(), socket.gethostname()), (dead.pid, "elsewhere")]:
        lock(pid, host)
        with pytest.raises(gp.ProvisionError, match=f"locked by process {pid} on {host}.*gpupool pulumi cancel"):
            stack.apply()
    lock(dead.pid, "laptop.cafe.example")
    assert len(stack.up().nodes) == 1


def test_what_a_killed_engine_leaves_half_written_is_no_obstacle(project):
    stack = gp.Stack("lab", gp.ClusterSpec(pools={"main": {}}))
    backend, name = project.parent / "home/state/.pulumi", stack.engine.project.name
    gp.Stack("other", stack.spec).engine.create()
    (locks := backend / "locks/organization" / name / "lab").mkdir(parents=True)
    (dead := subprocess.Popen([sys.executable, "-c", ""])).wait()
    owner = {"pid": dead.pid, "username": "me", "hostname": socket.gethostname(), "timestamp": "2020-01-01T00:00:00Z"}
    (locks / "of-init.json").write_text(json.dumps(owner))
    stack.up()
    locks.mkdir(exist_ok=True)
    for path in (backend / "meta.yaml.attrs", backend / "stacks" / name / "lab.json.attrs", locks / "a.json.1.tmp"):
        path.write_text("")
    assert (
        "EOF"
        in run("pulumi", "stack", "export", cwd=stack.engine.project.folder, env=stack.engine.env, code=255).stderr
    )
    stack.destroy()
    assert node_folders(project) == []


def test_a_cloud_definition_is_rehearsed_with_its_shape_as_a_stack_of_its_own(project):
    (project / "big.yaml").write_text(
        "pools:\n  train: {cloud: aws, gpu: 'a10:4', nodes: 2, image: {pip: [x], env: {A: b}}}\n"
    )
    assert "big.local is up, with 2 nodes" in gpupool("up", "big.yaml", "--local", "--yes").stdout
    said = gpupool("run", "big.yaml", "--local", "--gpu-type", "A10G", "--", "sh", "-c", "echo $WORLD_SIZE $A")
    assert said.stdout.count("8 b") == 8 and "ranks run on the CPU" in said.stderr
    gpupool("jobs", "big.yaml", code=2)


def test_an_engine_that_cannot_be_had_says_so(project, monkeypatch):
    define(project, 1)
    monkeypatch.setenv("GPUPOOL_PULUMI", "/no/such/pulumi")
    assert "GPUPOOL_PULUMI=/no/such/pulumi is no program" in gpupool("plan", "lab", code=1).stderr
    assert "Pool main" in gpupool("plan", "lab", "--offline").stdout
    monkeypatch.setenv("GPUPOOL_PULUMI", "installer")
    assert "could not be installed (installer: " in gpupool("plan", "lab", code=1).stderr


def test_a_path_that_cannot_be_used_is_one_line(project):
    (project / "Pulumi.yaml").mkdir()
    (line,) = gpupool("init", code=1).stderr.splitlines()
    assert "Pulumi.yaml: Is a directory" in line
