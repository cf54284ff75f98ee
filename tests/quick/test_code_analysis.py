"""What gpupool reads from a job's code without running it."""

import os
import textwrap

import pytest

import gpupool as gp
from gpupool.runner.packing.analysis import follow_imports, read_file
from gpupool.runner.packing.call import pack
from gpupool.runner.packing.modules import own_folders


def reach_of(project, script, **modules):
    for name, text in {"script": script, **modules}.items():
        (project / f"{name}.py").write_text(textwrap.dedent(text))
    return follow_imports(read_file(project / "script.py"), [str(project)])


@pytest.mark.parametrize(
    ("script", "early"),
    [
        ("import os\nos.environ['OMP_NUM_THREADS'] = '3'\nimport torch", {"OMP_NUM_THREADS"}),
        ("from os import environ\nenviron.setdefault('TORCH_LOGS', 'x')\nimport torch.nn", {"TORCH_LOGS"}),
        ("import os\nos.environ.update({'MKL_DYNAMIC': '0'}, KMP_X='1')\nimport torch", {"MKL_DYNAMIC", "KMP_X"}),
        ("from os import environ as env\nenv['OMP_NUM_THREADS'] = '3'\nimport torch", {"OMP_NUM_THREADS"}),
        ("import os; os.environ['OMP_NUM_THREADS'] = '3'; import torch", {"OMP_NUM_THREADS"}),
        ("import os\ndel os.environ['KMP_X']\nos.environ.pop('MKL_X', None)\nimport torch", {"KMP_X", "MKL_X"}),
        ("with mock.patch.dict(os.environ, OMP_NUM_THREADS='3'):\n    import torch", {"OMP_NUM_THREADS"}),
        ("table[key] = 1\ntable.update(more)\ntable['lr'] = 1\nimport torch", set()),
        ("import settings\nimport torch", {"OPENBLAS_NUM_THREADS"}),
        ("import dotenv\ndotenv.load_dotenv()\nimport torch", {"variables"}),
        ("import os, torch\nos.environ['TORCHDYNAMO_DISABLE'] = '1'", {"TORCHDYNAMO_DISABLE"}),
        ("import os, torch\nos.environ['OMP_NUM_THREADS'] = '3'\nimport settings", set()),
        ("import os\nos.environ['MASTER_PORT'] = os.environ['OMP_NUM_THREADS']\nimport torch", set()),
    ],
)
def test_variables_that_a_warm_start_would_miss_are_found(project, script, early):
    settings = "import os\nos.environ['OPENBLAS_NUM_THREADS'] = '2'"
    assert reach_of(project, script, settings=settings).code.early_variables == early


def test_the_same_holds_for_a_function():
    def train():
        os.environ["OMP_NUM_THREADS"] = "3"
        import torch

        return torch.get_num_threads()

    assert follow_imports(pack((train, (), {})).code, []).code.early_variables == {"OMP_NUM_THREADS"}


def test_a_local_function_does_not_count_as_importing_all_of_its_module():
    assert __name__ not in pack((lambda: None, (), {})).code.imports


def test_a_function_that_uses_gpupool_does_not_count_as_using_mlflow():
    code = pack((lambda: gp.runtime.get_global_rank(), (), {})).code
    assert not follow_imports(code, own_folders()).imports("mlflow")
