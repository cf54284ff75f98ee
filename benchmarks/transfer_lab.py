"""Two SSH hosts and a slow bucket, and the transfers between them. Each is timed, and checked to have arrived whole."""

import collections
import contextlib
import hashlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import gpupool as gp
from benchmarks.measure import seconds
from gpupool.protocol.inventory import Storage, Volume
from gpupool.runner.nodes import wheels
from tests.support.pools import Machines
from tests.support.processes import having, wait_for
from tests.support.watchdogs import metadata_server

PROGRAMS = Path(__file__).with_name("programs")
BUCKET = "s3://bench"
KEYS = {"AccessKeyId": "bench", "SecretAccessKey": "bench"}
HEAD, WORKER = 0, 1
_numbers = itertools.count()


def digests(folder):
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    found = {}
    for path in files:
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
        found[str(path.relative_to(folder))] = digest.hexdigest()
    return found


class Files:
    """So many files of random bytes, a hundred to a folder."""

    def __init__(self, folder, count, size):
        self.folder = folder
        for number in range(count):
            (folder / str(number // 100)).mkdir(parents=True, exist_ok=True)
            with open(folder / str(number // 100) / f"{number}.bin", "wb") as file:
                file.writelines(os.urandom(min(size - start, 1 << 20)) for start in range(0, size, 1 << 20))
        self.digests = digests(folder)

    def check(self, found):
        assert found == self.digests, f"{len(found)} files arrived, which are not the {len(self.digests)} that left"

    def check_and_remove(self, folder):
        self.check(digests(folder))
        shutil.rmtree(folder)


def settled_seconds(work):
    """Its time, with nothing left for the disk to write from before."""
    os.sync()
    return seconds(work)


class SlowBucket:
    """The bucket's server, as a benchmark looks into it."""

    def __init__(self, port):
        self.endpoint = f"http://127.0.0.1:{port}"

    def _ask(self, path, method="GET"):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(f"{self.endpoint}/-/{path}", method=method)) as reply:
            return json.load(reply)

    def counts(self):
        return collections.Counter(self._ask("counts"))

    def digests(self, folder):
        return self._ask(f"digests?prefix={folder}/")

    def remove(self, folder):
        self._ask(f"objects?prefix={folder}/", "DELETE")

    def upload(self, command, files):
        """Copy files here with another program. Returns its time, and their folder in the bucket."""
        folder = f"data/{next(_numbers)}"
        took = settled_seconds(lambda: subprocess.run([*command, files.folder, f"{BUCKET}/{folder}/"], check=True))
        files.check(self.digests(folder))
        return took, folder

    def download(self, command, files, folder):
        copy = files.folder.with_name("copy")
        took = settled_seconds(lambda: subprocess.run([*command, f"{BUCKET}/{folder}/", copy], check=True))
        files.check_and_remove(copy)
        return took


def _role(path):
    return json.dumps(KEYS) if path.endswith("/bench") else "bench"


@contextlib.contextmanager
def slow_bucket(delay):
    """A bucket, with the variables that lead this process and its children to it, and to a role for it."""
    command = [sys.executable, PROGRAMS / "slow_bucket.py", str(delay)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            bucket = SlowBucket(int(server.stdout.readline()))
            variables = {"AWS_ACCESS_KEY_ID": KEYS["AccessKeyId"], "AWS_SECRET_ACCESS_KEY": KEYS["SecretAccessKey"]}
            variables |= {"AWS_ENDPOINT_URL": bucket.endpoint, "AWS_REGION": "us-east-1"}
            with mock.patch.dict(os.environ, variables), metadata_server(_role):
                yield bucket
        finally:
            server.kill()


class Lab:
    """Runs each job on the worker. The head is kept busy with a job that sleeps."""

    def __init__(self, machines, bucket):
        self.machines, self.bucket = machines, bucket
        busy = gp.function(time.sleep, gpus=1).submit(24 * 3600)
        wait_for(lambda: busy.status() == "running")
        self._run(gp.function(int, gpus=1))

    def _run(self, function, *arguments):
        job = function.submit(*arguments)
        assert job.wait() == "succeeded", job.record.error
        assert job.record.nodes == [f"main-{WORKER}"], job.record.nodes
        return job

    def _write(self, files, into, **options):
        """A job that writes in no time, by renaming a folder of links. Returns it, and its time from submission."""
        prepared = self.machines.hosts[WORKER].home / "prepared"
        shutil.copytree(files.folder, prepared, copy_function=os.link)

        @gp.function(gpus=1, **options)
        def write():
            os.rename(prepared, os.path.expandvars(f"{into}/files"))

        os.sync()
        began = time.perf_counter()
        return self._run(write), time.perf_counter() - began

    def save(self, files):
        """A job that has these files as its output, and its time. `fetch` checks them."""
        job, took = self._write(files, "$GPUPOOL_OUTPUT_DIR")
        assert not job.record.kept_on
        return job, took

    def fetch(self, job, files):
        copy = files.folder.with_name("copy")
        took = settled_seconds(lambda: job.fetch(copy))
        files.check_and_remove(copy / "files")
        shutil.rmtree(copy)
        if self.bucket:
            self.bucket.remove(f"jobs/{job.id}/saved/pieces")
        return took

    def write_volume(self, files):
        name = str(next(_numbers))
        _, took = self._write(files, "data", data={"data": f"volume:bench/{name}"})
        files.check(self.bucket.digests(f"volume/{name}/files"))
        self.bucket.remove(f"volume/{name}")
        return took

    def read(self, files, folder):
        """The time from a job's submission to its first line, with a folder of the bucket as its data."""
        look = gp.function(lambda: (time.time(), digests("data")), gpus=1, data={"data": f"{BUCKET}/{folder}"})
        os.sync()
        began = time.time()
        started, found = self._run(look).result()
        files.check(found)
        return started - began

    def empty_cache(self):
        for copy in self.machines.root(WORKER).glob("cache/copies/*"):
            shutil.rmtree(copy)

    def processes(self, index):
        """A node's agent, and then its buckets' processes."""
        agent = self.machines.agent(index)
        return [agent, *having("object_store", agent.children())]


@contextlib.contextmanager
def lab_with(bucket, folder):
    """New hosts, whose stack has this bucket, or none."""
    variables = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    machines = Machines(folder.parent / f"machines-{next(_numbers)}", "ssh", gpus=1, variables=variables)
    inventory, pins = machines.inventory(), wheels.pins("s3" if bucket else None)
    if bucket:
        inventory.storage = {"ssh": Storage(url=f"{BUCKET}/", region="us-east-1")}
        inventory.volumes = {"bench": Volume(url=f"{BUCKET}/volume", region="us-east-1")}
    account = SimpleNamespace(credentials=lambda _: KEYS)
    try:
        # Only a cloud's nodes get the libraries for a bucket as they start.
        with mock.patch.object(wheels, "pins", lambda _: pins), gp.Runner(inventory, account) as runner:
            runner.wait_ready()
            yield Lab(machines, bucket)
    finally:
        machines.close()
        shutil.rmtree(machines.folder, ignore_errors=True)
