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
from slackwater.engine.config import EngineConfig
from slackwater.engine.execution import calibration
from slackwater.engine.execution.loading import load_runner
from slackwater.engine.inputs import GenerationRequest
from slackwater.engine.models.checkpoint import fetch
from slackwater.engine.scheduling.block_manager import BlockManager
from slackwater.engine.scheduling.scheduler import Scheduler

DECODES = 24
GREEDY = Sampling(temperature=0)


def grow(name: str, lengths: list[int], kv_cache_mb: int) -> dict[int, Any]:
    """One prompt, longer each time; what was prefilled before comes from the cache."""
    runner = load_runner(EngineConfig(fetch(name), Path(), device="cpu", kv_cache_mb=kv_cache_mb))
    scheduler = Scheduler(BlockManager(runner.blocks), calibration.measure(runner, 1), 1)
    executor = runner.local_executor()
    tokens = np.random.default_rng(0).integers(0, runner.model.config.vocab_size, max(lengths)).tolist()
    token_bytes = runner.model.config.block_bytes(runner.kernels.kv_dtype.itemsize) // BLOCK_TOKENS
    process, results = psutil.Process(), {}
    for length in lengths:
        before = peak = process.memory_info().rss
        cached = max(results, default=0) // BLOCK_TOKENS * BLOCK_TOKENS
        scheduler.add_request(GenerationRequest(0, Tier.SYNC, b"", tokens[:length], length + DECODES, sampling=GREEDY))
        steps_s: deque[float] = deque(maxlen=DECODES - 1)
        while True:
            started = time.perf_counter()
            if (output := scheduler.schedule(0)) is None:
                break
            execution = executor.submit(output)
            while execution.run_segment():
                if output.num_tokens > 1:
                    peak = max(peak, process.memory_info().rss)
            scheduler.advance(output)
            scheduler.update_from_output(output, execution.result(), None)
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
