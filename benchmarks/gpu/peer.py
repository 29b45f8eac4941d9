"""The model in transformers, which also lends Slackwater its random weights."""

import time
from typing import Any

import torch
import transformers

from benchmarks.gpu.bench import Bench


def random_model(bench: Bench, layers: int | None) -> Any:
    torch.manual_seed(0)
    shape = bench.size.model | ({"num_hidden_layers": layers} if layers else {})
    config = transformers.LlamaConfig(**shape, max_position_embeddings=8192, architectures=["LlamaForCausalLM"])
    with torch.device(bench.where):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=bench.dtype, attn_implementation="sdpa")
    model.generation_config.eos_token_id = None
    return model.eval()


def tokens_per_s(bench: Bench, model: Any, prompts: list[list[int]]) -> dict[str, float | str]:
    """By its way of batching. One that this installation cannot run has the reason in place of a figure."""
    count = bench.size.bulk.output_tokens

    def static(prompts: list[list[int]]) -> int:
        ids = torch.tensor(prompts, device=bench.where)
        output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count)
        return int(output.numel() - ids.numel())

    def continuous(prompts: list[list[int]]) -> int:
        config = transformers.GenerationConfig(do_sample=False, max_new_tokens=count, eos_token_id=-1)
        tokens = len(prompts) * (len(prompts[0]) + count)
        cache = transformers.ContinuousBatchingConfig(
            block_size=32, num_blocks=tokens // 32 + len(prompts), max_batch_tokens=max(bench.size.max_step_tokens, 32)
        )
        outputs = model.generate_batch(
            prompts, config, continuous_batching_config=cache, progress_bar=False, persistent_manager=True
        )
        return sum(len(output.generated_tokens) for output in outputs.values())

    rates: dict[str, float | str] = {}
    for way in (static, continuous):
        try:
            way([prompt[::-1] for prompt in prompts])
            started, made = time.perf_counter(), way(prompts)
            assert made == count * len(prompts), f"it made {made} tokens"
            bench.cuda.synchronize()
            rates[way.__name__] = made / (time.perf_counter() - started)
        except Exception as error:
            rates[way.__name__] = f"failed with {type(error).__name__}: {str(error)[:200]}"
        bench.cuda.empty_cache()
    getattr(model, "destroy_cached_continuous_batching_manager", list)()
    return rates
