"""Expert models with random weights: their products against the memory's bandwidth, and one stream of each."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers

from benchmarks.gpu.bench import Bench, Figure
from benchmarks.gpu.serving import Driver, start_engine
from slackwater.engine.models.config import ModelConfig
from slackwater.engine.models.registry import parse_config
from slackwater.kernels.gpu.backend import TritonKernels
from tests.kernels.weights import random_weight

_TARGETS = {"16-bit": ("bfloat16", 0.85), "FP8": ("fp8-blocks", 0.85), "int4": ("int4", 0.5)}
_FAMILIES = {"Qwen3-30B-A3B": "Qwen3Moe", "GLM-4.7-Flash": "Glm4MoeLite"}


class RandomModel:
    """A checkpoint whose tensors are made as the engine asks for them, because two copies would not fit."""

    def __init__(self, bench: Bench, name: str, layers: int | None) -> None:
        shape = bench.size.expert_models[name] | ({"num_hidden_layers": layers} if layers else {})
        config = getattr(transformers, f"{_FAMILIES[name]}Config")(**shape)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        self.name, self._bench, self._tensors = name, bench, model.state_dict()
        raw = {"architectures": [type(model).__name__], "dtype": str(bench.dtype).removeprefix("torch.")}
        self.config = parse_config(name, config.to_dict() | raw)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor = torch.empty(self._tensors[name].shape, device=self._bench.where, dtype=self._bench.dtype)
        return tensor.normal_(float("norm" in name), 0.02)


def products(bench: Bench, model: RandomModel, bytes_per_s: float) -> Iterator[Figure]:
    """Both products of one layer and the sum over each token's experts, without routing and sorting.

    On a GPU with FP8 tensor cores, the FP8 figure includes quantizing the activations.
    """
    experts, hidden, tokens = model.config.experts, model.config.hidden_size, bench.size.expert_tokens
    assert experts is not None
    kernels = TritonKernels(bench.where, bench.dtype, model.config.heads)
    x = torch.randn(tokens, hidden, device=bench.where, dtype=bench.dtype)
    router = kernels.router(torch.randn(experts.count, hidden) * hidden**-0.5, None, experts.routing)
    assignment = kernels.route(x, router)
    touched = len(assignment.experts.unique())
    for label, (name, least) in _TARGETS.items():
        # Each expert gets a copy of its own, so equal values save no memory traffic.
        ups = [random_weight(name, experts.intermediate_size, hidden)[0]] * experts.count
        downs = [random_weight(name, hidden, experts.intermediate_size)[0]] * experts.count
        gated, down = kernels.gated_expert_matrices(ups, ups), kernels.expert_matrices(downs)

        def layer(gated: Any = gated, down: Any = down) -> torch.Tensor:
            return kernels.expert_linear(kernels.expert_swiglu(x, gated, assignment), down, assignment)

        stored = sum(part.nbytes for each in (gated, down) for part in (each.values, each.scales) if part is not None)
        read = stored * touched / experts.count / (seconds := bench.seconds(layer))
        detail = f"{1e6 * seconds:,.0f} µs for {touched} of {model.name}'s experts: {read / 1e9:,.0f} GB/s"
        yield Figure(f"Expert product, {tokens} tokens, {label}", read / bytes_per_s, detail, least=least)


def one_stream(bench: Bench, model: RandomModel, bytes_per_s: float) -> Figure:
    runner = start_engine(bench, model.name, model.config, model, slots=1)
    if not getattr(runner, "graphs", None):
        raise RuntimeError(f"{model.name} failed the start-up check, and the log above names the cause.")
    per_token_s = Driver(bench, runner).stream_s(bench.size.stream)[1]
    floor_s = parameters_per_token(model.config) * bench.dtype.itemsize / bytes_per_s
    detail = f"{1000 * per_token_s:.2f} ms a token, and {1000 * floor_s:.2f} to read the weights that it uses"
    return Figure(f"One stream of {model.name}, against its floor", floor_s / per_token_s, detail, least=0.6)


def parameters_per_token(config: ModelConfig) -> float:
    """All but the embedding table and the experts that the token does not choose."""
    assert config.experts is not None
    routed = sum(count for name, count in config.matrices.items() if ".experts." in name)
    unused = routed * (1 - config.experts.routing.top_k / config.experts.count)
    return config.parameters - config.matrices["model.embed_tokens"] - unused
