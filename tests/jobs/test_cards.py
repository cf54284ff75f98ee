"""Which GPUs a node has, which a job gets, and when a node is unfit."""

import os
import time

import pytest

import gpupool as gp
from gpupool.node.cards import Claim, Survey, share_of, survey
from gpupool.node.nvml import Card
from tests.support.cards import COMPUTING, DRIVER_MISMATCH, FULL, IDLE, Cards, show_cards
from tests.support.pools import TRANSPORTS, Machines
from tests.support.processes import wait_for

visible = gp.function(lambda: os.environ["CUDA_VISIBLE_DEVICES"])


def showing(count):
    return Survey([Card(n, f"GPU-{n}abc-{n}", "Card", 580, 9.0, 0, 80 << 30, 0) for n in range(count)])


@pytest.fixture(autouse=True)
def all_cards_visible(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def host(project):
    """Makes an SSH host that has these cards."""

    def make(cards, gpus=None, nodes=1):
        library = Cards(project.parent / "cards", cards)
        where = {"show": [library.folder], "variables": {"LD_LIBRARY_PATH": library.folder}}
        return Machines(project.parent / "machines", "ssh", nodes, gpus, **where), library

    return make


@pytest.mark.parametrize(
    ("spelling", "devices"),
    [
        ("2, 0", [2, 0]),
        ("GPU-1abc-1", [1]),
        ("GPU-3a,GPU-0", [3, 0]),
        ("MIG-5c89852c-d268", ["MIG-5c89852c-d268"]),
        ("MIG-GPU-1abc-1/7/0", ["MIG-GPU-1abc-1/7/0"]),
        ("0,2,-1,1", [0, 2]),
        ("1,9,2", [1]),
        ("GPU-", []),
        ("", []),
    ],
)
def test_cudas_spellings_of_visible_devices(monkeypatch, spelling, devices):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", spelling)
    assert showing(4).devices() == devices


@pytest.mark.parametrize(
    ("cloud", "wanted", "seen", "had", "unfit"),
    [
        ("aws", 8, showing(7), 7, "shows 7 of its 8 GPUs"),
        ("gcp", 1, Survey(), 0, "shows 0 of its 1 GPUs"),
        ("aws", 8, Survey(fault="NVML says: GPU is lost"), 8, "NVML says: GPU is lost"),
        ("ssh", 8, showing(7), 8, "shows 7 of its 8 GPUs"),
        ("ssh", None, showing(7), 8, "shows 7 of its 8 GPUs"),
        ("ssh", None, Survey(fault="NVML says: Driver Not Loaded"), 0, "Driver Not Loaded"),
    ],
)
def test_a_node_that_lacks_cards_it_should_have_is_unfit(cloud, wanted, seen, had, unfit):
    assert unfit in share_of(Claim(cloud, wanted, machine_gpus=wanted or 0), seen, had).unfit


@pytest.mark.parametrize(
    ("cloud", "wanted", "seen", "had"),
    [
        ("local", 8, showing(7), 8),
        ("local", 2, Survey(fault="broken"), 2),
        ("ssh", 8, showing(2), 2),
        ("ssh", 0, Survey(fault="broken"), 2),
    ],
)
def test_cpu_ranks_stay_where_they_are_offered(cloud, wanted, seen, had):
    share = share_of(Claim(cloud, wanted, machine_gpus=wanted), seen, had)
    assert (share.devices, share.unfit) == ([], None)


def test_a_name_in_devices_that_the_host_lacks_is_an_error():
    assert "has no GPU 7" in share_of(Claim("ssh", 1, names=["7"]), showing(4), 4).unfit


@pytest.mark.parametrize("devices", ["2,3", [2, 3], ["2", "3"]])
def test_devices_sets_the_number_of_gpus(devices):
    pool = gp.PoolSpec(cloud="ssh", hosts="box", devices=devices)
    assert (pool.devices, pool.gpus_per_node) == (["2", "3"], 2)


def test_too_few_devices_are_refused():
    with pytest.raises(gp.SpecError, match="devices: lists 2, and the pool needs 4"):
        gp.PoolSpec(nodes=2, gpus_per_node=2, devices=[0, 1])


class TestWithOnlyTheCommand:
    @pytest.fixture
    def nvidia_smi(self, tmp_path, monkeypatch):
        def write(script):
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / "nvidia-smi").chmod(0o755)

        # A file that is no library hides the real one, on a machine that has it.
        (tmp_path / "libnvidia-ml.so.1").write_text("x" * 100)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        return write

    def test_a_driver_that_gives_no_capability_still_shows_its_cards(self, nvidia_smi):
        nvidia_smi('case "$1" in *compute_cap*) exit 2;; esac; echo "0, GPU-a, Tesla V100, 470.82.01, 0, [N/A]"')
        assert survey().cards == [Card(0, "GPU-a", "Tesla V100", 470, None, 0, 0, 0)]

    def test_its_failure_is_given_in_its_own_words(self, nvidia_smi):
        nvidia_smi("echo 'Unable to determine the device handle for GPU3: Unknown Error'; exit 15")
        assert survey().fault == "nvidia-smi says: Unable to determine the device handle for GPU3: Unknown Error"


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_job_sees_only_its_own_gpus(project, host, signals, monkeypatch, transport):
    if transport == "ssh":
        machines, _ = host([IDLE] * 4)
    else:
        show_cards(project.parent / "cards", monkeypatch)
        machines = Machines(project.parent / "machines", "local", nodes=1, gpus=4)

    @gp.function
    def hold():
        while not (signals / "go").exists():
            time.sleep(0.02)
        return os.environ["CUDA_VISIBLE_DEVICES"]

    with machines.runner():
        held = [hold.options(gpus=gpus).submit() for gpus in (1, 2, 0, 1)]
        (signals / "go").touch()
        assert [job.result() for job in held] == ["0", "1,2", "", "3"]


