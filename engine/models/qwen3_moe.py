"""Qwen3-MoE: Qwen3 with a mixture of experts in most or all layers."""

from typing import Any

from slackwater.engine.models.config import Experts
from slackwater.engine.models.qwen3 import Qwen3ForCausalLM
from slackwater.kernels.interface import Routing


class Qwen3MoeForCausalLM(Qwen3ForCausalLM):
    @staticmethod
    def sliding_windows(raw: dict[str, Any]) -> list[int | None]:
        return [raw.get("sliding_window") if raw.get("use_sliding_window") else None] * int(raw["num_hidden_layers"])

    @staticmethod
    def experts(name: str, raw: dict[str, Any]) -> Experts:
        step = raw.get("decoder_sparse_step", 1)
        layers = frozenset(range(step - 1, raw["num_hidden_layers"], step)) - set(raw.get("mlp_only_layers") or ())
        routing = Routing(raw["num_experts_per_tok"], renormalize=raw.get("norm_topk_prob", False))
        return Experts(
            raw.get("num_local_experts") or raw["num_experts"], raw["moe_intermediate_size"], routing, layers
        )
