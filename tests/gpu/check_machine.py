"""Fails, and says why, where the GPU tests could only skip."""

import importlib.util
import sys

MODULES = [
    "certifi",
    "cloudpickle",
    "cryptography",
    "pynvml",
    "packaging",
    "pathspec",
    "pydantic",
    "pytest",
    "pytest_timeout",
]


def obstacle():
    if not importlib.util.find_spec("torch"):
        return f"{sys.executable} has no torch. Name a Python that has a CUDA build: make test-gpu PYTHON=PATH"
    import torch

    if not torch.version.cuda:
        return f"no GPU can be used, since torch {torch.__version__} is a build for the CPU."
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"no GPU can be used. CUDA says: {error}"
    if missing := [name for name in MODULES if not importlib.util.find_spec(name)]:
        return (
            f"{', '.join(missing)} cannot be imported. Run `make gpu-packages` where there is an index, and copy .gpu/."
        )
    return None


if __name__ == "__main__" and (reason := obstacle()):
    sys.exit(f"The GPU tests cannot run: {reason}")
