"""For someone who has an account. It starts one small GPU for a few minutes, and costs a few cents.

GPUPOOL_SMOKE=aws .venv/bin/pytest tests/clouds/test_smoke.py
"""

import json
import os

import pytest

from tests.support.commands import gpupool

CLOUD = os.environ.get("GPUPOOL_SMOKE")


@pytest.mark.skipif(not CLOUD, reason="needs a real cloud account: set GPUPOOL_SMOKE to aws or gcp")
@pytest.mark.timeout(3600)
def test_a_real_node_passes_every_live_check(tmp_path):
    pool = {"cloud": CLOUD, "gpu": "t4", "image": {"pip": ["torch", "numpy"]}}
    (tmp_path / "smoke.yaml").write_text(json.dumps({"pools": {"main": pool}}))
    report = json.loads(gpupool("doctor", "smoke.yaml", "--live", "--yes", "--json", cwd=tmp_path).stdout)
    assert [step["state"] for step in report["steps"] if step["check"].startswith("main: ")] == ["ok"] * 7
