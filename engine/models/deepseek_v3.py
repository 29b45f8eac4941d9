"""DeepSeek-V3 and Kimi K2: latent attention, and experts that are routed by sigmoid scores."""

from dataclasses import replace
from typing import Any

from slackwater.engine.models.config import Experts
from slackwater.engine.models.errors import unsupported
from slackwater.engine.models.glm4_moe import sigmoid_experts
from slackwater.engine.models.interface import Weights
from slackwater.engine.models.kv_cache_spec import MLAAttentionSpec
from slackwater.engine.models.layers.mla import MLAAttention, MLAProjections
from slackwater.engine.models.layers.rope import yarn_softmax_factor
from slackwater.engine.models.llama import LlamaConfig, LlamaDecoderLayer, LlamaForCausalLM, count_parameters
from slackwater.kernels.interface import MAX_LATENT_SIZE, Kernels, LatentHeads


class DeepseekV3DecoderLayer(LlamaDecoderLayer):
    def load_attention(
        self, config: LlamaConfig, index: int, weights: Weights, kernels: Kernels
    ) -> tuple[MLAProjections, MLAAttention]:
        name, spec = f"model.layers.{index}.self_attn", config.kv_cache[index]
        assert isinstance(spec, MLAAttentionSpec)
        return MLAProjections(kernels, weights, name), MLAAttention(spec, index, kernels, weights, name)


class DeepseekV3ForCausalLM(LlamaForCausalLM):
    layer_class = DeepseekV3DecoderLayer

    @classmethod
    def parse_config(cls, name: str, raw: dict[str, Any]) -> LlamaConfig:
        config = super().parse_config(name, raw)
        nope, rotary = raw["qk_nope_head_dim"], raw["qk_rope_head_dim"]
        heads = LatentHeads(
            query=raw["num_attention_heads"],
            kv=1,
            size=raw["kv_lora_rank"] + rotary,
            rotary=rotary,
            scale=(nope + rotary) ** -0.5 * yarn_softmax_factor(config.rope),
            nope=nope,
            value=raw["v_head_dim"],
            interleaved=bool(raw.get("rope_interleave", True)),
        )
        if heads.size > MAX_LATENT_SIZE:
            raise unsupported(name, f"caches {heads.size} values a token", f"choose one with at most {MAX_LATENT_SIZE}")
        return replace(
            config,
            heads=heads,
            kv_cache=(MLAAttentionSpec(heads),) * len(config.kv_cache),
            matrices=count_parameters(raw, _attention_parameters(raw, heads), config.experts),
        )

    @staticmethod
    def experts(name: str, raw: dict[str, Any]) -> Experts:
        return sigmoid_experts(name, raw)


def _attention_parameters(raw: dict[str, Any], heads: LatentHeads) -> dict[str, int]:
    hidden, q_rank, queries = raw["hidden_size"], raw["q_lora_rank"], heads.query * (heads.nope + heads.rotary_size)
    return {
        **({"q_a_proj": hidden * q_rank, "q_b_proj": q_rank * queries} if q_rank else {"q_proj": hidden * queries}),
        "kv_a_proj_with_mqa": hidden * heads.size,
        "kv_b_proj": heads.rank * heads.query * (heads.nope + heads.value),
        "o_proj": heads.query * heads.value * hidden,
    }
