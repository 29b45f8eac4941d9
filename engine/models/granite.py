"""Granite and Granite MoE: Llama with multipliers on the embeddings, the attention, the residuals and the logits."""

from dataclasses import dataclass, fields, replace
from typing import Any

from slackwater.engine.models.config import Experts
from slackwater.engine.models.interface import ForwardBatch, Weights
from slackwater.engine.models.layers.mlp import FeedForward, FusedMoE
from slackwater.engine.models.llama import LlamaConfig, LlamaDecoderLayer, LlamaForCausalLM
from slackwater.kernels.interface import Heads, Kernels, Routing

_MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "logits_scaling")


@dataclass(frozen=True, slots=True, kw_only=True)
class GraniteConfig(LlamaConfig):
    embedding_multiplier: float
    residual_multiplier: float
    logits_scaling: float


class GraniteDecoderLayer(LlamaDecoderLayer):
    def __init__(self, config: GraniteConfig, index: int, weights: Weights, kernels: Kernels) -> None:
        super().__init__(config, index, weights, kernels)
        self.residual_multiplier = config.residual_multiplier

    def load_experts(self, experts: Experts, layer: str, weights: Weights, kernels: Kernels) -> FeedForward:
        moe = f"{layer}.block_sparse_moe"
        gates, ups = weights.stacked_experts(f"{moe}.input_linear.weight", 2)
        (downs,) = weights.stacked_experts(f"{moe}.output_linear.weight", 1)
        return FusedMoE(kernels, weights, f"{moe}.router.layer", experts.routing, [gates, ups, downs])

    def attend(self, batch: ForwardBatch) -> None:
        super().attend(batch)
        batch.hidden_states *= self.residual_multiplier

    def mlp_down(self, batch: ForwardBatch) -> None:
        super().mlp_down(batch)
        batch.hidden_states *= self.residual_multiplier


class GraniteForCausalLM(LlamaForCausalLM):
    layer_class = GraniteDecoderLayer
    config: GraniteConfig

    def embed(self, batch: ForwardBatch) -> None:
        super().embed(batch)
        batch.residual *= self.config.embedding_multiplier

    def compute_logits(self, batch: ForwardBatch) -> None:
        super().compute_logits(batch)
        batch.logits /= self.config.logits_scaling

    @classmethod
    def parse_config(cls, name: str, raw: dict[str, Any]) -> GraniteConfig:
        llama = super().parse_config(name, raw)
        values: dict[str, Any] = {field.name: getattr(llama, field.name) for field in fields(llama)}
        values |= {key: float(raw.get(key, 1)) for key in _MULTIPLIERS}
        return GraniteConfig(**values)

    @classmethod
    def attention_heads(cls, raw: dict[str, Any]) -> Heads:
        return replace(super().attention_heads(raw), scale=float(raw.get("attention_multiplier", 1)))


class GraniteMoeForCausalLM(GraniteForCausalLM):
    @staticmethod
    def experts(name: str, raw: dict[str, Any]) -> Experts:
        layers, routing = range(raw["num_hidden_layers"]), Routing(raw["num_experts_per_tok"])
        return Experts(raw["num_local_experts"], raw["intermediate_size"], routing, frozenset(layers))
