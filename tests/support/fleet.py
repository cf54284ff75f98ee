"""Boots a host for each instance of an emulated cloud, from its real user-data, in namespaces of its own."""

import contextlib
import itertools
import os
import subprocess
import sys
import sysconfig
import tempfile
import threading
from pathlib import Path

import psutil

from tests.provision import REPOSITORY
from tests.support.cards import IDLE, Cards
from tests.support.commands import run
from tests.support.metadata import serve_metadata
from tests.support.processes import wait_for

BOOT = REPOSITORY / "tests" / "emulators" / "host" / "boot"
GATEWAY = "192.0.2.1"
_serial = itertools.count()


def ip(*commands, inside=None):
    enter = ["nsenter", f"--net=/proc/{inside}/ns/net"] if inside else []
    subprocess.run([*enter, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def new_control_group():
    """A group below this process's own, for one host's systemd to manage."""
    mount = next(each.mountpoint for each in psutil.disk_partitions(all=True) if each.fstype == "cgroup2")
    own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    return Path(tempfile.mkdtemp(prefix="gpupool-host-", dir=Path(mount, own)))


class Snapshot:
    """What a host has written to its disk, as it is now. It lies in a mount namespace that a process holds open."""

    def __init__(self, folder, host):
        self.folder = folder
        folder.mkdir(parents=True)
        # A file may go while it is copied, as on any disk that is in use.
        script = 'mount -t tmpfs tmpfs "$1"; cp -a "$0/." "$1"; echo copied; read -r _'
        command = ["unshare", "--mount", "sh", "-c", script, host.written, folder]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.process.stdout.readline()
        self.files = Path(f"/proc/{self.process.pid}/root{folder}")

    def close(self):
        self.process.communicate()


class Host:
    """An instance that runs systemd, cloud-init and sshd. Its process ends when it powers off."""

    def __init__(self, folder, instance, settings, snapshot=None, real_uv=False):
        self.instance, self.folder, self.cable = instance, folder, f"cable{next(_serial)}"
        folder.mkdir(parents=True)
        (folder / "user-data").write_text(instance.user_data)
        (folder / "settings").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        self.cards = Cards(folder / "cards", [IDLE] * settings["GPUS"])
        unshare = ["unshare", "--mount", "--net", "--pid", "--uts", "--ipc", "--fork", "--kill-child", "--mount-proc"]
        with open(folder / "console", "w") as console:
            command = [*unshare, BOOT, folder, sys.base_prefix, sys.prefix, self.cards.folder]
            env = {**os.environ, "REAL_UV": "1" if real_uv else "", "BAKED": str(snapshot.folder) if snapshot else ""}
            if snapshot:
                command = ["nsenter", f"--mount=/proc/{snapshot.process.pid}/ns/mnt", *command]
            self.process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=console, stderr=console)
        self._nspawn = wait_for(psutil.Process(self.process.pid).children)[0]
        self._control_group = new_control_group()
        (self._control_group / "cgroup.procs").write_text(str(self._nspawn.pid))
        if instance.public_ip:
            self._plug_in()
        self.process.stdin.close()

    def _plug_in(self):
        instance = self.instance
        ip(
            f"link add {self.cable} type veth peer name eth0 netns {self.process.pid}",
            f"link set {self.cable} master fleet up",
            f"route replace {instance.public_ip} dev fleet",
        )
        ip(
            f"address add {instance.private_ip}/16 dev eth0",
            f"address add {instance.public_ip}/32 dev eth0",
            "link set lo up",
            "link set eth0 up",
            f"route add {GATEWAY} dev eth0 src {instance.public_ip}",
            inside=self.process.pid,
        )

    def _systemd(self):
        for child in self._nspawn.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if child.name() == "systemd":
                    return child

    @property
    def written(self):
        """Where this machine sees all that the host has written to its disk."""
        return Path(f"/proc/{self.process.pid}/root{self.folder}/disk/upper")

    def path(self, name):
        """Where this machine sees one of the host's files."""
        return Path(f"/proc/{wait_for(self._systemd).pid}/root{name}")

    def run(self, *command, **options):
        """Run a command on the host, as its root."""
        enter = ["nsenter", "--all", "--root", "--wd", f"--target={wait_for(self._systemd).pid}"]
        return run(*enter, *command, env={"PATH": "/usr/local/bin:/usr/sbin:/usr/bin"}, **options)

    def stop(self):
        self.process.kill()
        self.process.wait()
        if self._control_group.exists():
            wait_for(lambda: "populated 0" in (self._control_group / "cgroup.events").read_text())
            for group, _, _ in os.walk(self._control_group, topdown=False):
                os.rmdir(group)


class Fleet:
    """The cloud has to listen on every address of the test's network."""

    def __init__(self, cloud, folder, gpus=1, reaches_runcmd=True, real_uv=False, registry=None):
        self.cloud, self.folder, self.gpus = cloud, Path(folder), gpus
        self.reaches_runcmd = reaches_runcmd
        """False makes each boot fail: cloud-init never gets to its last stage."""
        self.real_uv, self.registry = real_uv, registry
        self.has_power = True
        """False holds back the boot of new instances."""
        self.hosts = {}
        self.images = {}
        """The Snapshot behind each of the account's own images, by name."""
        self.noticed, self.in_maintenance = set(), set()
        """The ids of the instances that have a spot notice, and GCP's warning of maintenance."""
        self._over = threading.Event()

    def __enter__(self):
        ip(
            # Otherwise it borrows a cable's address. When that host goes, the others lose the cloud for up to a minute.
            "link add fleet address 02:00:00:00:00:01 type bridge",
            f"address add {GATEWAY}/32 dev fleet",
            "link set fleet up",
        )
        self._server = serve_metadata(GATEWAY, self._metadata)
        self.cloud.on_capture = self._capture
        self._keeper = threading.Thread(target=self._keep, daemon=True)
        self._keeper.start()
        return self

    def __exit__(self, *_):
        self._over.set()
        self._keeper.join()
        for host in self.hosts.values():
            host.stop()
        for snapshot in self.images.values():
            snapshot.close()
        self._server.shutdown()
        ip("link delete fleet")

    def _capture(self, instance_id, image):
        host = [host for (name, _), host in self.hosts.items() if name == instance_id][-1]
        if earlier := self.images.get(image):
            earlier.close()
        self.images[image] = Snapshot(self.folder / f"image-{next(_serial)}", host)

    def host(self, node):
        return self.hosts[node.instance_id, node.private_host]

    @contextlib.contextmanager
    def unreachable(self, node):
        ip(f"route delete {node.host}")
        try:
            yield
        finally:
            ip(f"route add {node.host} dev fleet")

    def _metadata(self, address, path):
        instance = next((each for each in self.cloud.instances() if each.public_ip == address), None)
        if instance and instance.id in self.noticed and path.endswith(("/instance-action", "/preempted")):
            return "TRUE"
        if instance and path.endswith("/maintenance-event"):
            return "TERMINATE_ON_HOST_MAINTENANCE" if instance.id in self.in_maintenance else "NONE"
        return instance and self.cloud.metadata(instance, path)

    def _settings(self):
        cloud, metadata = f"http://{GATEWAY}:{self.cloud.port}", f"{GATEWAY}:{self._server.server_port}"
        return {
            **{"AWS_ENDPOINT_URL": cloud, "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://{metadata}"},
            **{"STORAGE_EMULATOR_HOST": cloud, "GOOGLE_COMPUTE_CUSTOM_ENDPOINT": f"{cloud}/compute/v1/"},
            **{"GCE_METADATA_HOST": metadata, "GPUS": self.gpus, "PYTHON": sys.executable},
            "GOOGLE_SECRET_MANAGER_CUSTOM_ENDPOINT": f"{cloud}/v1/",
            "PACKAGES": sysconfig.get_path("purelib"),
            "RETRY_PAUSES": 0,
            "REGISTRY": f"http://{GATEWAY}:{self.registry.front_port}" if self.registry else "",
        }

    def _keep(self):
        while not self._over.wait(0.2):
            live = {(each.id, each.private_ip): each for each in self.cloud.instances()}
            for key, instance in live.items():
                if key not in self.hosts and not self.has_power:
                    continue
                if key not in self.hosts:
                    if not self.reaches_runcmd:
                        instance.user_data = instance.user_data.partition("\nruncmd:")[0]
                    folder, disk = self.folder / str(len(self.hosts)), self.images.get(instance.image)
                    self.hosts[key] = Host(folder, instance, self._settings(), disk, self.real_uv)
                elif self.hosts[key].process.poll() is not None:
                    self.cloud.shut_down(instance)
            for key in self.hosts.keys() - live.keys():
                self.hosts[key].stop()
