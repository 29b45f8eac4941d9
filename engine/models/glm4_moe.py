"""GLM-4 MoE: Llama's attention with only part of each head rotated, and experts that are routed as DeepSeek-V3's."""

from dataclasses import replace
from typing import Any

from slackwater.engine.models.config import Experts
from slackwater.engine.models.errors import unsupported
from slackwater.engine.models.interface import ForwardBatch, Weights
from slackwater.engine.models.layers.norm import QKNorm
from slackwater.engine.models.llama import LlamaConfig, LlamaDecoderLayer, LlamaForCausalLM
from slackwater.kernels.interface import Heads, Kernels, Routing


class Glm4MoeDecoderLayer(LlamaDecoderLayer):
    def __init__(self, config: LlamaConfig, index: int, weights: Weights, kernels: Kernels) -> None:
        super().__init__(config, index, weights, kernels)
        q_norm, k_norm = (f"model.layers.{index}.self_attn.{name}_norm" for name in "qk")
        has_norm = f"{q_norm}.weight" in weights
        self.qk_norm = QKNorm(kernels, weights, q_norm, k_norm, config.heads, config.norm_eps) if has_norm else None

    def project_qkv(self, batch: ForwardBatch) -> Any:
        qkv = super().project_qkv(batch)
        return self.qk_norm(batch, qkv) if self.qk_norm else qkv


class Glm4MoeForCausalLM(LlamaForCausalLM):
    layer_class = Glm4MoeDecoderLayer

    @classmethod
    def attention_heads(cls, raw: dict[str, Any]) -> Heads:
        heads = super().attention_heads(raw)
        share = (raw.get("rope_parameters") or {}).get("partial_rotary_factor") or raw.get("partial_rotary_factor", 0.5)
        return replace(heads, rotary=int(heads.size * share))

    @staticmethod
    def experts(name: str, raw: dict[str, Any]) -> Experts:
        return sigmoid_experts(name, raw)


def sigmoid_experts(name: str, raw: dict[str, Any]) -> Experts:
    """DeepSeek-V3's expert layers: sigmoid scores, a bias for choosing, groups of experts, and shared experts."""
    for option, only in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc"), ("moe_layer_freq", 1)):
        if raw.get(option, only) != only:
            raise unsupported(name, f"sets {option} to {raw[option]}", f"choose one with {only}")
    routing = Routing(
        raw["num_experts_per_tok"],
        "sigmoid",
        raw.get("norm_topk_prob", True),
        raw.get("routed_scaling_factor", 1.0),
        raw.get("n_group") or 1,
        raw.get("topk_group") or 1,
    )
    layers = frozenset(range(raw.get("first_k_dense_replace", 1), raw["num_hidden_layers"]))
    return Experts(raw["n_routed_experts"], raw["moe_intermediate_size"], routing, layers, raw["n_shared_experts"] or 0)
