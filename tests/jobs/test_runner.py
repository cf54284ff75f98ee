"""Calls on a pool: the same tests over local nodes and over sshd hosts."""

import asyncio
import gzip
import importlib
import inspect
import mmap
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import time
import urllib.error
import urllib.request
import zipfile
from pathlib import Path

import pytest

import gpupool as gp
from tests.support.pools import Machines, client
from tests.support.processes import alive, on_each, wait_for
from tests.support.sshd import listening


def hold_until(path):
    while not os.path.exists(path):
        time.sleep(0.02)


def everything_under(*folders):
    return b"".join(path.read_bytes() for folder in folders for path in Path(folder).rglob("*") if path.is_file())


class TestRanks:
    def test_each_rank_knows_its_place_and_is_started_by_the_elastic_agent(self, pool):
        offset = 100

        @gp.distributed(gpus=4)
        def place(scale):
            rt = gp.runtime
            sizes = rt.get_world_size(), rt.get_local_world_size()
            ranks = offset + scale * rt.get_global_rank(), rt.get_node_rank(), rt.get_local_rank()
            return *ranks, *sizes, os.environ["TORCHELASTIC_USE_AGENT_STORE"]

        assert place.distributed(2) == [(100 + 2 * r, r // 2, r % 2, 4, 2, "True") for r in range(4)]

    def test_ddp_over_two_nodes_ends_with_the_weights_of_one_process(self, pool):
        import torch

        def fit(distributed):
            torch.manual_seed(0)
            network = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)).double()
            x, y, model = torch.randn(10, 12, 8).double(), torch.randn(10, 12, 1).double(), network
            if distributed:
                torch.distributed.init_process_group("gloo")
                model, rank = torch.nn.parallel.DistributedDataParallel(network), torch.distributed.get_rank()
                x, y = x[:, rank::3], y[:, rank::3]
            optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
            for inputs, targets in zip(x, y, strict=True):
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(model(inputs), targets).backward()
                optimizer.step()
            return network.state_dict()

        job = gp.distributed(gpus=3)(fit).submit(True)
        for weights in job.result():
            torch.testing.assert_close(weights, fit(False), rtol=0, atol=1e-9)
        assert len(job.record.nodes) == 2

    def test_output_streams_live_and_is_marked_by_rank(self, pool, signals, capfd):
        @gp.distributed(gpus=4)
        def talk():
            print("hello", gp.runtime.get_global_rank())
            print("warning", file=sys.stderr)
            hold_until(signals / "go")

        job = talk.submit()
        wait_for(lambda: job.logs().count("hello") == 4)
        assert job.status() == "running"
        (signals / "go").touch()
        job.follow()
        out, err = capfd.readouterr()
        assert sorted(out.splitlines()) == [f"[rank {rank}] hello {rank}" for rank in range(4)]
        assert "[rank 3] warning" in err

    def test_the_log_so_far_shows_unfinished_lines_and_does_not_pass_them_off_as_whole(self, pool, signals):
        @gp.distributed(gpus=2, torch=False)
        def halting():
            print("step", end="")
            hold_until(signals / "go")
            print(" 1\nstep", end="")

        job = halting.submit()
        so_far = wait_for(lambda: (log := job.logs()).count("step") == 2 and log)
        assert sorted(so_far.split("\n")) == ["[rank 0] step", "[rank 1] step"]
        (signals / "go").touch()
        job.wait()
        whole = [f"[rank {rank}] {line}\n" for rank in (0, 1) for line in ("step", "step 1")]
        assert sorted(job.logs().splitlines(keepends=True)) == whole

    def test_a_forked_job_behaves_as_in_a_new_interpreter(self, pool):
        import torch

        class Squares(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                return index * index

        @gp.distributed(gpus=2)
        def look():
            import multiprocessing
            import random

            import numpy

            leaked = os.environ.get("LEFT_BEHIND")
            os.environ["LEFT_BEHIND"] = "yes"
            multiprocessing.set_start_method("fork")
            loaded = [int(each) for each in torch.utils.data.DataLoader(Squares(), num_workers=1)]
            draws = [torch.rand(1, dtype=torch.double).item(), numpy.random.rand(), random.random()]
            return draws, (leaked, os.environ.get("COLOUR"), loaded, torch.get_num_threads())

        first, second = look.options(env={"COLOUR": "a b'$(c)"}).distributed(), look.distributed()
        assert len({draw for draws, _ in first + second for draw in draws}) == 12
        assert first[0][1] == (None, "a b'$(c)", [0, 1, 4, 9], 1)
        assert second[1][1] == (None, None, [0, 1, 4, 9], 1)

    def test_variables_that_are_read_at_import_take_effect(self, pool):
        zone = gp.function(lambda: time.tzname[0])
        assert [zone.options(env={"TZ": name})() for name in ("AAA-1", "BBB-2")] == ["AAA", "BBB"]

    def test_a_cold_rank_imports_torch_itself_and_is_still_the_elastic_agents(self, pool, project, monkeypatch):
        monkeypatch.setenv("TOKEN", "hidden")
        (project / "cold.py").write_text(
            textwrap.dedent("""
                import os, sys
                assert "torch" not in sys.modules and os.environ["TOKEN"] not in open("/proc/self/cmdline").read()
                os.environ["ATEN_CPU_CAPABILITY"] = "default"
                import torch
                torch.distributed.init_process_group("gloo")
                print(torch.backends.cpu.get_cpu_capability(), os.environ["TORCHELASTIC_USE_AGENT_STORE"])
                torch.distributed.barrier()
                if torch.distributed.get_rank():
                    os._exit(7)
            """)
        )
        job = pool.launch("cold.py", gpus=2, warm=False, secrets=["TOKEN"])
        with pytest.raises(gp.JobError, match="rank 1 .* exited with code 7 before it had finished"):
            job.result()
        assert job.logs().count("DEFAULT True") == 2

    def test_a_script_runs_as_under_torchrun(self, pool, project):
        (project / "helper.py").write_text("FACTOR = 10")
        (project / "my train.py").write_text(
            textwrap.dedent("""
                import atexit, os, sys, torch, torch.distributed as dist, helper
                dist.init_process_group("gloo")
                total = torch.tensor(dist.get_rank() * helper.FACTOR)
                dist.all_reduce(total)
                never_closed = open(f"total-{dist.get_rank()}.txt", "w")
                never_closed.write(f"{int(total)} {sys.argv[1:]} {__name__}")
                atexit.register(print, "goodbye")
            """)
        )
        job = pool.launch("my train.py", ["a b", "$(x)"])
        job.result()
        assert job.logs().count("goodbye") == 4
        assert (job.fetch() / "total-3.txt").read_text() == "60 ['a b', '$(x)'] __main__"

    @pytest.mark.parametrize("torch", [True, False])
    def test_a_script_that_leaves_by_os_exit_with_0_has_succeeded(self, pool, project, torch):
        (project / "leave.py").write_text("import os\nos._exit(0)")
        assert pool.launch("leave.py", torch=torch).wait() == "succeeded"

    def test_archives_that_a_script_and_its_module_left_open_are_whole(self, pool, project):
        (project / "journal.py").write_text("import gzip\nfile = gzip.open('journal.gz', 'wt')")
        (project / "train.py").write_text(
            textwrap.dedent("""
                import journal, zipfile
                class Trainer:
                    def __init__(self): self.cycle, self.archive = self, zipfile.ZipFile("samples.zip", "w")
                trainer = Trainer()
                trainer.archive.writestr("first", "sample")
                __builtins__.print("entry", file=journal.file)
            """)
        )
        job = pool.launch("train.py", gpus=1, torch=False)
        job.result()
        assert gzip.decompress((job.fetch() / "journal.gz").read_bytes()) == b"entry\n"
        assert zipfile.Path(job.fetch() / "samples.zip", "first").read_text() == "sample"

    def test_ray_spans_the_nodes_is_authenticated_and_goes(self, pool, signals):
        @gp.ray_launch(gpus=3)
        def survey():
            import ray

            ray.init()

            @ray.remote(num_gpus=1)
            class Probe:
                def node(self):
                    print("asked an actor")
                    return os.environ["GPUPOOL_NODE"]

            nodes = ray.get([probe.node.remote() for probe in [Probe.remote() for _ in range(3)]])
            code = "import os, ray; ray._raylet.GcsClient(os.environ['RAY_ADDRESS']).internal_kv_get(b'key', None)"
            env = {**os.environ, "RAY_AUTH_TOKEN": "0" * 64, "RAY_py_gcs_connect_timeout_s": "2"}
            stranger = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
            hold_until(signals / "go")
            return sorted(nodes), ray.cluster_resources()["GPU"], stranger.stdout + stranger.stderr

        job = survey.submit()
        wait_for(lambda: job.logs().count("asked an actor") == 3 or not job.is_active, 300)
        (signals / "go").touch()
        nodes, gpus, refusal = job.result()
        assert (nodes, gpus) == (sorted([pool.nodes[0].name] * 2 + [pool.nodes[1].name]), 3)
        assert "uthentication" in refusal
        assert not pool.machines.leftovers()


def test_rays_state_api_starts_when_it_is_imported_and_wants_the_token(project):
    patient = {"RAY_DASHBOARD_STARTUP_TIMEOUT_S": 400, "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": 400}

    @gp.ray_launch(gpus=1, env=patient)
    def ask():
        import ray.util.state

        wait_for(lambda: listening(8265), 400)
        try:
            urllib.request.urlopen("http://127.0.0.1:8265/api/jobs/")
        except urllib.error.HTTPError as refusal:
            return [node.state for node in ray.util.state.list_nodes(timeout=120)], refusal.code

    with Machines(project.parent / "machines", "local", nodes=1).runner():
        assert ask.distributed() == (["ALIVE"], 401)


class TestCode:
    def test_a_job_runs_the_code_as_it_was_when_submitted(self, pool, project, signals, monkeypatch):
        monkeypatch.syspath_prepend(project)
        read = gp.function(lambda: importlib.import_module("settings").VALUE)
        blocker = gp.distributed(gpus=4, torch=False)(hold_until).submit(signals / "go")
        jobs = []
        for value in (1, 2):
            (project / "settings.py").write_text(f"VALUE = {value}")
            jobs.append(read.submit())
        assert [job.status() for job in jobs] == ["queued"] * 2
        (project / "settings.py").write_text("VALUE = 3")
        (signals / "go").touch()
        assert [job.result() for job in jobs] == [1, 2]
        assert (blocker.wait(), read()) == ("succeeded", 3)

    def test_nothing_that_a_job_does_to_its_folder_reaches_the_next_or_leads_outside(self, pool, project, signals):
        outside = signals / "outside"
        for folder in (outside, project / "data"):
            folder.mkdir()
            (folder / "notes.txt").write_text("mine")
        (project / "settings.txt").write_text("1")

        @gp.function
        def litter(how):
            before = sorted(map(str, Path().rglob("*"))), Path("settings.txt").read_text()
            if how == "in place":
                with open("settings.txt", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
                    mapped[0:1] = b"2"
            elif how == "links":
                os.makedirs("empty/folder"), os.symlink("nowhere", "broken"), os.symlink(outside / "notes.txt", "far")
                Path("epoch-1").write_text("weights"), os.symlink("epoch-1", "latest")
                shutil.rmtree("data"), os.symlink(outside, "data")
            return before

        hows = ["nothing", "in place", "nothing", "links", "nothing"]
        assert [litter(how) for how in hows] == [(["data", "data/notes.txt", "settings.txt"], "1")] * 5
        home = {path.name: path.read_text() for path in project.glob("gpupool_runs/*/*") if path.is_file()}
        assert home == {"settings.txt": "2", "epoch-1": "weights", "latest": "weights"}
        assert (outside / "notes.txt").read_text() == "mine"

    def test_functions_and_classes_of_a_script_travel_and_reach_spawned_workers(self, pool, project):
        code = """
            import multiprocessing
            class Point:
                def __init__(self, x): self.x = x
            def shifted(point): return Point(point.x + 1)
            @gp.function
            def move(point):
                with multiprocessing.get_context("spawn").Pool(1) as workers:
                    return workers.apply(shifted, [point])
            moved = move(Point(1))
            print(type(moved) is Point, moved.x)
        """
        assert client(pool.inventory, textwrap.dedent(code)).communicate()[0] == "True 2\n"

    def test_python_versions_are_compared_before_anything_is_unpickled(self, pool, project, signals, monkeypatch):
        class Trap:
            def __reduce__(self):
                return Path.touch, (signals / "unpickled",)

        monkeypatch.setattr("gpupool.runner.packing.recipes.PYTHON", "3.99")
        with pytest.raises(gp.JobError, match=r"has Python 3\.\d+, and a function from Python 3\.99"):
            gp.function(lambda trap: None)(Trap())
        assert not (signals / "unpickled").exists()
        (project / "script.py").touch()
        assert pool.launch("script.py", gpus=1, torch=False).wait() == "succeeded"

    def test_an_async_function_is_run_and_any_keyword_reaches_it(self, pool):
        @gp.function
        async def echo(**keywords):
            return await asyncio.sleep(0, keywords)

        assert echo(self=1, function=2) == {"self": 1, "function": 2}

    def test_methods_run_remotely(self, pool):
        class Model:
            weight = 3

            @gp.function
            def predict(self, x):
                return self.weight * x, "GPUPOOL_JOB_ID" in os.environ

        assert (Model().predict(2), Model().predict.local(2)) == ((6, True), (6, False))


class TestFailures:
    @pytest.mark.parametrize(
        ("fault", "said"),
        [
            ("raise", "raised ValueError: the cause"),
            ("raise and leave the group", "raised ValueError: the cause"),
            ("kill", "was killed by SIGKILL. That is usually the kernel, when memory runs out"),
            ("exhaust memory", "raised MemoryError"),
            ("exit", "exited with code 7 before it had finished"),
        ],
    )
    def test_the_earliest_failure_stops_every_rank(self, pool, fault, said):
        @gp.distributed(gpus=4)
        def work():
            import torch.distributed as dist

            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            dist.init_process_group("gloo")
            dist.barrier()
            if dist.get_rank() == 1:
                time.sleep(600)
            if dist.get_rank() == 3:
                time.sleep(0.2)
                {"kill": lambda: os.kill(os.getpid(), 9), "exit": lambda: os._exit(7)}.get(fault, int)()
                bytearray(1 << 60 if fault == "exhaust memory" else 0)
                if fault == "raise and leave the group":
                    inspect.unwrap(dist.destroy_process_group)()  # which closes its connections at once
                raise ValueError("the cause")
            dist.barrier()

        with pytest.raises(gp.JobError) as caught:
            work.distributed()
        assert (caught.value.rank, caught.value.node) == (3, pool.nodes[1].name)
        assert said in str(caught.value)
        if fault.startswith("raise"):
            assert 'raise ValueError("the cause")' in str(caught.value)
            assert repr(caught.value.__cause__) == "ValueError('the cause')"
        assert not pool.machines.leftovers()

    def test_each_thing_that_cannot_travel_has_its_own_error(self, pool):
        class Picky(Exception):
            def __init__(self, first, second):
                super().__init__(f"{first} and {second}")

        def raise_picky():
            raise Picky(1, 2)

        with pytest.raises(gp.SpecError, match="lock cannot be pickled"):
            gp.function(lambda number, lock: None)(1, lock=threading.Lock())
        with pytest.raises(gp.JobError, match="returned a result that cannot be pickled"):
            gp.function(lambda: threading.Lock())()
        with pytest.raises(gp.JobError, match=r"(?s)Picky: 1 and 2.*could not be rebuilt") as caught:
            gp.function(raise_picky)()
        assert caught.value.__cause__ is None
        with pytest.raises(gp.JobError, match="exited with code 0 instead of returning"):
            gp.function(lambda: sys.exit())()

    def test_a_command_that_cannot_start_says_why(self, pool, project):
        (project / "broken.py").write_text("def (")
        (project / "run.sh").write_text("true")
        for command, said in [
            ("broken.py", "raised SyntaxError: invalid syntax"),
            ("run.sh", "has no program 'run.sh'. Make it executable and write ./run.sh"),
            ("absent", "has no program 'absent'. Check its name"),
        ]:
            with pytest.raises(gp.JobError, match=said):
                pool.launch(command, gpus=1, torch=False).result()

    def test_slips_of_a_new_user_are_named(self, pool, project):
        for command in ("torchrun a.py", "/bin/python3 -m torch.distributed.run a.py", "-m torch.distributed.launch"):
            with pytest.raises(gp.SpecError, match="starts the ranks itself. Leave out"):
                pool.launch(command.split()[0], command.split()[1:])
        (project / ".gitignore").write_text("data.csv")
        (project / "data.csv").touch()
        job = gp.function(open).submit("data.csv")
        with pytest.raises(gp.JobError, match="data.csv exists here.*--include"):
            job.result()
        assert "exists here" not in str(pytest.raises(gp.JobError, gp.function(open), "absent.csv").value)
        with pytest.raises(gp.SpecError, match="has no rank 1"):
            job.logs(rank=1)
        with pytest.raises(gp.GpuPoolError, match="Is a directory. Name another file"):
            job.report(project)

    def test_code_that_insists_on_cuda_is_told_why_it_fails(self, pool):
        if pool.groups[0].head().facts.real_gpus:
            pytest.skip("these ranks have real GPUs")
        with pytest.raises(gp.JobError, match="its ranks run on the CPU"):
            gp.distributed(gpus=2)(lambda: importlib.import_module("torch").ones(1).cuda()).distributed()

    @pytest.mark.parametrize("ending", ["cancel", "timeout", "return"])
    def test_every_ending_leaves_no_process(self, pool, signals, ending):
        @gp.distributed(gpus=4, torch=False, timeout=5 if ending == "timeout" else None)
        def stubborn():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            escaped = subprocess.check_output("setsid env -i sleep 600 >/dev/null 2>&1 & echo $!", shell=True, cwd="/")
            (signals / f"pid-{int(escaped)}").touch()
            if ending != "return":
                hold_until(signals / "never")

        job = stubborn.submit()
        wait_for(lambda: len(list(signals.glob("pid-*"))) == 4)
        if ending == "cancel":
            job.cancel()
        assert job.wait() == {"cancel": "cancelled", "timeout": "failed", "return": "succeeded"}[ending]
        assert not any(alive(int(path.name[4:])) for path in signals.glob("pid-*"))
        if ending == "timeout":
            stacks = sorted((job.fetch() / "stacks").iterdir())
            assert ["hold_until" in path.read_text() for path in stacks] == [True] * 4
        assert gp.distributed(gpus=4, torch=False)(lambda: 1).distributed() == [1] * 4

    def test_a_job_that_kills_its_process_group_ends_only_itself(self, pool):
        agent = pool.machines.agent(0).pid
        with pytest.raises(gp.JobError, match="was killed by SIGTERM"):
            pool.launch("sh", ["-c", "kill 0"], torch=False).result()
        assert pool.machines.agent(0).pid == agent and gp.function(abs)(-1) == 1

    def test_ctrl_c_cancels_the_job(self, pool):
        code = "import time\ngp.distributed(gpus=4)(lambda: (print('started'), time.sleep(600))).distributed()"
        caller = client(pool.inventory, code, start_new_session=True)
        assert "started" in caller.stdout.readline()
        os.killpg(caller.pid, signal.SIGINT)
        assert caller.wait() == -signal.SIGINT
        assert pool.jobs()[-1].record.state == "cancelled"
        assert not pool.machines.leftovers()

    def test_ctrl_c_cancels_a_job_that_its_caller_has_not_begun_to_watch(self, pool):
        code = """
            import signal, sys, time
            def interrupt(event, arguments):
                if event == "import" and arguments[0] == "gpupool.runner.jobs.watching":
                    signal.raise_signal(signal.SIGINT)
            sys.addaudithook(interrupt)
            gp.function(time.sleep)(30)
        """
        assert client(pool.inventory, textwrap.dedent(code)).wait() == -signal.SIGINT
        assert pool.jobs()[-1].record.state == "cancelled"

    @pytest.mark.parametrize("call", ["hold(30)", "hold.map([30])", "hold.options(reuse=True).map([30])"])
    def test_ctrl_c_that_comes_in_a_finalizer_cancels_the_job(self, pool, call):
        code = f"""
            import signal, time
            class Garbage:
                def __del__(self):
                    signal.raise_signal(signal.SIGINT)
            signal.signal(signal.SIGUSR1, lambda *_: Garbage())
            hold = gp.function(lambda seconds: (print("started"), time.sleep(seconds)))
            {call}
        """
        caller = client(pool.inventory, textwrap.dedent(code))
        assert "started" in caller.stdout.readline()
        caller.send_signal(signal.SIGUSR1)
        assert caller.wait() == -signal.SIGINT
        assert pool.jobs()[-1].record.state == "cancelled"

    def test_the_users_exception_is_retried_only_when_asked(self, pool):
        @gp.function(retries=2)
        def flaky():
            assert os.environ["GPUPOOL_ATTEMPT"] == "3"
            return "third time"

        job = flaky.submit()
        assert (job.wait(), job.record.attempt) == ("failed", 1)
        assert flaky.options(retry_on_error=True)() == "third time"


class TestQueue:
    def test_a_job_outlives_its_client_and_another_gets_its_result(self, pool, signals):
        code = f"""
            import os, time
            @gp.function
            def slow():
                print("started")
                while not os.path.exists({str(signals / "go")!r}): time.sleep(0.02)
                return 42
            slow()
        """
        caller = client(pool.inventory, textwrap.dedent(code))
        assert caller.stdout.readline() == "started\n"
        caller.kill()
        (signals / "go").touch()
        assert pool.job(pool.jobs()[-1].id).result() == 42

    def test_jobs_wait_their_turn_and_have_their_own_slots_and_ports(self, pool, signals):
        @gp.distributed(torch=False)
        def hold(gate):
            hold_until(signals / gate)
            return os.environ["GPUPOOL_NODE"], os.environ["GPUPOOL_SLOTS"], os.environ["MASTER_PORT"]

        first, second, large, small = (hold.options(gpus=gpus).submit("go") for gpus in (1, 1, 4, 1))
        assert [job.status() for job in (first, second, large, small)] == ["running", "running", "queued", "queued"]
        (signals / "go").touch()
        (one,), (other,) = first.result(), second.result()
        assert one[0] == other[0] and one[1] != other[1] and one[2] != other[2]
        assert (large.wait(), small.wait()) == ("succeeded", "succeeded")
        assert small.record.started >= large.record.ended

    def test_what_can_never_fit_is_refused_at_once(self, pool):
        with pytest.raises(gp.SpecError, match="main has 4 GPUs on 2 nodes"):
            gp.distributed(gpus=5)(print).submit()
        with pytest.raises(gp.SpecError, match="main has 2 GPUs on 1 node"):
            gp.function(gpus=3)(print).submit()

    def test_map_fills_the_pool_keeps_order_and_survives_a_failure(self, pool, signals, capfd):
        @gp.function
        def invert(number):
            (signals / f"started-{number}").touch()
            wait_for(lambda: len(list(signals.glob("started-*"))) >= 4)
            return 60 // number

        assert invert.map([1, 2, 3, 4, 5, 6]) == [60, 30, 20, 15, 12, 10]
        assert "6/6" in capfd.readouterr().err
        with pytest.raises(gp.JobError, match="1 of 3 calls failed") as caught:
            invert.map([1, 0, 2])
        assert caught.value.results[::2] == [60, 30]
        assert isinstance(caught.value.results[1].__cause__, ZeroDivisionError)


class TestData:
    def test_every_nodes_output_comes_home(self, pool, project):
        @gp.distributed(gpus=4, torch=False)
        def write():
            folder = Path(os.environ["GPUPOOL_OUTPUT_DIR"], "a b")
            folder.mkdir(exist_ok=True)
            (folder / f"{gp.runtime.get_global_rank()}.bin").write_bytes(bytes(range(256)) * 10_000)

        write.distributed()
        files = sorted(project.glob("gpupool_runs/*/a b/*"))
        assert [path.name for path in files] == ["0.bin", "1.bin", "2.bin", "3.bin"]
        assert files[3].read_bytes() == bytes(range(256)) * 10_000
        assert pool.jobs()[-1].record.unfetched == []

    def test_large_values_are_not_copied_in_the_client(self, pool):
        code = """
            import resource, numpy
            peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
            gp.function(lambda: None)()
            before = peak()
            size = gp.function(len)(numpy.ones(200 << 20, numpy.uint8))
            print(int(gp.function(numpy.ones)(size, numpy.uint8).sum()) >> 20, peak() - before)
        """
        megabytes, growth = map(int, client(pool.inventory, textwrap.dedent(code)).communicate()[0].split())
        assert megabytes == 200
        assert growth < 300

    def test_logs_arrive_byte_for_byte(self, pool, project):
        written = b"\xff\xfe broken\n\r 10%\r 99%\n" + b"x" * 3_000_000 + b'\n\0\0\0\2\0\0\0\0{}gpupool {"socket"\n'
        written += b"".join(b"%d\n" % number for number in range(200_000)) + b"no newline"

        @gp.function
        def flood():
            with open(1, "wb", closefd=False) as out:
                out.write(written)

        with (project / "log").open("wb") as log:
            flood.submit().follow(into=log)
        assert (project / "log").read_bytes() == written

    def test_secrets_reach_the_job_and_no_disk_or_command_line(self, pool, project, signals, monkeypatch):
        monkeypatch.setenv("HF_TOKEN", token := f"hf_{os.urandom(16).hex()}")

        @gp.distributed(gpus=4, torch=False, secrets=["HF_TOKEN"])
        def use():
            print("ready")
            hold_until(signals / "go")
            return os.environ["HF_TOKEN"][::-1]

        job = use.submit()
        wait_for(lambda: job.logs().count("ready") == 4)
        seen = everything_under(pool.machines.root(0), pool.machines.root(1), project.parent)
        seen += repr(on_each(pool.machines.job_processes(), lambda each: (each.cmdline(), each.environ()))).encode()
        (signals / "go").touch()
        assert token.encode() not in seen and job.id.encode() in seen
        assert job.result() == [token[::-1]] * 4
        with pytest.raises(gp.SpecError, match="The secret ABSENT is not set"):
            use.options(secrets=["ABSENT"]).submit()

    def test_a_port_is_forwarded_and_a_shell_opens(self, pool, project):
        @gp.function
        def serve():
            import http.server

            server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
            print(server.server_port)
            server.handle_request()

        (project / "page.txt").write_text("served")
        job = serve.submit()
        port = pool.forward(int(wait_for(lambda: (log := job.logs()).endswith("\n") and log)), node=0)
        assert urllib.request.urlopen(f"http://127.0.0.1:{port}/page.txt").read() == b"served"
        assert subprocess.check_output(pool.agent(1).shell(["echo", "a  b; $(c)"])).endswith(b"a  b; $(c)\n")
