"""A map with `reuse=True`: one process a slot, for all its items."""

import asyncio
import functools
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest

import gpupool as gp
from gpupool.protocol.rpc import ListActive
from tests.support import ranges
from tests.support.pools import Machines, client
from tests.support.processes import alive, wait_for

reusing = functools.partial(gp.function, reuse=True)
on_one_transport = pytest.mark.parametrize("shared_pool", ["local"], indirect=True)
IMPATIENT = "import gpupool.runner.jobs.reuse as r; r.PATIENCE_SECONDS = 3"


def hold_until(path):
    while not os.path.exists(path):
        time.sleep(0.02)


def note(signals, item):
    with open(signals / "runs", "a") as runs:
        runs.write(f"{item}\n")


def runs(signals):
    return sorted(map(int, (signals / "runs").read_text().split()))


def active(runner):
    return runner.groups[0].ask(ListActive()).jobs


def holders(signals):
    return [int(path.name.removeprefix("pid-")) for path in signals.glob("pid-*")]


def holding_client(runner, signals, prelude=""):
    code = f"""
        import os, time
        {prelude}
        def hold(item):
            open(f"{signals}/pid-{{os.getpid()}}", "w").close()
            while not os.path.exists("{signals}/go"):
                time.sleep(0.02)
            with open("{signals}/runs", "a") as runs:
                runs.write(f"{{item}}\\n")
            return item
        print(gp.function(hold, reuse=True).map(range(9)))
    """
    process = client(runner.inventory, textwrap.dedent(code), stderr=subprocess.PIPE)
    wait_for(lambda: len(holders(signals)) == 4)
    return process


def test_results_come_in_order_and_each_process_loads_once(pool, signals, capfd):
    @functools.cache
    def model():
        note(signals, os.getpid())
        return 3

    assert reusing(lambda a, b, c: model() * a + b + c).map(range(3000), [1] * 3000, c=2) == [*range(3, 9003, 3)]
    assert len(runs(signals)) == len(set(runs(signals))) <= 4
    assert "3000/3000" in capfd.readouterr().err
    assert not active(pool)


def test_prints_and_files_come_home(pool, project, capfd):
    @reusing
    def write(item):
        print("wrote", item)
        # It is left open, as a log that the items share would be.
        sys.modules.setdefault("kept", []).append(file := open(Path(os.environ["GPUPOOL_OUTPUT_DIR"], str(item)), "w"))  # noqa: SIM115
        file.write("whole")

    write.map(range(8))
    assert sorted(capfd.readouterr().out.splitlines()) == [f"wrote {item}" for item in range(8)]
    assert {path.name: path.read_text() for path in project.glob("gpupool_runs/*/*")} == dict.fromkeys(
        "01234567", "whole"
    )


def test_large_items_and_results_arrive_whole(pool):
    items = [os.urandom(size) for size in (40 << 20, 0, 1 << 20, 5, 3 << 20)]
    assert reusing(lambda data: data[::-1]).map(items) == [data[::-1] for data in items]


