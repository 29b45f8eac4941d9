"""Qwen2: Llama with biases on the attention's projections, and optionally a sliding window in some layers."""

from typing import Any

from slackwater.engine.models.llama import LlamaForCausalLM


class Qwen2ForCausalLM(LlamaForCausalLM):
    """The biases need no code here, since `Linear` loads one wherever the checkpoint has it."""

    @staticmethod
    def sliding_windows(raw: dict[str, Any]) -> list[int | None]:
        window = raw.get("sliding_window")
        if not raw.get("use_sliding_window"):
            return LlamaForCausalLM.sliding_windows(raw)
        if kinds := raw.get("layer_types"):
            return [window if kind == "sliding_attention" else None for kind in kinds]
        return [window if layer >= raw["max_window_layers"] else None for layer in range(raw["num_hidden_layers"])]
