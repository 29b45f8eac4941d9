"""Llama: a dense decoder with grouped-query attention, RMSNorm and a SwiGLU feed-forward network."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from slackwater.engine.models.config import Experts, ModelConfig
from slackwater.engine.models.errors import unsupported
from slackwater.engine.models.interface import Collective, ForwardBatch, Segment, Weights
from slackwater.engine.models.kv_cache_spec import AttentionSpec
from slackwater.engine.models.layers.attention import Attention
from slackwater.engine.models.layers.linear import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from slackwater.engine.models.layers.mlp import MLP, PROJECTIONS, FeedForward, FusedMoE, expert_weights
from slackwater.engine.models.layers.norm import RMSNorm
from slackwater.engine.models.layers.rope import Rope, context_length_of, rope_parameters
from slackwater.kernels.interface import Heads, Kernels


@dataclass(frozen=True, slots=True, kw_only=True)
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
        self.qkv_proj, self.attn = self.load_attention(config, index, weights, kernels)
        self.o_proj = RowParallelLinear(kernels, weights, f"{layer}.self_attn.o_proj", config.shard.part)
        self.post_attention_layernorm = RMSNorm(kernels, weights, f"{layer}.post_attention_layernorm", eps)
        if config.experts and index in config.experts.layers:
            self.mlp = self.load_experts(config.experts, layer, weights, kernels)
        else:
            self.mlp = MLP(kernels, weights, f"{layer}.mlp")

    def load_attention(
        self, config: LlamaConfig, index: int, weights: Weights, kernels: Kernels
    ) -> tuple[Callable[[ForwardBatch, Any], Any], Attention]:
        """The projection to queries, keys and values, and the attention that takes its result."""
        q, k, v = (f"model.layers.{index}.self_attn.{name}_proj" for name in "qkv")
        heads = {q: config.shard.part, k: config.shard.kv_heads, v: config.shard.kv_heads}
        return ColumnParallelLinear(kernels, weights, heads), Attention(config.kv_cache[index], index)

    def load_experts(self, experts: Experts, layer: str, weights: Weights, kernels: Kernels) -> FeedForward:
        routed = expert_weights(weights, f"{layer}.mlp.experts", experts.count)
        shared = MLP(kernels, weights, f"{layer}.mlp.shared_experts") if experts.shared else None
        return FusedMoE(kernels, weights, f"{layer}.mlp.gate", experts.routing, routed, shared)

    def segments(self) -> list[Segment | Collective]:
        """One for each matrix product. Only the first writes to the KV cache."""
        all_reduce = Collective.ALL_REDUCE_SAMPLED if self.is_last else Collective.ALL_REDUCE_HIDDEN_STATES
        return [self.write_kv, self.attend, all_reduce, self.mlp_up, self.mlp_down, all_reduce]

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
        batch.hidden_states = self.mlp.up(batch, self.post_attention_layernorm(batch))

    def mlp_down(self, batch: ForwardBatch) -> None:
        batch.hidden_states = self.mlp.down(batch, batch.hidden_states)


class LlamaForCausalLM:
    layer_class: type[LlamaDecoderLayer] = LlamaDecoderLayer

    def __init__(self, config: LlamaConfig, weights: Weights, kernels: Kernels) -> None:
        self.config = config
        self.rope = Rope(config.rope, config.heads.rotary_size)
        self.embed_tokens = VocabParallelEmbedding(kernels, weights, "model.embed_tokens")
        self.layers = [self.layer_class(config, index, weights, kernels) for index in range(len(config.kv_cache))]
        self.norm = RMSNorm(kernels, weights, "model.norm", config.norm_eps)
        own = {"lm_head": config.shard.part}
        self.lm_head = self.embed_tokens if config.tied_embeddings else ColumnParallelLinear(kernels, weights, own)

    def segments(self, needs_logits: bool) -> Sequence[Segment | Collective]:
        *others, last = self.layers
        middle = [segment for layer in others for segment in layer.segments()]
        ending = [*last.segments(), self.compute_logits, Collective.GATHER_LOGITS] if needs_logits else [last.write_kv]
        return [self.embed, Collective.ALL_REDUCE_RESIDUAL, *middle, *ending]

    def embed(self, batch: ForwardBatch) -> None:
        batch.residual = self.embed_tokens.look_up(batch)

    def compute_logits(self, batch: ForwardBatch) -> None:
        batch.logits = self.lm_head(batch, self.norm(batch))

    @classmethod
    def parse_config(cls, name: str, raw: dict[str, Any]) -> LlamaConfig:
        if raw.get("hidden_act", "silu") != "silu" or raw.get("mlp_bias"):
            raise unsupported(name, "sets hidden_act or mlp_bias", "choose one with a plain SwiGLU")
        rope, heads, experts = rope_parameters(name, raw), cls.attention_heads(raw), cls.experts(name, raw)
        hidden, query, kv = raw["hidden_size"], heads.query * heads.size, heads.kv * heads.size
        attention = {"q_proj": hidden * query, "k_proj": hidden * kv, "v_proj": hidden * kv, "o_proj": hidden * query}
        return LlamaConfig(
            architecture=raw["architectures"][0],
            vocab_size=raw["vocab_size"],
            hidden_size=hidden,
            intermediate_size=raw["intermediate_size"],
            heads=heads,
            context_length=context_length_of(raw, rope),
            dtype=raw.get("dtype") or raw.get("torch_dtype") or "float32",
            matrices=count_parameters(raw, attention, experts),
            kv_cache=tuple(AttentionSpec(heads, window) for window in cls.sliding_windows(raw)),
            experts=experts,
            norm_eps=raw.get("rms_norm_eps", 1e-6),
            rope=rope,
            tied_embeddings=raw.get("tie_word_embeddings", False),
        )

    @classmethod
    def attention_heads(cls, raw: dict[str, Any]) -> Heads:
        query = raw["num_attention_heads"]
        return Heads(query, raw.get("num_key_value_heads") or query, raw.get("head_dim") or raw["hidden_size"] // query)

    @staticmethod
    def experts(name: str, raw: dict[str, Any]) -> Experts | None:
        """None for a dense model."""
        return None

    @staticmethod
    def sliding_windows(raw: dict[str, Any]) -> list[int | None]:
        """Each layer's sliding window, or None for full attention."""
        return [None for _ in range(raw["num_hidden_layers"])]


def count_parameters(raw: dict[str, Any], attention: dict[str, int], experts: Experts | None) -> dict[str, int]:
    """For `ModelConfig.matrices`. `attention` has the parameters of each projection in one layer's attention."""
    hidden = raw["hidden_size"]
    ends = ["model.embed_tokens"] if raw.get("tie_word_embeddings") else ["model.embed_tokens", "lm_head"]
    matrices = dict.fromkeys(ends, hidden * raw["vocab_size"])
    for index in range(raw["num_hidden_layers"]):
        widths = {"mlp": raw["intermediate_size"]}
        if experts and index in experts.layers:
            width = experts.intermediate_size
            widths = {"mlp.experts.0": experts.count * width, "mlp.shared_experts": experts.shared * width}
        layer = {f"self_attn.{name}": count for name, count in attention.items()}
        layer |= {f"{name}.{each}": hidden * width for name, width in widths.items() for each in PROJECTIONS}
        matrices |= {f"model.layers.{index}.{name}": count for name, count in layer.items()}
    return matrices
