"""Installs a rank's instruments in each Python that the rank starts, as with `python train.py` or `mp.spawn`.

Any release of Python may read this file, so its syntax is plain.
"""

import os
import sys


def _run_hidden_one():  # type: () -> None
    """Import the environment's own `sitecustomize`, which this one hides."""
    import importlib.util

    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = this


if "GPUPOOL_RAY_HANDOVER" in os.environ:
    try:
        from gpupool.node.job import ray_handover

        ray_handover.follow()
    except Exception as error:
        # Python would only print it, and a worker would run tasks without the job's variables.
        sys.exit("This process of Ray's could not join its job: " + repr(error))
if sys.version_info >= (3,):  # noqa: UP036
    _run_hidden_one()
if sys.version_info >= (3, 10):  # noqa: UP036
    from gpupool.node.job import instruments

    instruments.install_in_child()
