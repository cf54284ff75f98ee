"""Faults of GPUs, fed in through a stand-in for NVML. Each node has one card, whose index is its own."""

import json
import os
import time

import pytest

import gpupool as gp
from gpupool.runner.jobs.events import gather_events
from gpupool.stack.accounts import Accounts
from gpupool.stack.status import stack_status
from tests.support.cards import IDLE, Cards, show_cards
from tests.support.commands import gpupool
from tests.support.pools import Machines
from tests.support.processes import wait_for
from tests.support.ranges import attached

HARDWARE_XIDS = [48, 64, 74, 79, 119, 120, 140]
DAMAGE = {
    "lost": "a lost card",
    "ecc": "uncorrected ECC errors",
    "remap-failed": "a failed row remap",
    "remap-pending": "a pending row remap",
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("health")
    machines = Machines(folder / "machines", "local", nodes=3, gpus=1)
    with pytest.MonkeyPatch.context() as patch:
        machines.cards = show_cards(folder / "cards", patch, [IDLE] * 3)
        yield machines
    machines.close()


@pytest.fixture
def cards(shared):
    shared.cards.mend()
    return shared.cards


@pytest.fixture
def runner(shared, cards, project):
    with shared.runner() as runner:
        yield runner


def nodes(runner):
    return {node.name: node for node in stack_status(runner, Accounts.of(runner.inventory)).nodes}


def drained(runner):
    return [name for name, node in nodes(runner).items() if node.state == "drained"]


def events(runner, kind):
    return [each.detail for each in gather_events(runner.finder, None, 1000).events if each.kind == kind]


def own_card():
    return int(os.environ["CUDA_VISIBLE_DEVICES"])


def meeting(fault, attempts=1, then=lambda: 1 / 0):
    """A job whose card has a fault in its first `attempts`, which makes it do `then`. It returns its card."""

    def work():
        if int(os.environ["GPUPOOL_ATTEMPT"]) <= attempts:
            fault(own_card())
            then()
        return own_card()

    # Faults that jobs of one name meet on several nodes are taken for the job's own.
    work.__name__ = f"work_{time.monotonic_ns()}"
    return gp.function(work, retries=2)


class TestHardwareFaults:
    @pytest.mark.parametrize("xid", HARDWARE_XIDS)
    def test_an_xid_drains_its_node_and_the_job_finishes_elsewhere(self, runner, cards, xid):
        assert meeting(lambda card: cards.raise_xid(card, xid))() == 1
        assert drained(runner) == ["main-0"]
        assert f"GPU 0 shows Xid {xid} (" in nodes(runner)["main-0"].problem

    @pytest.mark.parametrize(("symptom", "words"), DAMAGE.items())
    def test_damage_drains_its_node_and_the_job_finishes_elsewhere(self, runner, cards, symptom, words):
        assert meeting(lambda card: cards.damage(card, symptom))() == 1
        assert drained(runner) == ["main-0"]
        assert f"GPU 0 shows {words}" in events(runner, "unavailable")[-1]

    def test_a_job_that_never_notices_is_moved(self, runner, cards):
        assert meeting(lambda card: cards.raise_xid(card, 119), then=lambda: time.sleep(600))() == 1

    def test_with_no_retry_the_error_is_the_nodes_and_has_the_evidence(self, runner, cards):
        with pytest.raises(gp.NodeError, match=r"main-0 is drained, since GPU 0 shows Xid 79 \(it has fallen off"):
            meeting(lambda card: cards.raise_xid(card, 79)).options(retries=0)()

    def test_a_fault_between_jobs_keeps_the_next_job_away(self, runner, cards):
        cards.raise_xid(0, 48)
        wait_for(lambda: drained(runner))
        assert gp.function(own_card)() == 1

    def test_the_other_ranks_of_the_job_go_with_it(self, runner, cards):
        @gp.distributed(gpus=2, retries=1, torch=False)
        def train():
            if int(os.environ["GPUPOOL_ATTEMPT"]) == 1:
                if own_card() == 1:
                    cards.raise_xid(1, 74)
                time.sleep(600)
            return own_card()

        assert train.distributed() == [0, 2]

    def test_status_shows_no_old_reading_for_the_node_that_a_job_has_left(self, runner, cards):
        job = gp.function(time.sleep, retries=1).submit(600)
        wait_for(job.usage)
        cards.raise_xid(0, 140)
        wait_for(lambda: job.status() and "main-1" in job.record.usage.now)
        readings = list(job.record.usage.now)
        job.cancel()
        assert readings == ["main-1"]

    def test_a_node_stays_drained_when_its_agent_is_restarted(self, shared, runner, cards):
        cards.raise_xid(1, 79)
        wait_for(lambda: drained(runner))
        shared.start_agent(1)
        with gp.Runner(shared.inventory()) as again:
            assert drained(again) == ["main-1"]

    def test_up_refuses_a_card_that_is_still_damaged(self, shared, cards):
        cards.damage(2, "ecc")
        with pytest.raises(gp.NodeError, match="main-2 is drained, since GPU 2 shows uncorrected ECC errors. Reset"):
            shared.runner()


class TestFaultsThatDrainNothing:
    @pytest.mark.parametrize("xid", [13, 31, 43, 45])
    def test_a_programs_xid_fails_the_job_alone(self, runner, cards, xid):
        job = meeting(lambda card: cards.raise_xid(card, xid)).submit()
        with pytest.raises(gp.JobError, match="ZeroDivisionError"):
            job.result()
        assert f"GPU 0 shows Xid {xid} (usually a program's own fault)" in job.logs()
        assert (job.record.attempt, drained(runner)) == (1, [])

    @pytest.mark.parametrize("xid", [63, 68, 92])
    def test_a_doubtful_xid_is_only_reported(self, runner, cards, xid):
        cards.raise_xid(1, xid)
        wait_for(lambda: f"GPU 1 shows Xid {xid}" in events(runner, "gpu"))
        assert f"GPU 1 shows Xid {xid}" in nodes(runner)["main-1"].gpu_notes and not drained(runner)

    def test_heat_and_a_narrow_link_are_reported_and_old_errors_and_a_power_cap_are_not(self, shared, cards):
        for symptom in ("hot", "narrow", "old-ecc", "power-cap"):
            cards.damage(2, symptom)
        with shared.runner() as runner:
            node = nodes(runner)["main-2"]
        notes = ["GPU 2 shows a slowdown for heat or power", "GPU 2 shows fewer PCIe lanes than it can use"]
        assert (node.state, node.gpu_notes) == ("up", notes)


class TestAFaultThatFollowsTheJob:
    def test_its_retries_do_not_drain_the_pool(self, runner, cards):
        job = meeting(lambda card: cards.raise_xid(card, 119), attempts=9).options(retries=9).submit()
        with pytest.raises(gp.JobError, match=r"met Xid 119 on several machines \(main-0, main-1\)"):
            job.result()
        assert (job.record.attempt, drained(runner)) == (2, [])

    def test_a_map_does_not(self, runner, cards):
        def crash(_):
            cards.raise_xid(own_card(), 120)
            raise RuntimeError("CUDA error")

        gp.function(crash).map(range(9), return_exceptions=True)
        assert not drained(runner)

    def test_a_job_that_meets_it_on_all_nodes_at_once_does_not(self, runner, cards, signals):
        @gp.distributed(torch=False)
        def everywhere():
            cards.raise_xid(own_card(), 74)
            (signals / str(own_card())).touch()
            wait_for(lambda: len(list(signals.iterdir())) == 3)
            raise RuntimeError("NCCL error")

        with pytest.raises(gp.JobError, match="met Xid 74 on several machines"):
            everywhere.distributed()
        assert not drained(runner)

    def test_lasting_damage_costs_two_nodes_at_most(self, runner, cards):
        with pytest.raises(gp.JobError, match="met a lost card on several machines"):
            meeting(lambda card: cards.damage(card, "lost"), attempts=9).options(retries=9)()
        assert drained(runner) == ["main-0", "main-1"]


def test_a_range_replaces_a_drained_node(project, monkeypatch):
    cards = show_cards(project.parent / "cards", monkeypatch, [IDLE] * 2)
    with attached(gp.PoolSpec(nodes="0..1", gpus_per_node=1)) as runner:
        job = meeting(lambda card: cards.raise_xid(card, 79)).submit()
        (node,) = wait_for(lambda: drained(runner))
        assert job.result() == 0
        assert len(events(runner, "requested")) == 2 and nodes(runner)[node].state == "up"


def test_status_and_events_give_the_evidence_of_an_ssh_host(project, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    cards = Cards(project.parent / "cards", [IDLE] * 2)
    where = {"show": [cards.folder], "variables": {"LD_LIBRARY_PATH": cards.folder}}
    machines = Machines(project.parent / "machines", "ssh", 1, 2, **where)
    (project / "lab.yaml").write_text(json.dumps(machines.spec().model_dump(mode="json", exclude_unset=True)))
    with gp.Stack("lab.yaml").up() as runner:
        cards.raise_xid(1, 48)
        wait_for(lambda: any("Xid 48" in each for each in events(runner, "unavailable")))
        evidence = "is drained, since GPU 1 shows Xid 48 (a double-bit ECC error)"
        assert evidence in gpupool("status", "lab.yaml").stdout
        assert evidence in gpupool("events", "lab.yaml").stdout