@on_one_transport
class TestFailures:
    def test_an_exception_keeps_its_traceback_and_the_other_results(self, pool):
        @reusing
        def invert(number):
            return 60 // number

        with pytest.raises(gp.JobError, match="(?s)1 of 3 calls failed.*Input 1.*return 60 // number") as caught:
            invert.map([1, 0, 2])
        assert caught.value.results[::2] == [60, 30]
        assert isinstance(caught.value.results[1].__cause__, ZeroDivisionError)

    def test_an_item_that_ends_its_process_fails_alone_and_none_runs_twice(self, pool, signals):
        endings = {100: lambda: os.kill(os.getpid(), signal.SIGKILL), 101: lambda: os._exit(3), 700: sys.exit}

        @reusing
        def work(item):
            note(signals, item)
            return endings.get(item, lambda: item)()

        results = work.map(range(1000), return_exceptions=True)
        assert [index for index, result in enumerate(results) if result != index] == [*endings]
        assert [results[index].exit_code for index in endings] == [137, 3, 0]
        assert runs(signals) == [*range(1000)]

    def test_the_children_of_a_killed_process_end_with_it(self, pool, signals):
        @reusing(gpus=2)
        def work(item):
            if not (child := os.fork()):
                time.sleep(600)
            note(signals, child)
            os.kill(os.getpid(), signal.SIGKILL)

        assert "SIGKILL" in str(work.map([0], return_exceptions=True)[0])
        assert not alive(runs(signals)[0])

    def test_a_process_is_replaced_after_an_error_of_cudas(self, pool):
        @reusing
        def work(item):
            if item % 2 or os.environ.get("IS_BROKEN"):
                os.environ["IS_BROKEN"] = "1"
                raise RuntimeError("CUDA error: device-side assert triggered")
            return item

        assert work.map(range(20), return_exceptions=True)[::2] == [*range(0, 20, 2)]

    def test_what_cannot_be_pickled_or_loaded_fails_alone(self, pool):
        class Unloadable:
            def __reduce__(self):
                return int, ("no number",)

        makers = {"lock": threading.Lock, "unloadable": Unloadable}
        work = reusing(lambda item: makers.get(item, lambda: item)())
        *errors, last = work.map([threading.Lock(), Unloadable(), *makers, 7], return_exceptions=True)
        said = [
            "item cannot be pickled",
            "could not load its arguments",
            "result that cannot be",
            "cannot be loaded here",
        ]
        assert all(words in str(error) for words, error in zip(said, errors, strict=True))
        assert last == 7

    def test_a_function_that_cannot_load_fails_the_map_once(self, pool):
        class Missing:
            def __reduce__(self):
                return __import__, ("no_such_module",)

        before = len(pool.jobs())
        with pytest.raises(gp.JobError, match="^Job .* could not load the function.*no_such_module"):
            reusing(print).map(range(100), end=Missing(), return_exceptions=True)
        assert len(pool.jobs()) - before == 4

    def test_an_items_error_shows_no_secret(self, pool, monkeypatch):
        monkeypatch.setenv("TOKEN", "hunter2")
        (error,) = reusing(lambda name: int(os.environ[name]), secrets="TOKEN").map(["TOKEN"], return_exceptions=True)
        assert "'*******'" in str(error) and "'*******'" in str(error.__cause__)

    def test_items_that_end_are_progress_and_one_that_does_not_is_a_hang(self, pool):
        results = reusing(time.sleep, hang_timeout=1, gpus=2).map([600, *[0.1] * 60], return_exceptions=True)
        assert "hung" in str(results[0])
        assert results[1:] == [None] * 60

    def test_the_timeout_is_each_items(self, pool):
        results = reusing(time.sleep, timeout=1, gpus=2).map([600, *[0.3] * 5], return_exceptions=True)
        assert "ran past its timeout of 1s" in str(results[0])
        assert results[1:] == [None] * 5

    def test_the_retries_are_each_items(self, pool, signals):
        @reusing(retries=2, retry_on_error=True)
        def flaky(failures):
            note(signals, failures)
            assert runs(signals).count(failures) > failures

        results = flaky.map(range(4), return_exceptions=True)
        assert [result is None for result in results] == [True, True, True, False]
        assert runs(signals) == [0, 1, 1, 2, 2, 2, 3, 3, 3]


