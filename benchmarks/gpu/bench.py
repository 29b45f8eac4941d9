"""What every measurement shares: the sizes, the device, and a clock for it."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from slackwater.core.models import Device


class Workload(NamedTuple):
    requests: int
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Size:
    model: dict[str, Any]
    buckets: tuple[int, ...] | None
    max_step_tokens: int
    repeats: int
    bandwidth_bytes: int
    decodes: list[tuple[int, int]]
    """Sequences and their context."""
    prefills: list[int]
    stream: Workload
    bulk: Workload
    sync: Workload
    alone_s: float
    latent_decode: tuple[int, int]
    expert_tokens: int
    expert_models: dict[str, dict[str, Any]]


def _shape(vocab: int, hidden: int, intermediate: int, layers: int, heads: int, kv_heads: int) -> dict[str, Any]:
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    return dict(zip(names.split(), (vocab, hidden, intermediate, layers, heads, kv_heads), strict=True))


def _qwen3_moe(experts: int, top_k: int, width: int, head_size: int) -> dict[str, Any]:
    routing = {"num_experts": experts, "num_experts_per_tok": top_k, "norm_topk_prob": True}
    return routing | {"moe_intermediate_size": width, "head_dim": head_size}


def _glm4_moe_lite(experts: int, top_k: int, width: int, latent: tuple[int, ...]) -> dict[str, Any]:
    names = ["q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"]
    routing = {"n_routed_experts": experts, "num_experts_per_tok": top_k, "n_shared_experts": 1}
    return routing | {"moe_intermediate_size": width} | dict(zip(names, latent, strict=True))


FULL = Size(
    model=_shape(128256, 4096, 14336, 32, 32, 8),
    buckets=None,
    max_step_tokens=2048,
    repeats=9,
    bandwidth_bytes=2 << 30,
    decodes=[(64, 512), (256, 256), (64, 4096), (16, 32768), (1, 262144)],
    prefills=[2048, 8192],
    stream=Workload(1, 128, 256),
    bulk=Workload(256, 128, 256),
    sync=Workload(250, 256, 16),
    alone_s=10.0,
    latent_decode=(64, 8192),
    expert_tokens=32,
    expert_models={
        "Qwen3-30B-A3B": _shape(151936, 2048, 6144, 48, 32, 4) | _qwen3_moe(128, 8, 768, 128),
        "GLM-4.7-Flash": _shape(154880, 2048, 10240, 47, 20, 20)
        | _glm4_moe_lite(64, 4, 1536, (768, 512, 192, 64, 256)),
    },
)
_TOY_MODEL = _shape(64, 16, 16, 1, 1, 1)
TOY = Size(
    model=_TOY_MODEL,
    buckets=(2,),
    max_step_tokens=2,
    repeats=1,
    bandwidth_bytes=1 << 20,
    decodes=[(1, 64)],
    prefills=[33],
    stream=Workload(1, 2, 2),
    bulk=Workload(2, 2, 2),
    sync=Workload(1, 2, 2),
    alone_s=0.2,
    latent_decode=(1, 32),
    expert_tokens=1,
    expert_models={
        "Qwen3-30B-A3B": _TOY_MODEL | _qwen3_moe(2, 1, 16, 16),
        "GLM-4.7-Flash": _TOY_MODEL | _glm4_moe_lite(2, 1, 16, (16,) * 5),
    },
)


@dataclass(frozen=True)
class Bench:
    size: Size
    where: str
    dtype: torch.dtype
    device: Device
    cuda: Any

    def seconds(self, work: Callable[[], object]) -> float:
        """The median for one call, in a graph of several, so that Python's time to launch it does not count."""
        with self.cuda.stream(self.cuda.Stream()):
            self.cuda.synchronize()
            work()
            self.cuda.synchronize()
            graph = self.cuda.CUDAGraph()
            graph.capture_begin(self.cuda.graph_pool_handle())
            for _ in range(self.size.repeats):
                work()
            graph.capture_end()
        times = []
        for _ in range(self.size.repeats):
            started = time.perf_counter()
            graph.replay()
            self.cuda.synchronize()
            times.append((time.perf_counter() - started) / self.size.repeats)
        return statistics.median(times)


class Figure(NamedTuple):
    name: str
    value: float
    detail: str
    least: float | None = None
    most: float | None = None

    @property
    def met(self) -> bool:
        return (self.least is None or self.value >= self.least) and (self.most is None or self.value <= self.most)
