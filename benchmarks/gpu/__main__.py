"""Checks and times the GPU path, and writes benchmarks/out/gpu.md and gpu.json.

    python -m benchmarks.gpu

It needs no network and no installed Slackwater: only torch, triton, transformers, nvidia-ml-py, numpy and pytest.
The parts that measure through HTTP also need Slackwater's other dependencies, and are skipped without them.
`--toy` runs the same code on a CPU, at a size whose figures mean nothing.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu.parts import PARTS, chosen

BEGAN = time.monotonic()
ROOT = Path(__file__).resolve().parents[2]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--toy", action="store_true")
parser.add_argument("--layers", type=int, help="Fewer layers in each model, for a GPU with less than 80 GB.")
parser.add_argument("--out", type=Path, default=ROOT / "benchmarks/out")
parser.add_argument("--parts", nargs="+", default=(), choices=[part.name for part in PARTS], help="By default, all.")
parser.add_argument("--seconds", type=float, default=525, help="A part that would not end by then is skipped.")
options = parser.parse_args()

with tempfile.TemporaryDirectory() as folder:
    (Path(folder) / "slackwater").symlink_to(ROOT)
    (metadata := Path(folder) / "slackwater-0.dist-info").mkdir()  # The gateway asks for its installed version.
    (metadata / "METADATA").write_text("Name: slackwater\nVersion: 0\n")
    sys.path.insert(0, folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    os.environ |= {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(options.toy))}

    from benchmarks.gpu.report import run

    sys.exit(run(chosen(options.parts), options.toy, options.layers, options.out, ROOT, BEGAN, options.seconds))
