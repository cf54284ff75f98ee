"""What a type checker makes of the public API, in a user's project with no plugin."""

import runpy
import shutil
import sys
from pathlib import Path

from tests.support.commands import run

SAMPLES = Path(__file__).parent / "typed"
# Libraries whose sources take minutes to read, and which none of the checked signatures names.
SETTINGS = """\
[mypy]
strict = True
[mypy-pulumi_aws.*,pulumi_gcp.*,torch.*,ray.*,mlflow.*,distributed.*,dask.*,numpy.*,IPython.*]
follow_imports = skip
follow_imports_for_stubs = True
"""


def test_mypy_accepts_the_good_uses_and_finds_each_mistake(project):
    shutil.copytree(SAMPLES, project, dirs_exist_ok=True)
    (project / "mypy.ini").write_text(SETTINGS)
    assert "no issues found in 2 source files" in run(sys.executable, "-m", "mypy", "good.py", "bad.py").stdout


def test_the_good_uses_run(project):
    assert runpy.run_path(str(SAMPLES / "good.py"))["spec"].ttl == 6 * 3600
