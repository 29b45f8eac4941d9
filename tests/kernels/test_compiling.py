import json
import os
import subprocess
import sys

import pytest


# sm_80 has 163 KB for a block, but the consumer cards that run the same code have 99.
@pytest.mark.parametrize(("architecture", "shared_kb"), [(80, 99), (90, 227)])
def test_every_variant_compiles_within_shared_memory(architecture, shared_kb):
    command = [sys.executable, "-m", "tests.kernels.compiling", str(architecture)]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    variants = json.loads(run.stdout)
    assert len({variant["name"] for variant in variants}) >= 30
    for variant in variants:
        assert variant["cubin"] and variant["shared"] <= shared_kb << 10, variant
        assert variant["tensor_cores"] == variant["name"].startswith("attend"), variant
