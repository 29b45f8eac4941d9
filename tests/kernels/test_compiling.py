import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.hardware import GPUS

SLOW = [
    *((gpu, "attention", "'SIZE': 256") for gpu in ("RTX 3090", "A100", "H100")),
    *((gpu, "latent", "attend_latent") for gpu in ("RTX 3090", "H100")),
    *((gpu, "products", "int4") for gpu in ("RTX 3090", "H100")),
    *((gpu, "fp8", "apply_scales") for gpu in ("RTX 4090", "H100")),
]
TRITON_OF_TORCH = {"2.13.0": "3.7.1"}
"""What torch's CUDA build requires. Its CPU build, which the tests may run on, does not say."""


@pytest.mark.parametrize(
    ("gpu", "kernels", "among_them"),
    [
        ("RTX 3090", "common", "merge"),
        ("H100", "common", "merge"),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in SLOW),
    ],
)
def test_every_variant_compiles_within_shared_memory(gpu, kernels, among_them):
    command = [sys.executable, "-m", "tests.kernels.compiling", gpu, kernels]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    variants = json.loads(run.stdout)
    assert len(variants) >= 15 and any(among_them in name for name in variants)
    for name, variant in variants.items():
        assert variant["cubin"] and variant["shared"] <= GPUS[gpu].shared_kb << 10, (name, variant)
        assert variant["tensor_cores"] == name.startswith(("attend", "multiply")), name
        assert variant["fp8_cores"] == (kernels == "fp8" and name.startswith("multiply")), name


def test_the_pinned_triton_is_the_one_that_the_pinned_torch_gives_users():
    pins = dict(re.findall(r"(.+)==(.+)", (Path(__file__).parents[2] / "constraints.txt").read_text()))
    assert pins["triton"] == TRITON_OF_TORCH[pins["torch"]]
