import json
import os
import subprocess
import sys

# A host that has only what the report asks for.
ABSENT = """
import sys
for name in "aiohttp fastapi llguidance msgspec numba PIL psutil pydantic redis sqlalchemy".split():
    sys.modules[name] = None
"""


def test_the_report_runs_at_toy_size_on_a_bare_host(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ABSENT)
    command = [sys.executable, "-m", "benchmarks.gpu", "--toy", "--out", tmp_path]
    run = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    figures = {figure["name"]: figure for figure in json.loads((tmp_path / "gpu.json").read_text())}
    assert len(figures) == 14
    assert figures["Kernels and graphs passed their start-up check"]["met"]
    assert figures["Bulk, over transformers' best"]["value"] > 0
    assert "| Harvest |" in (tmp_path / "gpu.md").read_text()
