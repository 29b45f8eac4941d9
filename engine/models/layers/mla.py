"""Multi-head latent attention (MLA): every head's key and value are projections of one cached latent a token."""

from typing import Any

from slackwater.engine.models.interface import ForwardBatch, Weights
from slackwater.engine.models.kv_cache_spec import MLAAttentionSpec
from slackwater.engine.models.layers.attention import Attention
from slackwater.engine.models.layers.linear import ColumnParallelLinear, Linear, ReplicatedLinear
from slackwater.kernels.interface import Kernels

_NORM_EPS = 1e-6  # Both latent norms have this in transformers, whatever the config's `rms_norm_eps` is.


class MLAProjections:
    """Gives each token's queries, and its latent with its rotary key.

    They are separate products, since a checkpoint may quantize one and not the other.
    """

    def __init__(self, kernels: Kernels, weights: Weights, name: str) -> None:
        self._q_a_proj: Linear | None = None
        if (norm := f"{name}.q_a_layernorm.weight") in weights:
            self._q_a_proj = ReplicatedLinear(kernels, weights, f"{name}.q_a_proj")
            self._q_a_norm = kernels.vector(weights[norm][:])
        q_proj = f"{name}.q_b_proj" if self._q_a_proj else f"{name}.q_proj"
        self._q_proj = ColumnParallelLinear(kernels, weights, {q_proj: weights.shard.part})
        self._kv_a_proj = ReplicatedLinear(kernels, weights, f"{name}.kv_a_proj_with_mqa")

    def __call__(self, batch: ForwardBatch, x: Any) -> tuple[Any, Any]:
        kv = self._kv_a_proj(batch, x)  # [tokens, rank + rotary]
        if self._q_a_proj:
            x = batch.kernels.add_rms_norm(None, self._q_a_proj(batch, x), self._q_a_norm, _NORM_EPS)
        return self._q_proj(batch, x), kv  # The queries are [tokens, heads * (nope + rotary)].


class MLAAttention(Attention):
    """Its `qkv` is the pair that `MLAProjections` gives."""

    def __init__(self, spec: MLAAttentionSpec, layer_index: int, kernels: Kernels, weights: Weights, name: str) -> None:
        super().__init__(spec, layer_index)
        self._latent = spec.heads
        self._kv_a_norm = kernels.vector(weights[f"{name}.kv_a_layernorm.weight"][:])
        kv_b_proj = weights.dequantized(f"{name}.kv_b_proj", outputs=weights.shard.part)
        self._kv_b_proj = kernels.latent_matrices(kv_b_proj, spec.heads)

    def rotate_and_cache(self, batch: ForwardBatch, qkv: Any) -> None:
        cache = batch.kv_caches[self._layer]
        batch.kernels.latent_store(qkv[1], self._latent, self._kv_a_norm, _NORM_EPS, cache, batch.attention_metadata)

    def __call__(self, batch: ForwardBatch, qkv: Any) -> Any:
        cache = batch.kv_caches[self._layer]
        return batch.kernels.latent_attention(qkv[0], self._latent, self._kv_b_proj, cache, batch.attention_metadata)
