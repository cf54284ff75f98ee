"""What a script defines and sets works in a job as it does in the script."""

import json
import os
import pickle
import sys
import textwrap

import pytest

import gpupool as gp
from gpupool.integrations.mlflow.client import in_use
from gpupool.node import values
from gpupool.runner.packing.analysis import follow_imports, read_file
from gpupool.runner.packing.call import pack
from tests.support.commands import run
from tests.support.pools import Machines, as_json
from tests.support.values import job_request

SCRIPT = """
from __future__ import annotations
import abc, contextlib, dataclasses, enum, functools, io, json, logging, multiprocessing, os, pathlib, pickle, sys
import collections, random, threading, types, typing
from os import environ
from random import random as draw
import gpupool as gp, gpupool.protocol.inventory

WIDTH = 3
log = logging.getLogger(__name__)

class Colour(enum.Enum):
    RED = 1

@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    colour: Colour = Colour.RED

class Outer:
    class Inner:
        pass

class OnlyAnArgument(typing.NamedTuple):
    x: int

class NeverNamed(collections.UserList):
    def width(self):
        return WIDTH

@functools.total_ordering
class Model(abc.ABC):
    @functools.cached_property
    def weights(self): return [1, 2]
    @functools.singledispatchmethod
    def kind(self, value): return "other"
    @kind.register(int)
    def _(self, value): return "int"
    @functools.lru_cache(2)
    def twice(self, value): return 2 * value
    four = functools.partialmethod(twice, 2)
    def __lt__(self, other): return False

@functools.singledispatch
def describe(value): return "thing"
@describe.register(list)
def _(value): return [describe(each) for each in value]
@describe.register(Config)
def _(value): return "config"

@functools.cache
def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

@contextlib.contextmanager
def entered(): yield "inside"

@entered()
def under_a_context_manager(): return "inside"

@functools.wraps(describe)
def wraps_a_dispatcher(value): return describe(value)

Step, Arguments = typing.NewType("Step", int), typing.ParamSpec("Arguments")
longest_first = functools.cmp_to_key(lambda a, b: len(b) - len(a))

class Size(enum.Enum):
    SMALL = TINY = (2, 64)
    def __init__(self, layers, width): self.width = width

class Point:
    __slots__ = ("x",)

class Schedule:
    def width(self): return WIDTH

class Settings(types.ModuleType): pass
json.__class__ = Settings  # as torch.backends.cudnn has a class of its own

def annotated(step: Step = Step(2), arguments=Arguments): return pickle.loads(pickle.dumps(Step))(step)
def sorts(): return sorted(["a", "bb"], key=longest_first)
def enum_members(): return Size["TINY"].width, list(Size.__members__)
def has_slots(): return not hasattr(Point(), "__dict__")
def module_of_its_own_class(): return json.dumps([])
def own_environ(): return "GPUPOOL_JOB_ID" in environ, "CALLERS_SECRET" in environ
def given_environ(variables): return variables["CALLERS_SECRET"]

def own_generator():
    random.seed(1)
    return draw() == random.Random(1).random()

def decorated():
    with entered() as where:
        model, results = Model(), [describe([1, Config()]), fibonacci(60)]
        return [model.weights, model.kind(1), model.kind(""), model.four(), *results, where]

def pickled(argument, inner):
    values = [Config(), Model(), argument, inner, describe, fibonacci]
    return [type(each).__name__ for each in pickle.loads(pickle.dumps(values))]

def saved_by_torch():
    import torch
    torch.save({"config": Config()}, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)["config"] == Config()

def loaded(checkpoint): return pickle.loads(checkpoint).width()
def hints(): return typing.get_type_hints(Config)["colour"].__name__
def beside_the_script(): return pathlib.Path(__file__).with_name("word.txt").read_text()

def in_a_spawned_worker():
    with multiprocessing.get_context("spawn").Pool(1) as workers:
        return workers.apply(fibonacci, [30]), workers.apply(describe, [Config()])

def logs():
    log.info("shown")
    log.log(25, "named")
    log.debug("hidden")
    logging.getLogger("verbose").debug("disabled")
    logging.getLogger("chatty").info("hidden")

if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="{levelname} from {name}: {message}", style="{")
    logging.getLogger("chatty").setLevel(logging.ERROR)
    logging.getLogger("verbose").setLevel(logging.DEBUG)
    logging.disable(logging.DEBUG)
    logging.addLevelName(25, "NOTICE")
    calls = {
        decorated: (), pickled: (OnlyAnArgument(1), Outer.Inner()), saved_by_torch: (), hints: (),
        loaded: (pickle.dumps(NeverNamed()),), beside_the_script: (), in_a_spawned_worker: (),
        under_a_context_manager: (), wraps_a_dispatcher: ([1],), annotated: (), sorts: (), enum_members: (),
        has_slots: (), module_of_its_own_class: (), own_environ: (), given_environ: (os.environ,), own_generator: (),
    }
    os.environ["CALLERS_SECRET"] = "given"
    names = {value: name for name, value in list(globals().items()) if isinstance(value, types.FunctionType)}
    results = {}
    with gp.Runner(gpupool.protocol.inventory.Inventory.load(json.loads(sys.argv[1]))):
        for function, arguments in calls.items():
            try:
                results[names[function]] = gp.function(function)(*arguments)
            except gp.GpuPoolError as error:
                results[names[function]] = str(error)
        job = gp.function(logs).submit()
        job.wait()
        results["logs"] = job.logs()
        gp.function(lambda: Schedule())()
        WIDTH = 4
        results["came_back"] = Schedule().width()
        LOCK = threading.Lock()
        try:
            gp.function(lambda: LOCK.locked())()
        except gp.SpecError as error:
            results["refused"] = str(error).partition(" (")[0]
    print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """What each of the script's functions gave on an SSH host."""
    folder = tmp_path_factory.mktemp("script")
    (project := folder / "project").mkdir()
    (project / "train.py").write_text(SCRIPT)
    (project / "word.txt").write_text("beside")
    machines = Machines(folder / "machines", "ssh", nodes=1)
    try:
        return json.loads(run(sys.executable, "train.py", as_json(machines.inventory()), cwd=project).stdout)
    finally:
        machines.close()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("decorated", [[1, 2], "int", "other", 4, ["thing", "config"], 1548008755920, "inside"]),
        ("pickled", ["Config", "Model", "OnlyAnArgument", "Inner", "function", "_lru_cache_wrapper"]),
        ("saved_by_torch", True),
        ("loaded", 3),
        ("hints", "Colour"),
        ("beside_the_script", "beside"),
        ("in_a_spawned_worker", [832040, "config"]),
        ("under_a_context_manager", "inside"),
        ("wraps_a_dispatcher", ["thing"]),
        ("annotated", 2),
        ("sorts", ["bb", "a"]),
        ("enum_members", [64, ["SMALL", "TINY"]]),
        ("has_slots", True),
        ("module_of_its_own_class", "[]"),
        ("own_environ", [True, False]),
        ("given_environ", "given"),
        ("own_generator", True),
        ("came_back", 4),
        ("refused", "Cannot send the job: LOCK cannot be pickled"),
        ("logs", "INFO from __main__: shown\nNOTICE from __main__: named\n"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isidentifier() else "",
)
def test_a_scripts_function(results, function, expected):
    assert results[function] == expected


