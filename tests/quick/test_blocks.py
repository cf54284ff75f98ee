"""Which stack a call goes to, from threads, tasks and copies."""

import asyncio
import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import pytest

import gpupool as gp
from gpupool.api.targets import runner_for
from gpupool.protocol.inventory import Inventory, Keys
from gpupool.runner.options import Options


def stack(name):
    return gp.Runner(Inventory(name=name, id=name, pools=[], keys=Keys(client="", link="")))


def target():
    return runner_for("function", Options(remote=True), is_function=True).inventory.name


def test_each_thread_keeps_to_its_own_block():
    both_inside = threading.Barrier(2)

    def call(name):
        with stack(name):
            both_inside.wait()
            found = target()
            both_inside.wait()
        return found

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(call, "AB")) == ["A", "B"]


def test_each_task_keeps_to_its_own_block():
    async def call(name):
        with stack(name):
            await asyncio.sleep(0)
            return target()

    async def both():
        return await asyncio.gather(call("A"), call("B"))

    assert asyncio.run(both()) == ["A", "B"]


def test_a_thread_that_is_started_inside_blocks_takes_the_innermost():
    with stack("A"), stack("B"), ThreadPoolExecutor(1) as threads:
        assert threads.submit(target).result() == "B"


def test_a_thread_that_could_belong_to_either_of_two_blocks_is_refused():
    other = stack("B")
    with stack("A"), ThreadPoolExecutor(1) as holder, ThreadPoolExecutor(1) as threads:
        holder.submit(other.__enter__).result()
        refusal = threads.submit(target).exception()
        holder.submit(other.__exit__).result()
    assert "other threads are in those of A and B. Pass stack=" in str(refusal)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda each: pickle.loads(cloudpickle.dumps(each))])
def test_a_copy_of_a_decorated_function_keeps_its_options(duplicate):
    original = gp.function(stack="lab", timeout="1m", secrets=["TOKEN"])(lambda: 1)
    assert duplicate(original)._options == Options(stack="lab", timeout=60, secrets=["TOKEN"])


def test_a_deep_copy_shares_its_runner():
    runner = stack("A")
    assert copy.deepcopy(gp.function(stack=runner)(print))._options.stack is runner
