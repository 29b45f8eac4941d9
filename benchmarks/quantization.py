"""What rounding costs a model on the CPU: its perplexity and its weights' resident memory, over those at 16 bits.

python -m benchmarks.quantization [--model NAME] [--tokens N]
"""

import argparse
import ctypes
import math
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import psutil
import tokenizers
import torch

from benchmarks.servers import record
from slackwater.core.models import BLOCK_TOKENS
from slackwater.engine.config import EngineConfig
from slackwater.engine.execution.loading import load_runner
from slackwater.engine.execution.model_runner import ModelRunner
from slackwater.engine.models.checkpoint import fetch
from slackwater.engine.models.interface import ForwardBatch
from slackwater.kernels.cpu.selection import fastest
from slackwater.kernels.interface import Layout

GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WINDOW, KV_CACHE_MB = 512, 64
VARIANTS = {
    "16-bit": (None, "auto"),
    "16-bit, in float32": (None, "float32"),
    "int8": ("int8", "auto"),
    "fp8": ("fp8", "auto"),
}
MOST_PERPLEXITY, MOST_MEMORY = 1.02, 0.6


def resident_bytes() -> int:
    ctypes.CDLL(None).malloc_trim(0)
    return int(psutil.Process().memory_info().rss)


def mean_loss(runner: ModelRunner, token_ids: np.ndarray) -> float:
    positions = np.arange(len(token_ids))
    layout = Layout(positions, np.array([0, len(positions)]), np.arange(WINDOW // BLOCK_TOKENS)[None])
    metadata = runner.kernels.attention_metadata(layout, *runner.model.rope.at(positions))
    batch = ForwardBatch(runner.kernels, runner.kv_caches, token_ids, metadata, positions[:-1])
    for segment in runner.ranks.bind_for_capture(runner.model.segments(needs_logits=True), batch):
        segment()
    return float(torch.nn.functional.cross_entropy(torch.from_numpy(batch.logits), torch.from_numpy(token_ids[1:])))


def measure(model: str, tokens: int, quantize: str | None, cpu_dtype: str) -> tuple[float, int]:
    """Perplexity on the start of the longest pages of Python's language reference, and the weights' bytes."""
    checkpoint = fetch(model, device="cpu", quantize=quantize)
    tokenizer = tokenizers.Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    pages = sorted(set(topics.values()), key=len, reverse=True)[: tokens // WINDOW]
    windows = [np.array(tokenizer.encode(" ".join(page.split())).ids[:WINDOW]) for page in pages]
    fastest("bfloat16", torch.get_num_threads())  # This loads the kernels, which are not the weights' memory.
    before = resident_bytes()
    runner = load_runner(EngineConfig(checkpoint, Path(), "cpu", kv_cache_mb=KV_CACHE_MB, cpu_dtype=cpu_dtype))
    weight_bytes = resident_bytes() - before - (KV_CACHE_MB << 20)
    return math.exp(np.mean([mean_loss(runner, window) for window in windows])), weight_bytes


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE_MOE)
    parser.add_argument("--tokens", type=int, default=4096)
    args, results = parser.parse_args(), {}
    print("| | Perplexity | Over 16-bit | Weights, MB | Over 16-bit |\n|---|---|---|---|---|")
    for name, options in VARIANTS.items():
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            results[name] = perplexity, size = process.submit(measure, args.model, args.tokens, *options).result()
        ratios = perplexity / results["16-bit"][0], size / results["16-bit"][1]
        print(f"| {name} | {perplexity:.3f} | {ratios[0]:.4f} | {size / 1e6:,.0f} | {ratios[1]:.2f} |", flush=True)
    record("quantization", results)
    (perplexity, size), (plain_perplexity, plain_size) = results["int8"], results["16-bit"]
    return perplexity <= MOST_PERPLEXITY * plain_perplexity and size <= MOST_MEMORY * plain_size


if __name__ == "__main__":
    raise SystemExit(not main())
