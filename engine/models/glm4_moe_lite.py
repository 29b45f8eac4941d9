"""GLM-4.7-Flash: DeepSeek-V3's layers, with a config that may list which of them have experts."""

from dataclasses import replace
from typing import Any

from slackwater.engine.models.config import Experts
from slackwater.engine.models.deepseek_v3 import DeepseekV3ForCausalLM
from slackwater.engine.models.glm4_moe import sigmoid_experts


class Glm4MoeLiteForCausalLM(DeepseekV3ForCausalLM):
    @staticmethod
    def experts(name: str, raw: dict[str, Any]) -> Experts:
        experts = sigmoid_experts(name, raw)
        if not (kinds := raw.get("mlp_layer_types")):
            return experts
        return replace(experts, layers=frozenset(index for index, kind in enumerate(kinds) if kind == "sparse"))
