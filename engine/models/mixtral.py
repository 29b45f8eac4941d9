"""Mixtral: Mistral with a mixture of experts in place of every feed-forward network."""

from typing import Any

from slackwater.engine.models.config import Experts
from slackwater.engine.models.interface import Weights
from slackwater.engine.models.layers.mlp import FeedForward, FusedMoE, expert_weights
from slackwater.engine.models.llama import LlamaDecoderLayer, LlamaForCausalLM
from slackwater.kernels.interface import Kernels, Routing


class MixtralDecoderLayer(LlamaDecoderLayer):
    def load_experts(self, experts: Experts, layer: str, weights: Weights, kernels: Kernels) -> FeedForward:
        routed = expert_weights(weights, f"{layer}.block_sparse_moe.experts", experts.count, ("w1", "w3", "w2"))
        return FusedMoE(kernels, weights, f"{layer}.block_sparse_moe.gate", experts.routing, routed)


class MixtralForCausalLM(LlamaForCausalLM):
    layer_class = MixtralDecoderLayer

    @staticmethod
    def sliding_windows(raw: dict[str, Any]) -> list[int | None]:
        return [raw.get("sliding_window") for _ in range(raw["num_hidden_layers"])]

    @staticmethod
    def experts(name: str, raw: dict[str, Any]) -> Experts:
        layers, routing = range(raw["num_hidden_layers"]), Routing(raw["num_experts_per_tok"])
        return Experts(raw["num_local_experts"], raw["intermediate_size"], routing, frozenset(layers))
