"""An environment with the lowest Python, torch, Ray and other dependencies that pyproject.toml allows."""

import asyncio
import re
import subprocess
import sys

import rattler

from tests.provision import REPOSITORY, TOOLS
from tests.provision.conda import solve

PREFIX = TOOLS / "lowest"
PYTHON = PREFIX / "bin" / "python"
PYPROJECT = REPOSITORY / "pyproject.toml"


def declared(name):
    """The version after `name>=` in pyproject.toml."""
    return re.search(rf'{re.escape(name)}(?: = ")?>=([\d.]+)', PYPROJECT.read_text())[1]


def install():
    if not PYTHON.exists():
        # PyPI's torch would bring gigabytes of CUDA.
        wanted = [f"python {declared('requires-python')}.*", f"pytorch =={declared('torch')} cpu_generic*", "numpy"]
        asyncio.run(rattler.install(asyncio.run(solve(wanted)), PREFIX, show_progress=False))
    options = ["--quiet", "--compile-bytecode", "--resolution=lowest-direct", "--python", PYTHON]
    command = [sys.executable, "-m", "uv", "pip", "install", *options, "--requirement", PYPROJECT, "--extra=ray"]
    subprocess.run(command, check=True)
