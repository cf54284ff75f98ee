"""Records what a release stores, as samples that every later release must open.

Run it as root from the repository's root, with the interpreter that has the release installed:

    .venv/bin/python -m scripts.record_release tests/stacks/stored/VERSION [KIND ...] [--commit COMMIT]

The kinds are local, aws and gcp, which are stacks that the installed release makes, and package and programs, which
come from git. The cloud stacks come up on the emulators, so every key in a sample is a throwaway.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import urllib.request
from pathlib import Path
from unittest import mock

import gpupool as gp
from tests.emulators.gcp import USER_TOKEN
from tests.provision import REPOSITORY
from tests.support.commands import gpupool, run
from tests.support.isolation import leave_network, use_scratch_settings
from tests.support.processes import kill_under, wait_for
from tests.support.recordings import PYTHON, ROOT, RecordedAws, RecordedGcp
from tests.support.releases import PACKAGE, record_package, record_programs

IMAGE = "apt: [ffmpeg]\npip: [torch==2.13.0]\n"
# What must outlast the recording by years has a long limit: a created reservation, and the local nodes' ttl.
AWS = """\
ttl: 6h
tags: {team: vision}
pools:
  train: {cloud: aws, gpu: l4, nodes: 2, regions: us-east-2, image: ../images/video.yaml}
  efa: {cloud: aws, machine_type: g6e.24xlarge, nodes: 2, regions: us-east-2}
  spot: {cloud: aws, gpu: t4, regions: us-east-2, capacity: spot}
  held: {cloud: aws, gpu: a10g, regions: us-east-2, reservation: RESERVATION}
  made: {cloud: aws, gpu: t4, regions: us-east-2, reservation: create, reserve_for: 3600d}
"""
GCP = """\
ttl: 6h
tags: {team: vision}
pools:
  train: {cloud: gcp, gpu: l4, nodes: 2, regions: us-central1, image: ../images/video.yaml}
  spot: {cloud: gcp, gpu: t4, regions: us-central1, capacity: spot}
  ssd: {cloud: gcp, gpu: a100-80gb, regions: europe-west4}
  held: {cloud: gcp, gpu: l4, regions: us-central1, reservation: held}
"""
LOCAL = """\
ttl: 3600d
idle_timeout: 2d
pools:
  main: {cloud: local, nodes: 2, gpus_per_node: 1}
"""
SCRIPT = """\
import os
import pathlib
import sys
import time

rank, attempt = os.environ["RANK"], os.environ["GPUPOOL_ATTEMPT"]
print(f"rank {rank}, attempt {attempt}", flush=True)
if sys.argv[1] == "wait" and attempt == "1":
    time.sleep(600)
pathlib.Path(os.environ["GPUPOOL_OUTPUT_DIR"], f"rank-{rank}.txt").write_text(f"attempt {attempt}")
"""
# The engine's and the nodes' own caches and logs. A node gets its program again from the next client.
LEFT_OUT = ("programs", "__pycache__", "*.log", "*.bak", "*.attrs", "history", "backups", "locks")


def record_aws():
    """Bring up the AWS stack, and return the requests that made it."""
    with RecordedAws() as aws, mock.patch.dict(os.environ, aws.env):
        held = aws.client("ec2", "us-east-2").create_capacity_reservation(
            InstanceType="g5.xlarge", InstancePlatform="Linux/UNIX", AvailabilityZone="us-east-2b", InstanceCount=1
        )
        declare(AWS.replace("RESERVATION", held["CapacityReservation"]["CapacityReservationId"])).apply()
        return aws.recording


def record_gcp():
    """Bring up the GCP stack, and return the requests that made it."""
    with RecordedGcp() as gcp, mock.patch.dict(os.environ, gcp.env):
        specific = {"count": "1", "instanceProperties": {"machineType": "g2-standard-4"}}
        body = {"name": "held", "specificReservationRequired": True, "specificReservation": specific}
        url = f"{gcp.env['GOOGLE_COMPUTE_CUSTOM_ENDPOINT']}projects/my-project/zones/us-central1-b/reservations"
        headers = {"Authorization": f"Bearer {USER_TOKEN}"}
        urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)).close()
        declare(GCP).apply()
        return gcp.recording


def record_local():
    """Bring up the local stack, and leave a job in every state."""

    def launch(*arguments):
        return runner.job(gpupool("run", "lab", "--detach", *arguments).stdout.strip())

    def submit(function, argument):
        """Submit from another process, or this script's own modules would travel with the job."""
        call = f"gp.function(stack='lab', gpus=1, torch=False)({function}).submit({argument!r})"
        return runner.job(run(sys.executable, "-c", f"import time, gpupool as gp; print({call}.id)").stdout.strip())

    def running(job):
        wait_for(lambda: job.status() == "running")
        return job

    Path("train.py").write_text(SCRIPT)
    nodes = Path(os.environ["GPUPOOL_HOME"], "nodes")
    with declare(LOCAL).up() as runner:
        runner.extend("5h")
        assert launch("--", "train.py", "finish").wait() == "succeeded"
        # Built-in functions pickle by name, so that any Python can load these calls.
        assert submit("abs", -7).wait() == "succeeded"
        assert submit("int", "seven").wait() == "failed"
        running(submit("time.sleep", 600)).cancel()
        doomed = running(submit("time.sleep", 600))
        kill_under(nodes)
    with gp.attach("lab") as runner:
        assert runner.job(doomed.id).wait() == "lost"
        runner.wait_ready()
        waiting = launch("--retries", "1", "--", "train.py", "wait")
        wait_for(lambda: waiting.logs().count("attempt 1") == 2)
        assert submit("round", 8.25).status() == "queued"
        kill_under(nodes)


