"""The machines of one seed, and the ways to break them: two SSH hosts, or a pool on the emulated GCP."""

import contextlib
import errno
import json
import os
import shutil
import struct
import sys
import time
from pathlib import Path

import psutil

from tests.chaos.plan import IDLE_TIMEOUT, SLOTS_PER_NODE, TTL
from tests.support import cloud_ranges
from tests.support.commands import run
from tests.support.processes import commands_of, having, on_each, processes_under, wait_for
from tests.support.sshd import Sshd, new_key

HOST_NAMES = ["host-0", "host-1"]


def write_definition(project, pool):
    (project / "stacks").mkdir(parents=True)
    definition = {"pools": {"main": pool}, "idle_timeout": IDLE_TIMEOUT, "ttl": TTL}
    (project / "stacks" / "lab.yaml").write_text(json.dumps(definition))


def mount_small_disk(folder):
    """It goes with the seed's mount namespace."""
    folder.mkdir(parents=True, exist_ok=True)
    run("mount", "-t", "tmpfs", "-o", "size=32m,mode=755", "tmpfs", folder)


def fill_disk(folder):
    """Take all the free space of a small disk, with the file `ballast`."""
    assert folder.is_mount(), f"{folder} is no disk of its own"
    with open(folder / "ballast", "ab", buffering=0) as ballast:
        try:
            while True:
                ballast.write(bytes(2**20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise


class Clock:
    """One node's wall clock, for the processes that preload `library`. See clock.c."""

    def __init__(self, folder, compiled):
        folder.mkdir()
        self.library = Path(shutil.copy(compiled, folder))
        self._file = folder / "jump"
        self._file.write_bytes(struct.pack("qq", 0, 0))

    def jump(self, seconds):
        # In the future, so that no file's time changes after a process has read it.
        at = int(time.time()) + 2
        with self._file.open("r+b") as file:
            file.write(struct.pack("qq", at, seconds))
        wait_for(lambda: time.time() > at)


class Hosts:
    """Two real sshd hosts, each on a small disk. The stack names them by alias, so that its state holds no port."""

    witness_host = "127.0.0.1"
    pool = {"cloud": "ssh", "hosts": HOST_NAMES, "gpus_per_node": SLOTS_PER_NODE, "python": sys.executable}

    def __init__(self, folder, compiled_clock):
        folder.mkdir()
        public_key = new_key(folder / "key")
        self.hosts, self.clocks = [], []
        config = Path(os.environ["GPUPOOL_SSH_CONFIG"])
        settings = known = ""
        for name in HOST_NAMES:
            mount_small_disk(folder / name)
            clock = Clock(folder / name / "clock", compiled_clock)
            host = Sshd(folder / name, public_key, variables={"LD_PRELOAD": clock.library})
            self.hosts.append(host)
            self.clocks.append(clock)
            settings += f"Host {name}\nHostName 127.0.0.1\nPort {host.port}\nUser root\nIdentityFile {folder}/key\n"
            known += f"[127.0.0.1]:{host.port} {host.host_key}\n"
        # The default key exchange would take a third of a seed's CPU time.
        config.write_text(f"UserKnownHostsFile {folder}/known_hosts\nKexAlgorithms curve25519-sha256\n{settings}")
        (folder / "known_hosts").write_text(known)

    def processes(self, index):
        return processes_under(self.hosts[index].home)

    def still_running(self):
        found = []
        for index, name in enumerate(HOST_NAMES):
            for command in commands_of(self.processes(index)).values():
                found.append(f"{name}: {' '.join(command)[:200]}")
        return found

    def stop_ssh(self, index):
        host = self.hosts[index]
        if host.process.poll() is None:
            # A listener that is suspended accepts no connection while the others are cut.
            psutil.Process(host.process.pid).suspend()
            host.cut_connections()
            host.process.kill()
            host.process.wait()

    def start_ssh(self, index):
        if self.hosts[index].process.poll() is not None:
            self.hosts[index].start()

    def kill_node(self, index):
        """A reboot. The disk stays."""
        self.hosts[index].stop()
        self.hosts[index].start()

    def node_folders(self):
        return [folder for host in self.hosts for folder in host.home.glob(".gpupool/nodes/*/*")]


class Cloud:
    """Instances of the emulated GCP, booted from their user-data."""

    def __init__(self, cloud, fleet, witness_host):
        self.cloud, self.fleet, self.witness_host = cloud, fleet, witness_host
        self.nodes, self.clocks = [], []

    @staticmethod
    def pool(nodes):
        return {"cloud": "gcp", "gpu": f"l4:{SLOTS_PER_NODE}", "nodes": nodes, "regions": ["us-central1"]}

    def take_over(self, nodes, compiled_clock):
        """Give each booting node a clock of its own. No client has connected yet, so its agent starts with it."""
        self.nodes = nodes
        wait_for(lambda: len(self.fleet.hosts) >= len(nodes), what="the hosts to boot")
        for host in map(self.fleet.host, nodes):
            clock = Clock(host.path("/opt/clock"), compiled_clock)
            self.clocks.append(clock)
            host.run("sh", "-c", f"echo /opt/clock/{clock.library.name} >/etc/ld.so.preload")
            wait_for(host.path("/run/systemd/private").exists, what="systemd")
            # The watchdog has the clock too, even if it was quicker.
            host.run("sh", "-c", "systemctl try-restart gpupool-watchdog.service || true")

    def name_of(self, index):
        return self.nodes[index].name

    def _host(self, index):
        """None once the node has ended."""
        host = self.fleet.host(self.nodes[index])
        return host if host.process.poll() is None else None

    def is_up(self, index):
        return self._host(index) is not None

    def processes(self, index):
        with contextlib.suppress(psutil.NoSuchProcess):
            if host := self._host(index):
                return psutil.Process(host.process.pid).children(recursive=True)
        return []

    def still_running(self):
        return [instance.id for instance in self.cloud.instances()]

    def holdings(self):
        """The instances and buckets."""
        return {*self.still_running(), *self.cloud.storage.buckets}

    def stop_ssh(self, index):
        self._run_if_up(index, "systemctl", "stop", "ssh.service")
        on_each(having("sshd", self.processes(index)), psutil.Process.kill)

    def start_ssh(self, index):
        self._run_if_up(index, "systemctl", "start", "ssh.service")

    def _run_if_up(self, index, *command):
        if host := self._host(index):
            try:
                host.run(*command)
            except (AssertionError, psutil.NoSuchProcess):
                wait_for(lambda: not self.is_up(index), what=f"the node on which {command} failed to have ended")

    def kill_node(self, index):
        """The cloud takes the instance and its disk, with no notice."""
        if self.nodes[index].instance_id in self.still_running():
            self.cloud.terminate(self.nodes[index].instance_id)
        wait_for(lambda: not self.is_up(index), what="the instance to stop")

    def stored_records(self):
        """The jobs' records in the bucket, by id."""
        return {
            name.removeprefix("records/"): json.loads(content)
            for objects in [*self.cloud.storage.objects.values()]
            for name, content in [*objects.items()]
            if name.startswith("records/")
        }

    def node_folders(self):
        """gpupool's folder on each node that is up."""
        hosts = filter(None, map(self._host, range(len(self.nodes))))
        return [host.path("/var/lib/gpupool/node") for host in hosts]


class Range(Cloud):
    """A pool that sizes itself. Node 0 is its head, and node 1 the oldest that the head has launched."""

    @staticmethod
    def pool(nodes):
        return Cloud.pool(f"1..{nodes}") | {"capacity": "spot", "release_after": "5s"}

    def _running(self, instances):
        hosts = [self.fleet.hosts.get((each.id, each.private_ip)) for each in instances]
        return [host for host in hosts if host and host.process.poll() is None]

    def _host(self, index):
        if index == 0:
            return super()._host(0)
        joined = cloud_ranges.having_file(self.fleet, f"{cloud_ranges.NODE_ROOT}/settings.json")
        return next(iter(self._running(joined)), None)

    def name_of(self, index):
        if index and (host := self._host(index)):
            return json.loads(host.path(f"{cloud_ranges.NODE_ROOT}/settings.json").read_text())["name"]
        return None if index else super().name_of(0)

    def holdings(self):
        """Launched nodes come and go by themselves."""
        return super().holdings() - {each.id for each in cloud_ranges.launched(self.cloud)}

    def kill_node(self, index):
        if host := self._host(index):
            if host.instance.id in self.still_running():
                self.cloud.terminate(host.instance.id)
            host.process.wait()

    def give_notice(self):
        """The cloud is about to take back all launched nodes."""
        self.fleet.noticed.update(each.id for each in cloud_ranges.launched(self.cloud))

    def node_folders(self):
        return [Path(f"{host.written}{cloud_ranges.NODE_ROOT}") for host in self._running(self.cloud.instances())]
