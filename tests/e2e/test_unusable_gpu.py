"""The real commands on a machine where NVML shows a GPU and torch finds none."""

import os
from pathlib import Path

import pytest
import torch

from tests.support.serving import Serve, slackwater

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this GPU")]

CAUSE = "on the CPU, because torch cannot use this machine's NVIDIA H100"
SITECUSTOMIZE = "import runpy; runpy.run_path({!r})['FakeLibrary']('GPU-0', []).install()"


def test_the_banner_the_log_and_doctor_say_so(tmp_path, monkeypatch):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(SITECUSTOMIZE.format(str(Path(__file__).parents[1] / "support/nvml.py")))
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    doctor = slackwater("doctor", "--data-dir", tmp_path / "data")
    assert doctor.returncode == 1
    assert f"FAIL  Models will run {CAUSE}" in doctor.stdout
    with Serve(tmp_path, "--model", "sentence-transformers/all-MiniLM-L6-v2") as server:
        server.start()
        assert f"Warning: Models run {CAUSE}" in server.output
        assert f"This model runs {CAUSE}" in server.output
