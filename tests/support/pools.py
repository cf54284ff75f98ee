"""Pools of local nodes or of real sshd hosts, for tests and benchmarks."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil

import gpupool as gp
from gpupool.node.bootstrap import answers
from gpupool.protocol.codec import to_json
from gpupool.protocol.inventory import Inventory, Keys, Node, Pool
from gpupool.protocol.rpc import GetLimits, SetLimits
from gpupool.util.keys import new_link_key
from tests.support.commands import run
from tests.support.processes import kill_under, processes_under, wait_for
from tests.support.relay import Relay
from tests.support.sshd import Sshd, new_key

TRANSPORTS = ["local", "ssh"]


def trust(host):
    """Add a host's key to the SSH settings that gpupool is pointed at."""
    with open(Path(os.environ["GPUPOOL_SSH_CONFIG"]).with_name("known_hosts"), "a") as known:
        known.write(f"[127.0.0.1]:{host.port} {host.host_key}\n")


class Machines:
    """Somewhere for nodes to run. `spec` declares them, and `runner` attaches to them with no engine.

    `path` and further keywords, such as `show` and `variables`, go to each `Sshd`. Local nodes have no use for them.
    """

    def __init__(self, folder, transport, nodes=2, gpus=2, python=sys.executable, path="/usr/bin:/bin", **host):
        self.folder, self.transport, self.count, self.gpus = Path(folder), transport, nodes, gpus
        self.folder.mkdir(parents=True, exist_ok=True)
        self.hosts, self.access = [], {}
        if transport == "ssh":
            key = new_key(self.folder / "key")
            self.hosts = [Sshd(self.folder / f"host-{index}", key, path, **host) for index in range(nodes)]
            self.access = {"identity_file": str(self.folder / "key"), "python": python}
            for each in self.hosts:
                trust(each)
        self._keys = Keys(client="", link=new_link_key())
        self._id = secrets.token_hex(6)

    def spec(self, **limits):
        where = {"hosts": [host.address for host in self.hosts]} if self.hosts else {"nodes": self.count}
        pool = gp.PoolSpec(cloud=self.transport, gpus_per_node=self.gpus, **where, **self.access)
        return gp.ClusterSpec(pools={"main": pool}, **limits)

    def root(self, index):
        return (self.hosts[index].home if self.hosts else self.folder) / f"node-{index}"

    def inventory(self, nodes=None):
        members = [
            Node(
                name=f"main-{index}",
                root=str(self.root(index)),
                usd_per_hour=0,
                first_device=0 if self.hosts else index * (self.gpus or 0),
                **({"host": "127.0.0.1", "port": self.hosts[index].port, "user": "root"} if self.hosts else {}),
            )
            for index in range(nodes or self.count)
        ]
        pool = Pool(name="main", cloud=self.transport, nodes=members, gpus_per_node=self.gpus, **self.access)
        return Inventory(name="test", id=self._id, pools=[pool], keys=self._keys)

    def runner(self, nodes=None):
        runner = gp.Runner(self.inventory(nodes))
        runner.wait_ready()
        return runner

    def run_on(self, index, *command):
        """Run a command with a node's view of the disks."""
        inside = ["nsenter", f"--mount=/proc/{self.hosts[index].process.pid}/ns/mnt"] if self.hosts else []
        return run(*inside, *command)

    def agent(self, index):
        agent = psutil.Process(int((self.root(index) / "agent.lock").read_text()))
        if str(self.root(index)) not in agent.cmdline():
            raise psutil.NoSuchProcess(agent.pid, msg="the agent has ended")
        return agent

    def processes(self, index):
        return processes_under(self.root(index))

    def job_processes(self):
        """All but the agents, their warm processes and a spare Ray cluster."""
        found = []
        for index in range(self.count):
            agent = self.agent(index)
            found += set(self.processes(index)) - {agent, *agent.children(), *self.spare_ray(index)}
        return found

    def spare_ray(self, index):
        """The processes of a node's unused Ray cluster. Their supervisor has been handed no job's variables yet."""
        found = []
        for warm in self.agent(index).children():
            with contextlib.suppress(psutil.NoSuchProcess, OSError):
                for supervisor in warm.children():
                    files = Path(f"/proc/{supervisor.pid}/fd").iterdir()
                    if any("-handover" in os.readlink(file) and not file.stat().st_size for file in files):
                        found += [supervisor, *supervisor.children(recursive=True)]
        return found

    def leftovers(self):
        """What is left of jobs that are over, but for their supervisors, which outlive them by a moment."""
        warm = {child.pid for index in range(self.count) for child in self.agent(index).children()}
        found = []
        for process in self.job_processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [] if process.ppid() in warm else [process.cmdline()]
        return found

    def wait_until_clear(self):
        wait_for(lambda: not self.job_processes(), 30, "the jobs' processes to be gone")

    @contextlib.contextmanager
    def line(self, index):
        """What carries later clients' connections to a node that is up. It has `cut_connections()`."""
        if self.hosts:
            yield self.hosts[index]
        else:
            with contextlib.closing(Relay(self.agent(index).cmdline()[-1])) as relay:
                yield relay

    def lose(self, index):
        """For good, as when a cloud takes a machine back."""
        if self.hosts:
            return self.hosts[index].stop()
        self.shut_out(index)
        kill_under(self.root(index))

    def shut_out(self, index):
        """No new client gets into this local node. Its agent and its jobs go on."""
        (self.root(index) / "start.lock").unlink()
        (self.root(index) / "start.lock").mkdir()

    def reboot(self, index):
        if self.hosts:
            self.hosts[index].stop()
            self.hosts[index].start()
        else:
            kill_under(self.root(index))

    def start_agent(self, index, prelude="", **variables):
        """Replace a local node's agent with one that runs `prelude` first, and has further variables."""
        command = json.loads((self.root(index) / "agent.command").read_text())
        self.reboot(index)
        # A killed agent's threads can hold its socket for a moment longer.
        wait_for(lambda: not answers(command[-1]))
        code = command.index("-c") + 1
        start = "from gpupool.node.agent import main"
        command[code] = command[code].replace(start, f"exec({prelude!r}); {start}")
        with open(self.root(index) / "agent.log", "ab") as log:
            subprocess.Popen(command, cwd=self.root(index), stderr=log, env={**os.environ, **variables})
        wait_for(lambda: answers(command[-1]))

    def close(self):
        for host in self.hosts:
            host.stop()
        kill_under(self.folder)


def change_limits(agent, in_use=False, **changes):
    """Change some of a node's limits. With `in_use`, its idle time counts from now."""
    agent.ask(replace(SetLimits.keeping(agent.ask(GetLimits(in_use))), **changes))


def as_json(inventory):
    """An inventory as text for another process, which reads it with `Inventory.load`."""
    return to_json(inventory).decode()


def client(inventory, code, **popen):
    """Another client process, in which `runner` is attached."""
    start = "import json, sys, gpupool as gp, gpupool.protocol.inventory as i\n"
    start += "runner = gp.Runner(i.Inventory.load(json.loads(sys.argv[1]))).__enter__()\n"
    command = [sys.executable, "-c", start + code, as_json(inventory)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen)
