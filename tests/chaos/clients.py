"""The user's side: commands and API calls, each in a process that can be killed.

They are forked, because a new interpreter's imports would cost more than most of them do.
"""

import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path

import gpupool as gp
from gpupool.cli import main as command_line
from gpupool.protocol.codec import encode

WATCH_SECONDS = 1


def _let_go_of_inherited_files():
    """The parent's sockets must not be shared. Their numbers stay taken, since inherited objects will close them."""
    null = os.open(os.devnull, os.O_RDWR)
    for number in map(int, os.listdir("/proc/self/fd")):
        if number > 2 and number != null:
            os.dup2(null, number, inheritable=False)


class Client:
    """A forked process that calls `work(tell)`. What it tells, as JSON, outlasts a kill."""

    def __init__(self, title, folder, work):
        self.title, self.folder = title, folder
        self.began = time.monotonic()
        self._code = None
        self._told = []
        folder.mkdir(parents=True)
        (folder / "told").touch()
        (folder / "output").touch()
        sys.stdout.flush()
        self.pid = os.fork()
        if not self.pid:
            self._be_client(work)

    def _be_client(self, work):
        code = 1
        try:
            _let_go_of_inherited_files()
            output = os.open(self.folder / "output", os.O_WRONLY | os.O_APPEND)
            os.dup2(output, 1)
            os.dup2(output, 2)
            work(self._tell)
            code = 0
        except SystemExit as leaving:
            code = leaving.code or 0
        except gp.GpuPoolError as error:
            print(f"{type(error).__name__}: {error}")
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(code if isinstance(code, int) else 1)

    def _tell(self, kind, value=None):
        with open(self.folder / "told", "a") as file:
            file.write(json.dumps([kind, value]) + "\n")

    def told(self, kind):
        whole_lines = (self.folder / "told").read_text().split("\n")[:-1]
        self._told += map(json.loads, whole_lines[len(self._told) :])
        return [value for each, value in self._told if each == kind]

    @property
    def code(self):
        """The exit status, or None while it runs."""
        if self._code is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                self._code = os.waitstatus_to_exitcode(status)
        return self._code

    @property
    def is_over(self):
        return self.code is not None

    @property
    def output(self):
        return (self.folder / "output").read_text(errors="replace")

    def kill(self):
        """Only the client itself, so an engine that it started goes on."""
        if not self.is_over:
            os.kill(self.pid, signal.SIGKILL)
            self._code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


class Clients:
    """Starts clients on the stack `lab`, and keeps them all for the checks and the report."""

    def __init__(self, folder, witness_address):
        self.folder, self._witness_address = folder, witness_address
        self.all = []
        self.runner = None
        """This process never connects with it, so each client makes its own connections."""

    def attach(self):
        self.runner = gp.attach("lab")
        self.runner.close()

    def told(self, kind):
        return [value for client in self.all for value in client.told(kind)]

    def _start(self, title, work):
        client = Client(title, self.folder / str(len(self.all)), work)
        self.all.append(client)
        return client

    def command(self, *arguments):
        def work(tell):
            sys.argv = ["gpupool", *arguments]
            command_line()

        return self._start(f"gpupool {' '.join(arguments)}", work)

    def submit(self, job):
        def work(tell):
            arguments = [*self._witness_address, job.style, job.long_ranks]
            options = {"gpus": job.nodes, "nodes": job.nodes, "retries": job.retries, "torch": False}
            submitted = self.runner.launch("train.py", arguments, **options)
            tell("head", [submitted.id, submitted.record.head])
            tell("accepted", submitted.id)
            print("Accepted as", submitted.id)

        return self._start(f"submit {job}", work)

    def next_fetch_folder(self):
        """Each fetch has a folder of its own, so that a later one cannot mend what it brought."""
        return Path("gpupool_runs", f"fetch-{len(self.all)}")

    def fetch(self, job_id):
        target = self.next_fetch_folder()

        def work(tell):
            job = self.runner.job(job_id)
            tell("fetching", encode(job.record))
            job.fetch(target)
            tell("fetching", encode(job.record))

        return self._start(f"fetch {job_id} to {target}", work)

    def watch(self):
        """A client that brings the nodes back as `up` does, and then lists the jobs until it is killed."""

        def work(tell):
            _call_and_print_failure(self.runner.wait_ready)
            while True:
                jobs = _call_and_print_failure(self.runner.jobs)
                tell("listing", None if jobs is None else [encode(job.record) for job in jobs])
                time.sleep(WATCH_SECONDS)

        return self._start("watch", work)


def _call_and_print_failure(call):
    try:
        return call()
    except Exception as error:
        print(f"{type(error).__name__}: {error}", flush=True)
        return None
