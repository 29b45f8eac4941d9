"""The Llama decoder. Mistral adds a sliding window to it, Qwen2 attention biases, and Qwen3 a norm on each head."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from slackwater.engine.models.config import ModelConfig
from slackwater.engine.models.layers.rope import Rope
from slackwater.engine.models.loader import WeightLoader
from slackwater.kernels.interface import Floats, Heads, Ints, Kernels, Layout


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Any
    qkv: Any
    head_norms: tuple[Any, ...]
    out: Any
    mlp_norm: Any
    gate_up: Any
    down: Any
    window: int | None


class Llama:
    def __init__(self, config: ModelConfig, weights: WeightLoader, kernels: Kernels) -> None:
        self.config = config
        self.kernels = kernels
        self.heads = Heads(config.query_heads, config.kv_heads, config.head_size)
        self.rope = Rope(config.rope, config.head_size)
        self.embedding = kernels.matrix(weights["model.embed_tokens.weight"])
        self.layers = [self._layer(weights, index) for index in range(len(config.windows))]
        self.norm = kernels.vector(weights["model.norm.weight"])
        self.output = self.embedding if config.tied_embeddings else kernels.matrix(weights["lm_head.weight"])

    def _layer(self, weights: WeightLoader, index: int) -> Layer:
        k, layer = self.kernels, f"model.layers.{index}"

        def merged(*names: str) -> Any:
            paths = [f"{layer}.{name}_proj" for name in names]
            bias = torch.cat([weights[f"{path}.bias"] for path in paths]) if f"{paths[0]}.bias" in weights else None
            return k.matrix(torch.cat([weights[f"{path}.weight"] for path in paths]), bias)

        head_norms = [f"{layer}.self_attn.{name}_norm.weight" for name in "qk"]
        return Layer(
            attention_norm=k.vector(weights[f"{layer}.input_layernorm.weight"]),
            qkv=merged("self_attn.q", "self_attn.k", "self_attn.v"),
            head_norms=tuple(k.vector(weights[name]) for name in head_norms if name in weights),
            out=merged("self_attn.o"),
            mlp_norm=k.vector(weights[f"{layer}.post_attention_layernorm.weight"]),
            gate_up=k.gated_matrix(weights[f"{layer}.mlp.gate_proj.weight"], weights[f"{layer}.mlp.up_proj.weight"]),
            down=merged("mlp.down"),
            window=self.config.windows[index],
        )

    def kv_caches(self, blocks: int) -> list[Any]:
        return [self.kernels.kv_cache(blocks, self.heads) for _ in self.layers]

    def forward(
        self,
        token_ids: Ints,
        layout: Layout,
        sampled: Ints,
        caches: list[Any],
        patches: Iterable[tuple[int, torch.Tensor]] = (),
    ) -> Generator[None, None, Floats | None]:
        """Returns logits [sampled, vocab], or None if no row is sampled. It yields wherever a step may give way."""
        k = self.kernels
        step = k.step(layout, *self.rope.at(layout.positions))
        logits = yield from self.compute(self.embed(token_ids, patches), step, sampled, caches)
        return None if logits is None else k.to_host(logits)

    def embed(self, token_ids: Any, patches: Iterable[tuple[int, torch.Tensor]]) -> Any:
        """Each patch is a row, and the embeddings of a picture that replace those from there on."""
        embedded = self.kernels.embed(self.embedding, token_ids)
        for row, embeddings in patches:
            embedded[row : row + len(embeddings)] = self.kernels.vector(embeddings)
        return embedded

    def compute(self, residual: Any, step: Any, sampled: Any, caches: list[Any]) -> Generator[None, None, Any]:
        """`forward`, from embeddings [rows, hidden] to logits that stay on the device. It yields four times a layer."""
        k, heads, eps, x = self.kernels, self.heads, self.config.norm_eps, None
        for layer, cache in zip(self.layers, caches, strict=True):
            last = layer is self.layers[-1]
            qkv = k.linear(k.add_rms_norm(x, residual, layer.attention_norm, eps), layer.qkv)
            if layer.head_norms:
                k.head_norm(qkv, heads, layer.head_norms[0], layer.head_norms[1], eps)
            k.rope_store(qkv, heads, cache, step)
            if last and not len(sampled):
                return None
            yield
            x = k.attention(qkv, heads, cache, step, layer.window)  # [rows, query heads * head size]
            if last:  # the other rows were needed only for their keys and values
                x, residual = k.take(x, sampled), k.take(residual, sampled)
            x = k.linear(x, layer.out)
            yield
            x = k.swiglu(k.add_rms_norm(x, residual, layer.mlp_norm, eps), layer.gate_up)  # [rows, intermediate]
            yield
            x = k.linear(x, layer.down)
            yield
        return k.linear(k.add_rms_norm(x, residual, self.norm, eps), self.output)
