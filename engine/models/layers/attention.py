"""Causal attention over a layer's paged KV cache."""

from typing import Any

from slackwater.engine.models.interface import ForwardBatch
from slackwater.engine.models.kv_cache_spec import AttentionSpec


class Attention:
    def __init__(self, spec: AttentionSpec, layer_index: int) -> None:
        self._heads, self._window, self._layer = spec.heads, spec.sliding_window, layer_index

    def rotate_and_cache(self, batch: ForwardBatch, qkv: Any) -> None:
        """Apply the rotary embedding to the queries in place, and cache the rotated keys and the values."""
        batch.kernels.rope_store(qkv, self._heads, batch.kv_caches[self._layer], batch.attention_metadata)

    def __call__(self, batch: ForwardBatch, qkv: Any) -> Any:
        cache = batch.kv_caches[self._layer]
        return batch.kernels.attention(qkv, self._heads, cache, batch.attention_metadata, self._window)
