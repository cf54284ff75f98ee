"""Machines that are mount namespaces, and nodes on them that can share a folder."""

import json
import os
import select
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil

import gpupool
from gpupool.protocol.failures import FailureKind, Refused
from gpupool.util.keys import new_link_key
from tests.support.commands import run
from tests.support.processes import kill_under

TOKEN = "the attempt's secret"
# The tests' own Python may lie where only root can go.
PYTHON = "/usr/bin/python3"


class Machine:
    """A mount namespace with a disk and a /dev/fuse of its own. All that runs there does so as `user`."""

    def __init__(self, rig, user, own_tmp):
        self.rig, self.user = rig, user
        base = rig.base
        command = ["unshare", "--mount", "--propagation=private", "sh", "-c", "echo; exec cat"]
        self.holder = rig.start(command)
        self.holder.stdout.readline()
        script = f"""
            mount -t tmpfs -o uid={user},gid={user},mode=700 none disk
            {f"mount -t tmpfs -o uid={user},gid={user},mode=700 none tmp" if own_tmp else ""}
            mknod -m 666 disk/fuse c 10 229
            mount --bind disk/fuse /dev/fuse
            mount --bind "$2" lib/gpupool
            mount --bind "$3" lib/psutil
        """
        self.as_root("sh", "-ec", f'cd "$1"{script}', "-", base, *gpupool.__path__, *psutil.__path__)

    def _entering(self):
        return ["nsenter", "--mount", f"--target={self.holder.pid}"]

    def command(self, *command):
        return [*self._entering(), f"--setuid={self.user}", f"--setgid={self.user}", *map(str, command)]

    def as_root(self, *command):
        return run(*self._entering(), *command).stdout

    def rank_command(self, code, python=PYTHON):
        """The command that runs Python code in the shared folder."""
        return self.command(python, "-uc", f"import os, sys\nos.chdir({str(self.rig.mount_point)!r})\n{code}")

    def rank(self, code, python=PYTHON):
        return run(*self.rank_command(code, python), timeout=60).stdout.strip()

    def ls(self, folder):
        return sorted(run(*self.command("ls", "-A", folder)).stdout.splitlines())

    def sshfs_mounts(self):
        mounts = Path(f"/proc/{self.holder.pid}/mounts").read_text().splitlines()
        return [line for line in mounts if "fuse.sshfs" in line and self.rig.base.name.split()[0] in line]

    def node(self, name="node", path=os.defpath):
        return Node(self, name, path)


class Node:
    """A process that runs `sharing_node.py`."""

    def __init__(self, machine, name, path):
        self.machine, self.rig = machine, machine.rig
        lib = self.rig.base / "lib"
        command = [PYTHON, lib / "sharing_node.py", self.rig.base / "disk" / name, lib / "link.pem"]
        self.process = self.rig.start(machine.command("env", f"PATH={path}", f"PYTHONPATH={lib}", *command))

    def send(self, *order):
        self.process.stdin.write(json.dumps(order, default=str) + "\n")
        self.process.stdin.flush()

    def answers_within(self, seconds):
        return bool(select.select([self.process.stdout], [], [], seconds)[0])

    def answer(self, seconds=30):
        assert self.answers_within(seconds), f"No answer in {seconds} s"
        answer = json.loads(self.process.stdout.readline())
        if "refused" in answer:
            raise Refused(answer["refused"], FailureKind(answer["kind"]))
        assert "fault" not in answer
        return answer["value"]

    def ask(self, *order):
        self.send(*order)
        return self.answer()

    def start_to_join(self, port, may_install=False, token=TOKEN):
        self.send("join", token, port, self.rig.mount_point, may_install)

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)


class Rig:
    """The folders that machines have at the same paths: `disk` is each one's own, and `common` is not."""

    def __init__(self):
        self.base = Path(tempfile.mkdtemp(prefix="gpupool-sharing-", suffix=" a, b"))
        self.base.chmod(0o755)
        for name in "disk", "tmp", "common", "lib/gpupool", "lib/psutil":
            (self.base / name).mkdir(parents=True)
        (self.base / "lib" / "link.pem").write_text(new_link_key())
        shutil.copy(Path(__file__).with_name("sharing_node.py"), self.base / "lib")
        self.folder = self.base / "disk" / "job"
        self.mount_point = self.base / "tmp" / "run"
        self._processes = []

    def start(self, command):
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=self.base)
        self._processes.append(process)
        return process

    def machine(self, user=0, own_tmp=True):
        return Machine(self, user, own_tmp)

    def nodes(self, count, user=0):
        """Nodes on a machine each."""
        return [self.machine(user).node() for _ in range(count)]

    def share(self, nodes, folder=None, token=TOKEN):
        """Have the first node offer a folder, and all join. Returns the path that each has it at."""
        nodes[0].ask("offer", token, folder or self.folder, len(nodes))
        port = nodes[0].ask("port")
        for node in nodes:
            node.start_to_join(port, token=token)
        return [Path(node.answer()) for node in nodes]

    def leave(self, nodes):
        for node in nodes:
            node.send("leave")
        for node in nodes:
            node.answer()

    def close(self):
        kill_under(self.base)
        for process in self._processes:
            process.kill()
            process.communicate()
        shutil.rmtree(self.base)
