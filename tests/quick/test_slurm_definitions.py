"""Ranges and Slurm pools as people write them, and Slurm's words as it prints them."""

import re
import subprocess
from pathlib import Path

import pytest

import gpupool as gp
from gpupool.clouds.slurm.allocator import exclusion
from gpupool.clouds.slurm.checking import sbatch_arguments
from gpupool.clouds.slurm.commands import gpus_in, seconds_in
from gpupool.clouds.slurm.wording import plain_reason, refusal
from gpupool.placement import place, rehearsal_of
from gpupool.protocol.request import JobKind
from gpupool.runner.jobs.request import Work, build_request
from gpupool.runner.jobs.sizing import declared_hardware
from gpupool.runner.options import Options
from gpupool.stack.declared import declared_inventory
from gpupool.util.shell import setup_script


def slurm(**keys):
    return gp.PoolSpec(cloud="slurm", **keys)


@pytest.mark.parametrize(
    ("keys", "least", "most"),
    [
        ({"nodes": "0..8"}, 0, 8),
        ({"nodes": " 2 .. 2 "}, 2, 2),
        ({"nodes": 1, "max_nodes": 4}, 1, 4),
        ({"nodes": "3"}, 3, None),
        ({"cloud": "slurm"}, 0, 1),
        ({"cloud": "slurm", "nodes": 4}, 0, 4),
        ({"cloud": "slurm", "nodes": "1..1"}, 1, 1),
    ],
)
def test_a_range_is_its_two_ends_and_stays_so_when_it_is_stored(keys, least, most):
    pool = gp.PoolSpec(**keys)
    assert (pool.nodes, pool.max_nodes) == (least, most) and gp.PoolSpec(**pool.to_data()) == pool


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"nodes": "4..2"}, "nodes: 4..2 starts above its end"),
        ({"nodes": "0..0"}, "has no room for a node"),
        ({"nodes": "0-4"}, "nodes: '0-4' should be a number, or a range such as 0..4"),
        ({"nodes": "0..4", "max_nodes": 5}, "disagrees with max_nodes"),
        ({"nodes": "0..65"}, "65 is too many for one machine"),
        ({"nodes": "0..4", "devices": [0, 1]}, "lists 2, and the pool needs 4"),
        ({"release_after": "1m"}, "release_after: goes only with a range"),
        ({"cloud": "ssh", "hosts": "a", "nodes": "0..1"}, "nodes: a range needs `cloud: local, slurm, aws or gcp`"),
        ({"partition": "gpu"}, "partition: needs `cloud: slurm`"),
        ({"cloud": "slurm", "nodes": "0..1001"}, "1,001 nodes are too many"),
        ({"cloud": "slurm", "partition": "--wrap=x"}, "is not a name that Slurm uses"),
        ({"cloud": "slurm", "gpu": "a 100:2"}, "Spell it as `sinfo -o %G` does"),
        ({"cloud": "slurm", "time_limit": "10s"}, "Give 1m or more"),
        ({"cloud": "slurm", "time_limit": "4:00"}, "Give a unit"),
        ({"cloud": "slurm", "sbatch": "--nodes=2"}, "sets --nodes. Use the pool's `nodes`"),
        ({"cloud": "slurm", "sbatch": "-t60"}, "sets -t. Use the pool's `time_limit`"),
        ({"cloud": "slurm", "sbatch": "constraint=a100"}, "is not an option of sbatch"),
        ({"cloud": "slurm", "sbatch": "--comment='a"}, "has a quote that is not closed"),
        ({"cloud": "slurm", "image": {"container": "nvcr.io/nvidia/pytorch:25.01-py3"}}, "outside Slurm's allocation"),
    ],
)
def test_a_bad_range_or_slurm_pool_gets_its_cause_and_remedy(keys, said):
    with pytest.raises(gp.SpecError, match=re.escape(said)):
        gp.PoolSpec(**keys)


@pytest.mark.parametrize(("text", "minutes"), [("04:30:00", 270), ("4:30:00", 270), ("2-01:00:00", 2940), ("4h", 240)])
def test_a_time_limit_may_be_copied_from_a_batch_script(tmp_path, text, minutes):
    (tmp_path / "lab.yaml").write_text(f"pools:\n  lab:\n    cloud: slurm\n    time_limit: {text}\n")
    assert sbatch_arguments(gp.ClusterSpec.load(tmp_path / "lab.yaml").pools["lab"]) == [f"--time={minutes}"]


def test_a_definition_becomes_sbatchs_arguments():
    further = ["#SBATCH -C 'a100|h100'  # either", "--exclusive"]
    keys = {"partition": "gpu,long", "account": "lab", "qos": "high", "time_limit": "90.5m", "memory": "1.5GB"}
    assert sbatch_arguments(slurm(gpu="RTX_A6000:2", cpus=8, sbatch=further, **keys)) == [
        *("--partition=gpu,long", "--account=lab", "--qos=high", "--time=91", "--gres=gpu:RTX_A6000:2"),
        *("--cpus-per-task=8", "--mem=1536M", "-C", "a100|h100", "--exclusive"),
    ]
    assert sbatch_arguments(slurm(gpus_per_node=4)) == ["--gres=gpu:4"] and sbatch_arguments(slurm()) == []


