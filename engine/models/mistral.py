"""Mistral and Ministral: Llama with a sliding window in every layer, or in those that `layer_types` names."""

from typing import Any

from slackwater.engine.models.llama import LlamaForCausalLM

_DEFAULT_WINDOW = 4096  # transformers' value, for a config that leaves the key out


class MistralForCausalLM(LlamaForCausalLM):
    @staticmethod
    def sliding_windows(raw: dict[str, Any]) -> list[int | None]:
        window = raw.get("sliding_window", _DEFAULT_WINDOW)
        kinds = raw.get("layer_types") or ["sliding_attention"] * raw["num_hidden_layers"]
        return [window if kind == "sliding_attention" else None for kind in kinds]
