"""Checks and times the GPU path, and writes benchmarks/out/gpu.md and gpu.json.

    python -m benchmarks.gpu

It needs no network and no installed Slackwater: only torch, triton, transformers, nvidia-ml-py, numpy and pytest.
`--toy` runs the same code on a CPU, at a size whose figures mean nothing.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--toy", action="store_true")
parser.add_argument("--layers", type=int, help="Fewer layers in each model, for a GPU with less than 80 GB.")
parser.add_argument("--out", type=Path, default=ROOT / "benchmarks/out")
options = parser.parse_args()

with tempfile.TemporaryDirectory() as folder:
    (Path(folder) / "slackwater").symlink_to(ROOT)
    sys.path.insert(0, folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    os.environ |= {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(options.toy))}

    from benchmarks.gpu.report import run

    sys.exit(run(options.toy, options.layers, options.out, ROOT))
