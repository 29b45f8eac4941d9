"""Peak memory while a model loads on the CPU, in the working tree and at an earlier commit.

    python -m benchmarks.load_memory [REVISION] [--model NAME]

The limit is the loaded model's resident size plus the checkpoint's largest tensor. The exit status is 1 if the working
tree goes over it.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

from rich import print
from rich.table import Table
from safetensors import safe_open

from benchmarks import revisions
from benchmarks.servers import HERE, record
from slackwater.core.settings import FIRST_RUN_MODEL
from slackwater.engine.models.checkpoint import WEIGHT_FILES, fetch

COLUMNS = {"peak_mb": "Peak, MB", "resident_mb": "Resident, MB", "excess_mb": "Peak - resident, MB", "seconds": "s"}


def tensor_sizes_mb(folder: Path) -> list[float]:
    sizes = []
    for path in folder.glob(WEIGHT_FILES):
        with safe_open(path, "pt") as file:
            sizes += [file.get_tensor(name).nbytes / 1e6 for name in file.keys()]  # noqa: SIM118
    return sizes


def load(code: revisions.Code, model: str, kv_cache_mb: int) -> dict[str, float]:
    command = [sys.executable, "-P", HERE / "load_once.py", model, str(kv_cache_mb)]
    figures = json.loads(subprocess.check_output(command, env=os.environ | code.environment))
    return figures | {"excess_mb": figures["peak_mb"] - figures["resident_mb"]}


def main(args: argparse.Namespace) -> int:
    checkpoint = fetch(args.model)
    sizes_mb = tensor_sizes_mb(checkpoint.folder)
    # The KV cache is allocated after the weights, so a large one would hide their peak. This is about two blocks.
    kv_cache_mb = (2 * checkpoint.config.block_bytes(4) >> 20) + 1
    with revisions.working_tree() as now:
        codes = {"now": now, "then": revisions.export(args.revision)}
        # The first round is dropped, because it may compile kernels or read the files from disk.
        _, *rounds = (
            {name: load(code, args.model, kv_cache_mb) for name, code in codes.items()} for _ in range(1 + args.rounds)
        )
    labels = {name: code.label for name, code in codes.items()}
    tensors = {"all_tensors_mb": sum(sizes_mb), "largest_tensor_mb": max(sizes_mb)}
    record("load_memory", labels | tensors | {"model": args.model, "kv_cache_mb": kv_cache_mb, "rounds": rounds})

    caption = f"Medians. The tensors take {sum(sizes_mb):.1f} MB, and the largest {max(sizes_mb):.1f} MB."
    table = Table("", *COLUMNS.values(), "Always within the limit", caption=caption)
    met = {name: all(each[name]["excess_mb"] <= max(sizes_mb) for each in rounds) for name in codes}
    for name, label in labels.items():
        cells = (f"{median(each[name][key] for each in rounds):.2f}" for key in COLUMNS)
        table.add_row(f"{name}: {label}", *cells, "yes" if met[name] else "NO")
    print(table)
    return int(not met["now"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("revision", nargs="?", default=revisions.BASELINE)
    parser.add_argument("--model", default=FIRST_RUN_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    sys.exit(main(parser.parse_args()))
