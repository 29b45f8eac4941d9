"""What is timed without a server: transformers, and Slackwater's linear layers alone."""

import functools
import statistics
import time
import timeit
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.servers import MODEL


@functools.cache
def _transformers() -> tuple[Any, Any]:
    """float32, which on a CPU without 16-bit arithmetic is its fastest type."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    return model, AutoTokenizer.from_pretrained(MODEL)


class _Stopwatch(list[float]):
    """A streamer, which `generate` hands the prompt and then each token."""

    def put(self, _: Any) -> None:
        self.append(time.monotonic())

    def end(self) -> None:
        pass


def _generate(batch: list[tuple[str, int]], streamer: _Stopwatch | None = None) -> int:
    model, tokenizer = _transformers()
    inputs, count = tokenizer([prompt for prompt, _ in batch], return_tensors="pt"), batch[0][1]
    output = model.generate(**inputs, do_sample=False, min_new_tokens=count, max_new_tokens=count, streamer=streamer)
    return int(output.numel() - inputs["input_ids"].numel())


def transformers_batch(batch: list[tuple[str, int]]) -> int:
    return _generate(batch)


def transformers_stream(batch: list[tuple[str, int]]) -> tuple[float, float]:
    started, token_times = time.monotonic(), _Stopwatch()
    count = _generate(batch, token_times)
    return token_times[1] - started, (token_times[-1] - token_times[1]) / (count - 1)


@functools.cache
def _runner() -> Any:
    from slackwater.engine.config import EngineConfig
    from slackwater.engine.execution.loading import load_runner
    from slackwater.engine.models.checkpoint import fetch

    return load_runner(EngineConfig(fetch(MODEL), Path(), device="cpu", kv_cache_mb=8))


def linear_floor() -> dict[str, float]:
    """Output tokens per second if attention, sampling, scheduling and HTTP were free."""
    from slackwater.engine.models.interface import ForwardBatch

    runner = _runner()
    model, batch = runner.model, ForwardBatch(runner.kernels, runner.kv_caches)

    def step_s(tokens: int, sampled: int) -> float:
        x = np.random.default_rng(0).standard_normal((tokens, model.config.hidden_size), np.float32)

        def step() -> None:
            for layer in model.layers:
                layer.qkv_proj(batch, x)
                layer.o_proj(batch, x)
                layer.mlp.down(batch, layer.mlp.up(batch, x))
            if sampled:
                model.lm_head(batch, x[:sampled])

        return statistics.median(timeit.repeat(step, number=1, repeat=9))

    prefill_token_s, decode_s = step_s(192, 0) / 192, step_s(32, 32)
    return {
        "bulk": 32 * 64 / (32 * 128 * prefill_token_s + 63 * decode_s),
        "prefix": 32 * 32 / ((512 + 32 * 32) * prefill_token_s + 31 * decode_s),
    }