def declare(definition):
    """The stack `lab`, in a project that has nothing else."""
    gpupool("init")
    for path in [*Path("stacks").glob("*.yaml"), *Path("images").glob("*.yaml")]:
        path.unlink()
    Path("images", "video.yaml").write_text(IMAGE)
    Path("stacks", "lab.yaml").write_text(definition)
    return gp.Stack("lab")


def without_positions(value):
    """Pulumi's state without the source line that declared each resource, which is a path on this machine."""
    if isinstance(value, dict):
        return {key: without_positions(item) for key, item in value.items() if key != "sourcePosition"}
    return [without_positions(item) for item in value] if isinstance(value, list) else value


def keep(root, sample):
    """Copy `root` to `sample`, with placeholders for this machine's paths."""
    shutil.copytree(root, sample, ignore=shutil.ignore_patterns(*LEFT_OUT))
    for state in sample.glob("home/state/.pulumi/stacks/*/*.json"):
        state.write_text(json.dumps(without_positions(json.loads(state.read_text())), separators=(",", ":")))
    for path in [path for path in sample.rglob("*") if path.is_file()]:
        content = path.read_bytes()
        if content.startswith((b"{", b"[")):
            content = content.replace(sys.executable.encode(), PYTHON.encode()).replace(bytes(root), ROOT.encode())
            path.write_bytes(content)
        for folder in (root, REPOSITORY, Path(sys.prefix), Path(gp.__file__).parent):
            if bytes(folder) in content:
                raise SystemExit(f"{path} names {folder}. Leave that file out, or replace the path in it.")


def record_stack(recorder, sample):
    """Run `recorder` in a scratch project with no network, and keep what it leaves."""
    leave_network()
    with tempfile.TemporaryDirectory() as scratch:
        use_scratch_settings(scratch)
        root = Path(scratch, "sample")
        (root / "project").mkdir(parents=True)
        os.chdir(root / "project")
        os.environ["GPUPOOL_HOME"] = str(root / "home")
        try:
            requests = recorder()
        finally:
            os.chdir(REPOSITORY)
            kill_under(root)
        if requests:
            (root / "requests.jsonl").write_text("".join(json.dumps(each) + "\n" for each in requests))
        keep(root, sample)


def main():
    """Record each kind that the command line names, or all."""
    stacks = {"local": record_local, "aws": record_aws, "gcp": record_gcp}
    sources = {"package": record_package, "programs": record_programs}
    known = [*stacks, *sources]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("samples", type=Path, help="the release's folder")
    parser.add_argument("kinds", nargs="*", default=known, help="default: all")
    parser.add_argument("--commit", default="HEAD", help="where package and programs come from (default: HEAD)")
    arguments = parser.parse_args()
    samples = {}
    for kind in arguments.kinds:
        if kind not in known:
            parser.error(f"There is no kind {kind!r}. Choose from: {', '.join(known)}.")
        samples[kind] = arguments.samples.absolute() / (PACKAGE if kind == "package" else kind)
        if samples[kind].exists():
            parser.error(f"{samples[kind]} is recorded already, and a sample never changes.")
    for kind, sample in samples.items():
        sample.parent.mkdir(parents=True, exist_ok=True)
        if kind in stacks:
            record_stack(stacks[kind], sample)
        else:
            sources[kind](arguments.commit, sample)


if __name__ == "__main__":
    main()
