"""Loads stored calls and results, whose pickles name classes where an earlier release had them."""

from __future__ import annotations

import pickle

import gpupool

_MOVED_MODULES = {
    "gpupool.decorators": "gpupool.api.decorators",
    "gpupool.options": "gpupool.runner.options",
    "gpupool.inventory": "gpupool.protocol.inventory",
    "gpupool.runner.faults": "gpupool.runner.nodes.errors",
    "gpupool.runner.mapping": "gpupool.runner.jobs.mapping",
}


class StoredUnpickler(pickle.Unpickler):
    """An unpickler that finds gpupool's classes where they are today."""

    def find_class(self, module: str, name: str) -> object:
        if module.startswith("gpupool.") and name in gpupool.__all__:
            return getattr(gpupool, name)
        return super().find_class(_MOVED_MODULES.get(module, module), name)
