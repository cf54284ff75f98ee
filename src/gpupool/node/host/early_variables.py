"""The environment variables that a warm process has read already, so that setting them after its fork does nothing."""

from __future__ import annotations

import re

# By torch, NumPy, Ray and the libraries that they load.
_READ_AT_IMPORT = re.compile(
    r"(OMP|MKL|KMP|GOMP|OPENBLAS|GOTO|BLIS|NUMEXPR|NPY|ATEN|DNNL|ONEDNN|TRITON|GLOG|RAY|GRPC)_"
    r"|TORCH|PYTORCH|(TMPDIR|TZ)$"
)
# By the loader, the C library and Python, before a script's first line.
_READ_AT_START = re.compile(r"(LD|MALLOC|LC)_|PYTHON|(LANG|HOME)$")


def is_read_at_import(name: str) -> bool:
    """Whether a script that sets it above its `import torch` needs a new interpreter."""
    return bool(_READ_AT_IMPORT.match(name))


def is_read_before_the_fork(name: str) -> bool:
    """Whether a job that has it in `env` needs a warm process that was started with it."""
    return is_read_at_import(name) or bool(_READ_AT_START.match(name))


def read_before_the_fork(variables: dict[str, str]) -> dict[str, str]:
    """Those of a job's variables that its warm process is started with."""
    return {name: value for name, value in variables.items() if is_read_before_the_fork(name)}
