"""The wheels from which tests build new environments: gpupool's dependencies, and what a training script needs."""

import importlib.metadata
import shutil
import subprocess
import sys

from tests.provision import REPOSITORY, TOOLS

WHEELS = TOOLS / "wheels"
TRAINING_WHEELS = TOOLS / "training" / "wheels"
TRAINING_PACKAGES = TOOLS / "training" / "site-packages"
"""The same, installed: the environment of a user who trains with Lightning."""
LIGHTNING = "lightning==2.6.6"


def download(folder, *arguments):
    return [sys.executable, "-m", "pip", "download", "-qq", "--dest", folder, *arguments]


def download_torch():
    """Its CPU build, from pip's folders or from PyTorch's index. PyPI's, the last resort, brings gigabytes of CUDA."""
    version = importlib.metadata.version("torch").partition("+")[0]
    for source in (["--no-index"], ["--index-url", "https://download.pytorch.org/whl/cpu"]):
        if subprocess.call(download(TRAINING_WHEELS, "--no-deps", *source, f"torch=={version}+cpu")) == 0:
            return f"torch=={version}+cpu"
    return f"torch=={version}"


def install_training():
    wanted = [download_torch(), LIGHTNING]
    subprocess.run(download(TRAINING_WHEELS, "--find-links", TRAINING_WHEELS, *wanted), check=True)
    draft = TRAINING_PACKAGES.with_name("draft")
    shutil.rmtree(draft, ignore_errors=True)
    offline = ["--quiet", "--no-cache", "--no-index", "--find-links", TRAINING_WHEELS, "--python", sys.executable]
    subprocess.run([sys.executable, "-m", "uv", "pip", "install", *offline, "--target", draft, *wanted], check=True)
    draft.rename(TRAINING_PACKAGES)


def install():
    subprocess.run(download(WHEELS, REPOSITORY, "hatchling", "editables", "setuptools", "tabulate"), check=True)
    if not TRAINING_PACKAGES.exists():
        install_training()
