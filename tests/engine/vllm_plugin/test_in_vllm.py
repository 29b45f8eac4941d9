"""Runs `checks.py` in the environment of each vLLM version that the plug-in says it was tested with."""

import os
import subprocess
from pathlib import Path

import pytest

from slackwater.core.settings import FIRST_RUN_MODEL
from slackwater.core.vllm_plugin import TESTED_VERSIONS
from tests.support import vllm
from tests.support.models import folder_of


@pytest.mark.slow
@pytest.mark.parametrize("version", TESTED_VERSIONS)
def test_the_plug_in_passes_its_checks_on_the_real_scheduler(version):
    command = [vllm.venv_of(f"{version}.0") / "bin/python", "-P", "-m", "pytest", "--quiet", "--noconftest"]
    variables = {"MODEL_FOLDER": str(folder_of(FIRST_RUN_MODEL)), **vllm.OFFLINE}
    done = subprocess.run(
        [*command, Path(__file__).with_name("checks.py")], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
