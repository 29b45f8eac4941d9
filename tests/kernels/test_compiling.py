import json
import os
import subprocess
import sys

import pytest


# sm_80 has 163 KB for a block, but the consumer cards that run the same code have 99.
# Both dtypes take the same memory. Each architecture gets both, and between them each shape of heads gets both.
@pytest.mark.parametrize(
    ("architecture", "shared_kb", "dtypes"),
    [
        (80, 99, ["bfloat16", "float16"]),
        (90, 227, ["float16", "bfloat16"]),
        pytest.param(80, 99, ["products"], marks=pytest.mark.slow, id="80-every product"),
        pytest.param(90, 227, ["products"], marks=pytest.mark.slow, id="90-every product"),
    ],
)
def test_every_variant_compiles_within_shared_memory(architecture, shared_kb, dtypes):
    command = [sys.executable, "-m", "tests.kernels.compiling", str(architecture), *dtypes]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    variants = json.loads(run.stdout)
    assert len({variant["name"] for variant in variants}) >= 15
    for variant in variants:
        assert variant["cubin"] and variant["shared"] <= shared_kb << 10, variant
        assert variant["tensor_cores"] == variant["name"].startswith(("attend", "multiply")), variant