def test_a_broken_driver_stops_up_and_a_mended_one_is_seen(host):
    machines, cards = host([], gpus=2)
    cards.show(error=DRIVER_MISMATCH)
    with pytest.raises(gp.NodeError, match="main-0 cannot use its GPUs: NVML says: .*version mismatch"):
        machines.runner()
    cards.show([IDLE] * 2)
    with machines.runner():
        assert visible.options(gpus=2)() == "0,1"


def test_cards_that_a_host_gains_are_offered_after_up(host):
    machines, cards = host([], nodes=2)
    assert machines.runner().groups[0].sizes("gpu") == {"main-0": 0, "main-1": 0}
    cards.show([IDLE] * 2)
    assert machines.runner().groups[0].sizes("gpu") == {"main-0": 2, "main-1": 2}


def test_a_card_that_is_lost_during_a_job_makes_the_node_unfit(host):
    machines, cards = host([IDLE] * 2)
    state = cards.folder / "state"
    with machines.runner():
        job = gp.function(lambda: (state.write_text("0\n0 0 0\n"), 1 / 0)).submit()
        job.wait()
        assert "Node main-0 shows 1 of its 2 GPUs" in job.logs()
        with pytest.raises(gp.NodeError, match="main-0 shows 1 of its 2 GPUs"):
            visible()


class TestCardsThatOthersUse:
    def test_they_are_passed_over(self, host):
        machines, _ = host([FULL, COMPUTING, (90, 1, 0)])
        with machines.runner():
            assert visible() == "2"

    def test_a_job_on_the_whole_pool_takes_the_others_and_says_so(self, host, capfd):
        machines, _ = host([IDLE, FULL, IDLE])
        with machines.runner():
            assert gp.distributed(torch=False)(visible.local).distributed() == ["0,2"] * 2
        assert "using some of pool main's 3 GPUs, so the job gets 2" in capfd.readouterr().err

    def test_a_job_that_needs_them_waits_and_lets_later_ones_pass(self, host):
        machines, cards = host([FULL, IDLE])
        with machines.runner():
            both = visible.options(gpus=2).submit()
            assert visible() == "1"
            wait_for(lambda: "Waiting for GPUs that other programs are using on main-0" in both.logs())
            cards.show([IDLE] * 2)
            assert both.result() == "0,1"


def test_a_pools_devices_limit_its_jobs(project, monkeypatch):
    show_cards(project.parent / "cards", monkeypatch)
    pools = {"first": gp.PoolSpec(gpus_per_node=1), "named": gp.PoolSpec(nodes=2, devices=[3, "GPU-1abc"])}
    with gp.Stack("lab", gp.ClusterSpec(pools=pools)).up():
        assert gp.distributed(pool="named", torch=False)(visible.local).distributed() == ["3", "1"]
        assert visible.options(pool="first")() == "0"


def test_visible_devices_in_env_is_refused_and_never_replaced(pool):
    with pytest.raises(gp.SpecError, match="cannot be given CUDA_VISIBLE_DEVICES.*`devices`"):
        visible.options(env={"CUDA_VISIBLE_DEVICES": "1"})()
