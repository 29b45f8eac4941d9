"""Mistral: Llama with one sliding window in every layer."""

from typing import Any

from slackwater.engine.models.llama import LlamaForCausalLM


class MistralForCausalLM(LlamaForCausalLM):
    @staticmethod
    def sliding_windows(raw: dict[str, Any]) -> list[int | None]:
        return [raw.get("sliding_window") for _ in range(raw["num_hidden_layers"])]
