"""The process that holds the way to a node's agent open: ssh, or for a local node the bootstrap itself."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

from gpupool.inventory import Node, Pool
from gpupool.proxy import exempt_loopback
from gpupool.runner import program
from gpupool.runner.faults import Dropped, Unfit, Unreachable
from gpupool.ssh import RUN_FROM_INPUT, explain, remote_python, ssh_command, ssh_program

# A local agent outlives its client and serves others, so it inherits the machine's settings and no secrets.
_INHERITED = re.compile(
    r"(PATH|HOME|USER|LOGNAME|SHELL|LANG|TZ|TMPDIR|LD_LIBRARY_PATH|HF_HOME|TORCH_HOME|DOCKER_HOST|DO_NOT_TRACK)$"
    r"|(LC|XDG|CUDA|NCCL|GLOO|SSL_CERT|CONTAINERS)_|\w+_CA_BUNDLE$|(?i:(https?|no)_proxy$)"
)


def _end(process: subprocess.Popen[bytes], scratch: Path, owner: int) -> None:
    if os.getpid() == owner:
        process.terminate()
        process.communicate()
        shutil.rmtree(scratch, ignore_errors=True)


class Connection:
    def __init__(self, pool: Pool, node: Node, client_key: str) -> None:
        self.pool, self.node = pool, node
        # Short, because it holds sockets.
        self._scratch = scratch = Path(tempfile.mkdtemp(prefix="gp-", dir="/tmp"))
        env = None
        if node.host:
            command = ssh_command(pool, node, client_key, scratch)
            command += ["-T", "-M", "-S", f"{scratch}/ssh", "-oClearAllForwardings=yes"]
            command += ["--", node.host, remote_python(pool)]
        else:
            command = [sys.executable, *RUN_FROM_INPUT]
            env = {name: value for name, value in os.environ.items() if _INHERITED.match(name)}
            exempt_loopback(env)
        with open(scratch / "errors", "wb") as errors:
            # In its own session, so that Ctrl-C leaves it there to cancel the job through.
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, env=env, start_new_session=True
            )
        self.close = weakref.finalize(self, _end, self._process, scratch, os.getpid())

    def agent_socket(self, patient: bool) -> str:
        """Start the agent if there is none, and return the socket on this machine that leads to it."""
        path = self._bootstrap(patient)
        if not self.node.host:
            return path
        (self._scratch / "key").unlink(missing_ok=True)
        self.forward("-L", f"{self._scratch}/agent:{path}")
        return f"{self._scratch}/agent"

    def _bootstrap(self, patient: bool) -> str:
        node = self.node
        order = {"root": node.root, "program": program.digest(), "boots": self.pool.on_cloud, "patient": patient}
        self._write(f"{json.dumps(program.bootstrap())}\n{json.dumps(order)}\n".encode())
        # A login shell may print lines of its own.
        for line in self._process.stdout or ():
            answer = json.loads(line.removeprefix(b"gpupool ")) if line.startswith(b"gpupool {") else {}
            if answer.get("send"):
                self._write(b"%d\n%s" % (len(program.archive()), program.archive()))
            elif "error" in answer:
                raise Unfit(f"Node {node.name} is unfit: {answer['error']}")
            elif "socket" in answer:
                return answer["socket"]
        self._process.wait()
        said = (self._scratch / "errors").read_text(errors="replace")
        fault = Dropped if re.search(r"Connection (closed|reset)|\A\s*\Z", said) else Unreachable
        raise fault(f"Node {node.name} ({node.host or 'local'}) cannot be reached: {explain(said)}")

    def _write(self, data: bytes) -> None:
        if self._process.stdin:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(data)
                self._process.stdin.flush()

    def forward(self, flag: str, route: str) -> str:
        """Add a tunnel, as ssh's `-L` or `-R` describes it. Returns the port, if the node chose one."""
        command = ["ssh", "-F", os.devnull, "-S", f"{self._scratch}/ssh", "-O", "forward", flag, route, "node"]
        done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
        if done.returncode:
            problem = f"would not open a tunnel: {done.stderr.strip()}"
            raise Unreachable(f"Node {self.node.name} {problem}. The port must be free, and forwarding allowed.")
        return done.stdout

    def shell(self, command: list[str]) -> list[str]:
        if not self.node.host:
            return command or [os.environ.get("SHELL", "sh")]
        shared = ["-S", f"{self._scratch}/ssh", "-oControlMaster=no", "-oLogLevel=ERROR"]
        return [*ssh_program(), *shared, "--", self.node.host, *([shlex.join(command)] if command else [])]