def test_a_slurm_pool_is_rehearsed_as_a_local_range():
    spec = gp.ClusterSpec(pools={"lab": slurm(login="ada@cluster", gpu="a6000:2", nodes="1..3", release_after="1m")})
    assert rehearsal_of(spec).pools["lab"] == gp.PoolSpec(nodes="1..3", gpus_per_node=2, release_after="1m")


def test_setup_lines_stay_what_they_are_and_the_first_to_fail_ends_it():
    lines = ["A='$(x) \"y\"' # why", "read B || true", "if true; then\n  C=3\nfi", 'printf "$A$C"', "echo 'open", "D=4"]
    done = subprocess.run(
        ["bash", "-c", setup_script(lines) + "echo on"], input="input", capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (1, "") and done.stderr.startswith('$(x) "y"3')
    assert done.stderr.endswith("The pool's setup failed at: echo 'open\n")


@pytest.mark.parametrize(
    ("text", "seconds"), [("0:07", 7), ("30:00", 1800), ("2:00:00", 7200), ("1-00:00:01", 86401), ("UNLIMITED", None)]
)
def test_slurms_times_are_read(text, seconds):
    assert seconds_in(text) == seconds


@pytest.mark.parametrize(
    ("gres", "gpus"),
    [
        ("(null)", {}),
        ("gpu:4", {"": 4}),
        ("gpu:a100:4(S:0,1),shard:a100:16", {"a100": 4}),
        ("gpu:1g.10gb:7(S:0),gpu:h100:3(S:0-1)", {"1g.10gb": 7, "h100": 3}),
    ],
)
def test_a_nodes_gpus_are_read(gres, gpus):
    assert gpus_in(gres) == gpus


@pytest.mark.parametrize(
    ("said", "remedy", "is_final"),
    [
        ("allocation failure: Invalid account or account/partition combination specified", "Set `account`", True),
        ("allocation failure: Invalid qos specification", "Set `qos`", True),
        ("sbatch: error: QOSMaxWallDurationPerJobLimit\nallocation failure: Job violates", "`time_limit`", True),
        ("sbatch: error: QOSMaxSubmitJobPerUserLimit\nallocation failure: Job violates", "Wait for some", False),
        ("slurm_load_jobs error: Unable to contact slurm controller (connect failure)", "down or busy", False),
        ("bash: line 1: exec: sinfo: not found", "Name the cluster's `login`", True),
        ("sbatch: error: Our site wants a project number", "the cluster's own guide", True),
    ],
)
def test_a_refusal_quotes_slurm_and_gives_the_remedy(said, remedy, is_final):
    error = refusal(said)
    assert said.replace("\n", "; ") in str(error) and remedy in str(error) and error.is_final == is_final


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        ("Priority", "other jobs come first"),
        ("QOSMaxGRESPerUser", "you are using all that you may"),
        ("AssocGrpGRES", "your group is using all"),
        ("AssocGrpGRESMinutes", "too little of its hours"),
        ("QOSMaxWallDurationPerJobLimit", "no job of yours may ask for this"),
        ("ReqNodeNotAvail, Reserved for maintenance", "a shorter `time_limit`"),
        ("ReqNodeNotAvail, UnavailableNodes:gpu[1-2]", "down, drained or reserved"),
        ("SomethingNew", "Slurm's reason is"),
    ],
)
def test_a_reason_is_given_in_plain_words_beside_slurms_own(reason, words):
    assert words in plain_reason(reason) and reason in plain_reason(reason)


def request_for(script, ray=False, pool=(), **options):
    Path("job.py").write_text(script)
    spec = gp.ClusterSpec(
        pools={"lab": slurm(**{"login": "cluster", "gpu": "a100:2", "python": "python3", **dict(pool)})}
    )
    (declared,) = declared_inventory("lab", place(spec)).pools
    work = Work(JobKind.RAY if ray else JobKind.DISTRIBUTED, "job.py", ["job.py"])
    hardware = declared_hardware(declared, declared.scaling.names, 0)
    return build_request(work, Options(**options), declared, hardware, in_place=False).request


@pytest.mark.parametrize(
    ("script", "options"),
    [
        ("", {"torch": False}),
        ("from ray.train.torch import TorchTrainer", {"ray": True}),
        ("import ray\nray.init()", {}),
    ],
)
def test_a_job_with_a_port_that_cannot_be_protected_needs_a_trusted_network(project, script, options):
    with pytest.raises(gp.SpecError, match="trusted_network: true"):
        request_for(script, **options)
    assert request_for(script, pool={"trusted_network": True}, **options)


def test_a_job_on_a_range_is_retried_unless_it_says_otherwise(project):
    assert (request_for("").retries, request_for("", retries=0).retries) == (3, 0)


@pytest.mark.parametrize(
    ("image", "build"),
    [
        ({"pip": "torch==2.13.0"}, "cu126"),
        ({"pip": "torch==2.13.0", "driver": 580}, None),
        ({"pip": "torch==2.15.0"}, None),
    ],
)
def test_with_no_node_to_ask_torch_is_built_for_cuda_12_unless_the_image_knows_better(project, image, build):
    assert request_for("", pool={"python": None}, image=image).environment["torch_build"] == build


@pytest.mark.parametrize("own", [["--exclude=a[1-3]"], ["-x", "a[1-3]"], ["--time=5", "--exclude", "a[1-3]"]])
def test_a_bad_machine_is_excluded_beside_those_of_the_definition(own):
    assert exclusion(own, ["b7"]) == ["--exclude=a[1-3],b7"]
