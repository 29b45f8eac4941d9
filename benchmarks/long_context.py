"""Decode cost against context length, and prefill memory, at engine level.

python -m benchmarks.long_context
"""

import json
import statistics
import tempfile
import time
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import transformers

from slackwater.core.models import BLOCK_TOKENS
from slackwater.core.requests import Sampling, Tier
from slackwater.core.settings import FIRST_RUN_MODEL
from slackwater.engine.execution import calibration
from slackwater.engine.execution.model_runner import load_runner
from slackwater.engine.messages import Load
from slackwater.engine.models.checkpoint import fetch
from slackwater.engine.scheduling.block_manager import BlockManager
from slackwater.engine.scheduling.scheduler import Scheduler
from slackwater.engine.scheduling.sequence import Sequence

DECODES = 24


def grow(name: str, lengths: list[int], kv_cache_mb: int) -> dict[int, Any]:
    """One prompt, longer each time; what was prefilled before comes from the cache."""
    runner = load_runner(Load(fetch(name), Path(), device="cpu", kv_cache_mb=kv_cache_mb))
    scheduler = Scheduler(BlockManager(runner.blocks), calibration.measure(runner, 1), 1)
    tokens = np.random.default_rng(0).integers(0, runner.model.config.vocab_size, max(lengths)).tolist()
    token_bytes = runner.model.config.kv_values_per_token * runner.model.kernels.kv_itemsize
    process, results = psutil.Process(), {}
    for length in lengths:
        before = peak = process.memory_info().rss
        cached = max(results, default=0) // BLOCK_TOKENS * BLOCK_TOKENS
        scheduler.add(Sequence(0, Tier.SYNC, b"", tokens[:length], length + DECODES, sampling=Sampling(temperature=0)))
        steps_s: deque[float] = deque(maxlen=DECODES - 1)
        while True:
            started = time.perf_counter()
            if not (plan := scheduler.plan(0)):
                break
            step = runner.step(plan.chunks)
            try:
                while True:
                    next(step)
                    if plan.shape.rows > 1:
                        peak = max(peak, process.memory_info().rss)
            except StopIteration as done:
                scheduler.commit(plan, [sample.token_id for sample in done.value])
            steps_s.append(time.perf_counter() - started)
        results[length] = {
            "decode_ms": round(1000 * statistics.median(steps_s), 2),
            "peak_growth_mb": round((peak - before) / 2**20),
            "new_kv_mb": round((length - cached) * token_bytes / 2**20),
        }
    return results


def save_tiny(folder: Path, vocab_size: int = 256) -> str:
    torch.manual_seed(0)
    sizes = {"vocab_size": vocab_size, "hidden_size": 64, "intermediate_size": 128, "max_position_embeddings": 1 << 19}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    (folder / "tokenizer.json").write_text("{}")
    return str(folder)


if __name__ == "__main__":
    print("real", json.dumps(grow(FIRST_RUN_MODEL, [125, 1000, 2000, 4000, 8000], 512), indent=1), flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        print("tiny", json.dumps(grow(save_tiny(Path(temporary)), [1 << n for n in range(15, 19)], 160), indent=1))
