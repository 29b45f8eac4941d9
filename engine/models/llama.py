"""Llama: a dense decoder with grouped-query attention, RMSNorm and a SwiGLU feed-forward network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from slackwater.engine.models.config import ModelConfig, unsupported
from slackwater.engine.models.interface import ForwardBatch, Segment, Weights
from slackwater.engine.models.kv_cache_spec import AttentionSpec
from slackwater.engine.models.layers.attention import Attention
from slackwater.engine.models.layers.linear import Embedding, GateUpLinear, Linear
from slackwater.engine.models.layers.norm import RMSNorm
from slackwater.engine.models.layers.rope import Rope, context_length_of, rope_parameters
from slackwater.kernels.interface import Heads, Kernels


@dataclass(frozen=True, slots=True)
class LlamaConfig(ModelConfig):
    kv_cache: tuple[AttentionSpec, ...]
    norm_eps: float
    rope: dict[str, Any]
    tied_embeddings: bool


class LlamaDecoderLayer:
    def __init__(self, config: LlamaConfig, index: int, weights: Weights, kernels: Kernels) -> None:
        layer, eps = f"model.layers.{index}", config.norm_eps
        self.is_last = index == len(config.kv_cache) - 1
        self.input_layernorm = RMSNorm(kernels, weights, f"{layer}.input_layernorm", eps)
        self.qkv_proj = Linear(kernels, weights, *(f"{layer}.self_attn.{name}_proj" for name in "qkv"))
        self.attn = Attention(config.kv_cache[index], index)
        self.o_proj = Linear(kernels, weights, f"{layer}.self_attn.o_proj")
        self.post_attention_layernorm = RMSNorm(kernels, weights, f"{layer}.post_attention_layernorm", eps)
        self.gate_up_proj = GateUpLinear(kernels, weights, f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj")
        self.down_proj = Linear(kernels, weights, f"{layer}.mlp.down_proj")

    def segments(self) -> list[Segment]:
        """One for each matrix product. Only the first writes to the KV cache."""
        return [self.write_kv, self.attend, self.mlp_up, self.mlp_down]

    def project_qkv(self, batch: ForwardBatch) -> Any:
        """[tokens, (query heads + 2 * KV heads) * head size], before the rotary embedding."""
        return self.qkv_proj(batch, self.input_layernorm(batch))

    def write_kv(self, batch: ForwardBatch) -> None:
        batch.hidden_states = self.project_qkv(batch)
        self.attn.rotate_and_cache(batch, batch.hidden_states)

    def attend(self, batch: ForwardBatch) -> None:
        x = self.attn(batch, batch.hidden_states)  # [tokens, query heads * head size]
        if self.is_last:  # The tokens that are not sampled were needed only for their keys and values.
            x, batch.residual = batch.kernels.take(x, batch.sampled), batch.kernels.take(batch.residual, batch.sampled)
        batch.hidden_states = self.o_proj(batch, x)

    def mlp_up(self, batch: ForwardBatch) -> None:
        batch.hidden_states = self.gate_up_proj(batch, self.post_attention_layernorm(batch))  # [tokens, intermediate]

    def mlp_down(self, batch: ForwardBatch) -> None:
        batch.hidden_states = self.down_proj(batch, batch.hidden_states)


class LlamaForCausalLM:
    layer_class = LlamaDecoderLayer

    def __init__(self, config: LlamaConfig, weights: Weights, kernels: Kernels) -> None:
        self.config = config
        self.rope = Rope(config.rope, config.heads.size)
        self.embed_tokens = Embedding(kernels, weights, "model.embed_tokens")
        self.layers = [self.layer_class(config, index, weights, kernels) for index in range(len(config.kv_cache))]
        self.norm = RMSNorm(kernels, weights, "model.norm", config.norm_eps)
        self.lm_head = self.embed_tokens if config.tied_embeddings else Linear(kernels, weights, "lm_head")

    def segments(self, needs_logits: bool) -> Sequence[Segment]:
        *others, last = self.layers
        ending = [*last.segments(), self.compute_logits] if needs_logits else [last.write_kv]
        return [self.embed, *(segment for layer in others for segment in layer.segments()), *ending]

    def embed(self, batch: ForwardBatch) -> None:
        batch.residual = self.embed_tokens.look_up(batch)

    def compute_logits(self, batch: ForwardBatch) -> None:
        batch.logits = self.lm_head(batch, self.norm(batch))

    @classmethod
    def parse_config(cls, name: str, raw: dict[str, Any]) -> LlamaConfig:
        if raw.get("hidden_act", "silu") != "silu" or raw.get("mlp_bias"):
            raise unsupported(name, "sets hidden_act or mlp_bias", "choose one with a plain SwiGLU")
        rope, hidden, query_heads = rope_parameters(name, raw), raw["hidden_size"], raw["num_attention_heads"]
        kv_heads, head_size = raw.get("num_key_value_heads") or query_heads, raw.get("head_dim")
        heads = Heads(query_heads, kv_heads, head_size or hidden // query_heads)
        windows, tied = cls.sliding_windows(raw), raw.get("tie_word_embeddings", False)
        layer_width = 2 * (heads.query + heads.kv) * heads.size + 3 * raw["intermediate_size"]
        return LlamaConfig(
            architecture=raw["architectures"][0],
            vocab_size=raw["vocab_size"],
            hidden_size=hidden,
            intermediate_size=raw["intermediate_size"],
            heads=heads,
            context_length=context_length_of(raw, rope),
            dtype=raw.get("dtype") or raw.get("torch_dtype") or "float32",
            parameters=hidden * (len(windows) * layer_width + raw["vocab_size"] * (1 if tied else 2)),
            kv_cache=tuple(AttentionSpec(heads, window) for window in windows),
            norm_eps=raw.get("rms_norm_eps", 1e-6),
            rope=rope,
            tied_embeddings=tied,
        )

    @staticmethod
    def sliding_windows(raw: dict[str, Any]) -> list[int | None]:
        """Each layer's sliding window, or None for full attention."""
        return [None for _ in range(raw["num_hidden_layers"])]
