"""Which GPUs a job gets, on hosts with a stand-in for NVIDIA's library."""

import os
import time

import pytest

import gpupool as gp
from tests.support.cards import COMPUTING, DRIVER_MISMATCH, FULL, IDLE, Cards, show_cards
from tests.support.pools import TRANSPORTS, Machines
from tests.support.processes import wait_for

visible = gp.function(lambda: os.environ["CUDA_VISIBLE_DEVICES"])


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
    assert [slots.gpu for slots in machines.runner().groups[0].available_slots().values()] == [0, 0]
    cards.show([IDLE] * 2)
    assert [slots.gpu for slots in machines.runner().groups[0].available_slots().values()] == [2, 2]


def test_a_card_that_is_lost_during_a_job_makes_the_node_unfit(host):
    machines, cards = host([IDLE] * 2)
    state = cards.folder / "state"
    with machines.runner():
        job = gp.function(lambda: (state.write_text("0\n0 0 0\n"), 1 / 0)).submit()
        with pytest.raises(gp.NodeError, match="main-0 shows 1 of its 2 GPUs"):
            job.result()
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
