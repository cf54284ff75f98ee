"""Finds the integrations, so that the core need not name any."""

from __future__ import annotations

import functools
import importlib
from pathlib import Path
from types import ModuleType


@functools.cache
def integration_modules(name: str) -> list[ModuleType]:
    """The module of this name in each package of `gpupool.integrations` that has one."""
    files = sorted((Path(__file__).parents[1] / "integrations").glob(f"*/{name}.py"))
    return [importlib.import_module(f"gpupool.integrations.{file.parent.name}.{name}") for file in files]
