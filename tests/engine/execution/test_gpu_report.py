import json
import os
import subprocess
import sys
import time

import pytest
import torch

from benchmarks.gpu import experts, report
from benchmarks.gpu.bench import FULL, Bench, Figure
from benchmarks.gpu.parts import Part, chosen

# A host that has only what the report asks for.
ABSENT = """
import gc, sys
gc.disable()  # With torch and transformers loaded, collecting takes seconds of this test's time.
gc.collect = lambda: 0
for name in "aiohttp fastapi llguidance msgspec numba PIL psutil pydantic redis sqlalchemy".split():
    sys.modules[name] = None
"""


@pytest.mark.slow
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
    assert all(words in (tmp_path / "gpu.md").read_text() for words in ("| Harvest |", "Skipped the HTTP parts"))


@pytest.mark.slow
def test_the_http_parts_run_at_toy_size(tmp_path):
    parts = ["stream", "bulk", "steady", "sampling", "fp8"]
    command = [sys.executable, "-m", "benchmarks.gpu", "--toy", "--out", tmp_path, "--parts", *parts]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    figures = {figure["name"]: figure["value"] for figure in json.loads((tmp_path / "gpu.json").read_text())}
    assert len(figures) == 12
    assert figures["Queue beside 2 streams with a 25 ms target, over its rate alone"] > 0
    assert figures["With a schema, over greedy"] > 0
    assert figures["Queued batch with FP8, output tokens a second"] > 0


def test_a_part_brings_the_one_that_it_needs():
    assert [part.name for part in chosen(["gate", "bulk"])] == ["start", "bulk", "speed", "gate"]


@pytest.mark.timeout(method="thread")
def test_a_part_that_hangs_or_does_not_fit_costs_only_its_own_figures(tmp_path, monkeypatch):
    class Parts:
        def hangs(self):
            yield Figure("Before the hang", 1, "")
            time.sleep(60)

        def quick(self):
            yield Figure("After it", 22_000, "", least=15_000)

    monkeypatch.setattr(report, "_LEAST_LIMIT_S", 0)
    written = report.Report("Title", tmp_path, time.monotonic(), limit_s=600)
    for part in (Part("hangs", 0.1), Part("follows", 1, needs="hangs"), Part("long", 601), Part("quick", 60)):
        written.run(part, Parts())
    text = (tmp_path / "gpu.md").read_text()
    expected = "| Before the hang | 1 |", "Stopped `hangs`", "it needs `hangs`", "`--parts long`", "15,000 | yes"
    assert [words for words in expected if words not in text] == [] and not written.failed


@pytest.mark.parametrize(("name", "total", "per_token"), [("Qwen3-30B-A3B", 30.5, 3.0), ("GLM-4.7-Flash", 29.9, 3.6)])
def test_the_expert_models_have_about_30_billion_parameters_and_use_a_tenth(name, total, per_token):
    config = experts.RandomModel(Bench(FULL, "meta", torch.bfloat16, None, None), name, None).config
    assert config.parameters / 1e9 == pytest.approx(total, abs=0.05)
    assert experts.parameters_per_token(config) / 1e9 == pytest.approx(per_token, abs=0.05)
