import json
import os
import subprocess
import sys

import pytest
import torch

from benchmarks.gpu import experts
from benchmarks.gpu.bench import FULL, Bench

# A host that has only what the report asks for.
ABSENT = """
import gc, sys
gc.disable()  # With torch and transformers loaded, collecting takes seconds of this test's time.
gc.collect = lambda: 0
for name in "aiohttp fastapi llguidance msgspec numba PIL psutil pydantic redis sqlalchemy".split():
    sys.modules[name] = None
"""


def test_the_report_runs_at_toy_size_on_a_bare_host(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ABSENT)
    command = [sys.executable, "-m", "benchmarks.gpu", "--toy", "--out", tmp_path]
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    figures = {figure["name"]: figure for figure in json.loads((tmp_path / "gpu.json").read_text())}
    assert len(figures) == 20
    assert figures["Kernels and graphs passed their start-up check"]["met"]
    assert figures["One stream of GLM-4.7-Flash, against its floor"]["value"] > 0
    assert figures["Bulk, over transformers' best"]["value"] > 0
    assert "| Harvest |" in (tmp_path / "gpu.md").read_text()


@pytest.mark.parametrize(("name", "total", "per_token"), [("Qwen3-30B-A3B", 30.5, 3.0), ("GLM-4.7-Flash", 29.9, 3.6)])
def test_the_expert_models_have_about_30_billion_parameters_and_use_a_tenth(name, total, per_token):
    config = experts.RandomModel(Bench(FULL, "meta", torch.bfloat16, None, None), name, None).config
    assert config.parameters / 1e9 == pytest.approx(total, abs=0.05)
    assert experts.parameters_per_token(config) / 1e9 == pytest.approx(per_token, abs=0.05)
