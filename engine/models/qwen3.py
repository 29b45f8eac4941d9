"""Qwen3: Qwen2 with an RMSNorm on each query and key head."""

from typing import Any

from slackwater.engine.models.interface import ForwardBatch, Weights
from slackwater.engine.models.layers.norm import QKNorm
from slackwater.engine.models.llama import LlamaConfig, LlamaDecoderLayer
from slackwater.engine.models.qwen2 import Qwen2ForCausalLM
from slackwater.kernels.interface import Kernels


class Qwen3DecoderLayer(LlamaDecoderLayer):
    def __init__(self, config: LlamaConfig, index: int, weights: Weights, kernels: Kernels) -> None:
        super().__init__(config, index, weights, kernels)
        q_norm, k_norm = (f"model.layers.{index}.self_attn.{name}_norm" for name in "qk")
        self.qk_norm = QKNorm(kernels, weights, q_norm, k_norm, config.heads, config.norm_eps)

    def project_qkv(self, batch: ForwardBatch) -> Any:
        return self.qk_norm(batch, super().project_qkv(batch))


class Qwen3ForCausalLM(Qwen2ForCausalLM):
    layer_class = Qwen3DecoderLayer