def test_a_scripts_compiled_function_is_refused_by_name():
    import torch

    def step(x):
        return x + 1

    step.__module__ = "__main__"
    with pytest.raises(gp.SpecError, match="step is wrapped by torch's compiler"):
        pack((torch.compile(step, backend="eager"), (), {}))


@pytest.mark.parametrize(
    "source",
    [
        "lambda: environ",
        "lambda given=environ: given",
        "lambda *, given=environ: given",
        "(lambda enclosed: lambda: enclosed)(environ)",
    ],
)
def test_a_function_that_names_environ_stores_none_of_it(monkeypatch, source):
    monkeypatch.setenv("TOKEN", "hunter2")
    pickled = values.dumps(eval(source, {"__name__": "__main__", "environ": os.environ}))
    assert b"hunter2" not in pickled
    assert pickle.loads(pickled)() is os.environ


def reach_of(project, script, **modules):
    for name, text in {"script": script, **modules}.items():
        (project / f"{name}.py").write_text(textwrap.dedent(text))
    return follow_imports(read_file(project / "script.py"), [str(project)])


def test_a_variable_that_a_script_sets_above_its_import_of_torch_takes_effect(project):
    (project / "train.py").write_text(
        "import os\nprint('top')\nos.environ['ATEN_CPU_CAPABILITY'] = 'default'\n"
        "import torch\nprint(torch.backends.cpu.get_cpu_capability())\n"
    )
    with Machines(project.parent / "machines", "local", nodes=1).runner() as runner:
        job = runner.launch("train.py", gpus=1)
        job.result()
        assert job.logs() == "top\nDEFAULT\n"


@pytest.mark.parametrize(
    ("script", "option", "tracked"),
    [
        ("# no mlflow here\nprint('mlflow')", None, False),
        ("import helper", None, True),
        ("def later():\n    from mlflow.pytorch import log_model", None, True),
        ("TrainingArguments(report_to=['mlflow'])", None, True),
        ("import helper", False, False),
        ("", True, True),
    ],
)
def test_use_decides_whether_mlflow_is_set_up_and_the_option_overrides(project, monkeypatch, script, option, tracked):
    monkeypatch.delitem(sys.modules, "mlflow", raising=False)
    reach = reach_of(project, script, helper="import mlflow")
    assert in_use(job_request(), reach, option) == tracked


def test_a_resumed_job_that_lost_its_index_credentials_builds_nothing(project, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", "http://me:password@127.0.0.1:9/simple")
    machines = Machines(project.parent / "machines", "local", nodes=1, gpus=1)
    with machines.runner() as runner:
        runner.launch("sleep", ["600"], torch=False)
        queued = gp.function(image={"pip": ["private-package"]})(print).submit()
        machines.reboot(0)
        with pytest.raises(gp.JobError, match="(?i)credentials.*submit"):
            queued.result()
    assert "private-package" not in queued.logs()


def test_a_resumed_job_that_lost_its_mlflow_credentials_does_not_run(project, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:9")
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "token")
    # It chooses its own experiment, so the caller asks the server nothing.
    (project / "train.py").write_text("import mlflow\nmlflow.set_experiment('mine')")
    machines = Machines(project.parent / "machines", "local", nodes=1, gpus=1)
    with machines.runner() as runner:
        runner.launch("sleep", ["600"], torch=False, mlflow=False)
        queued = runner.launch("train.py", torch=False)
        machines.reboot(0)
        with pytest.raises(gp.NodeError, match="secrets were held only in its memory"):
            queued.result()