@on_one_transport
class TestSlots:
    def test_slow_items_behind_quick_ones_are_spread_over_all_slots(self, pool, signals):
        @reusing
        def meet(item):
            if item >= 2000:
                (signals / f"pid-{os.getpid()}").touch()
                wait_for(lambda: len(holders(signals)) == 4)

        assert meet.map(range(2004)) == [None] * 2004

    def test_one_free_slot_is_enough(self, pool, signals):
        others = [gp.function(hold_until).submit(signals / "go") for _ in range(3)]
        assert len(set(reusing(lambda item: os.getpid()).map(range(50)))) == 1
        assert sorted(active(pool)) == sorted(job.id for job in others)
        (signals / "go").touch()

    def test_nothing_is_left_for_the_next_map(self, pool):
        @reusing
        def count(item):
            os.environ["SEEN"] = os.environ.get("SEEN", "") + item
            return os.environ["SEEN"]

        assert [count.map("a"), count.map("b")] == [["a"], ["b"]]

    def test_coroutines_share_one_loop(self, pool):
        @reusing
        async def where(item):
            return os.getpid(), id(asyncio.get_running_loop())

        places = set(where.map(range(50)))
        assert len(places) == len(dict(places))

    def test_ctrl_c_cancels_the_jobs(self, pool, signals):
        process = holding_client(pool, signals)
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate()[1]
        assert not active(pool)
        assert not any(map(alive, holders(signals)))

    def test_the_jobs_end_when_their_caller_dies(self, pool, signals):
        process = holding_client(pool, signals, IMPATIENT)
        process.kill()
        process.communicate()
        wait_for(lambda: not active(pool))
        assert not any(map(alive, holders(signals)))

    def test_a_caller_that_was_away_gets_what_had_ended_and_goes_on(self, pool, signals):
        process = holding_client(pool, signals, IMPATIENT)
        process.send_signal(signal.SIGSTOP)
        (signals / "go").touch()
        wait_for(lambda: not active(pool))
        process.send_signal(signal.SIGCONT)
        assert process.communicate()[0] == f"{[*range(9)]}\n"
        assert runs(signals) == [*range(9)]


def test_with_no_stack_a_scripts_globals_last_beside_its_own_classes(project):
    script = """
        import dataclasses, os
        import gpupool as gp

        SEEN = 0

        @dataclasses.dataclass
        class Item:
            number: int
            def seen(self):
                return SEEN

        @gp.function(reuse=True)
        def count(item):
            global SEEN
            SEEN += 1
            return os.getpid(), item.seen(), item

        items = [Item(number) for number in range(200)]
        results = count.map(items)
        assert [item for _, _, item in results] == items
        assert len({(pid, seen) for pid, seen, _ in results}) == 200
    """
    (project / "count.py").write_text(textwrap.dedent(script))
    subprocess.run([sys.executable, "count.py"], check=True)


def test_a_dropped_connection_runs_nothing_twice(project, signals):
    machines = Machines(project.parent / "machines", "ssh", nodes=1)

    @reusing
    def work(item):
        note(signals, item)
        if item in (300, 301):
            (signals / "cut").touch()
            hold_until(signals / "go")
        return item

    def cut():
        hold_until(signals / "cut")
        machines.hosts[0].cut_connections()
        (signals / "go").touch()

    try:
        with machines.runner():
            threading.Thread(target=cut, daemon=True).start()
            assert work.map(range(1000)) == runs(signals) == [*range(1000)]
    finally:
        machines.close()


@pytest.mark.parametrize("machines", ["local"], indirect=True)
@pytest.mark.parametrize("retries", [0, 1])
def test_the_item_of_a_lost_node_runs_again_only_with_a_retry(machines, signals, retries):
    @reusing(retries=retries)
    def work(item):
        if os.environ["GPUPOOL_NODE"] == "main-2":
            (signals / "held").touch()
            time.sleep(600)
        hold_until(signals / "go")
        return item

    def lose():
        hold_until(signals / "held")
        machines.lose(2)
        (signals / "go").touch()

    with machines.runner():
        threading.Thread(target=lose, daemon=True).start()
        results = work.map(range(20), return_exceptions=True)
    errors = [type(result) for index, result in enumerate(results) if result != index]
    assert errors == ([] if retries else [gp.NodeError])


def test_a_pool_that_sizes_itself_launches_nodes_for_it(project):
    with ranges.attached(gp.PoolSpec(cloud="local", nodes="0..2", gpus_per_node=1)):
        assert reusing(abs).map(range(0, -50, -1)) == [*range(50)]
