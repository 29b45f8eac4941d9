"""A checkpoint's `config.json`, read without torch, with anything the engine cannot run refused by name."""

from dataclasses import dataclass
from typing import Any

from slackwater.core.errors import StartupError
from slackwater.engine.models.layers.rope import ROPE_TYPES

ARCHITECTURES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")


@dataclass(frozen=True, slots=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    query_heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int | None, ...]
    """Each layer's sliding window, or None for full attention."""
    norm_eps: float
    rope: dict[str, Any]
    context_length: int
    tied_embeddings: bool
    dtype: str

    @property
    def weight_bytes(self) -> int:
        attention = 2 * (self.query_heads + self.kv_heads) * self.head_size
        layers = len(self.windows) * (attention + 3 * self.intermediate_size)
        embeddings = self.vocab_size * (1 if self.tied_embeddings else 2)
        return (layers + embeddings) * self.hidden_size * (4 if self.dtype == "float32" else 2)

    @property
    def kv_values_per_token(self) -> int:
        return 2 * len(self.windows) * self.kv_heads * self.head_size


def parse_config(name: str, raw: dict[str, Any]) -> ModelConfig:
    def refuse(what: str, instead: str) -> StartupError:
        return StartupError(f"The model {name} {what}, which Slackwater cannot run: {instead}.")

    architecture = (raw.get("architectures") or [raw.get("model_type")])[0]
    if architecture not in ARCHITECTURES:
        others = "SmolVLM, or an encoder such as BERT; or serve it with another engine and --attach that"
        raise refuse(f"has the architecture {architecture}", f"choose {', '.join(ARCHITECTURES)}, {others}")
    if quantization := raw.get("quantization_config"):
        raise refuse(f"is quantized with {quantization.get('quant_method')}", "choose its 16-bit checkpoint")
    if raw.get("hidden_act", "silu") != "silu" or raw.get("mlp_bias"):
        raise refuse("sets hidden_act or mlp_bias", "choose one with a plain SwiGLU")

    # transformers 5 writes `rope_parameters`; earlier checkpoints spread the same facts over three keys.
    rope = {"rope_theta": raw.get("rope_theta", 1e4)} | (raw.get("rope_parameters") or raw.get("rope_scaling") or {})
    rope.setdefault("rope_type", rope.get("type", "default"))
    if rope["rope_type"] not in ROPE_TYPES:
        raise refuse(f"uses {rope['rope_type']} RoPE scaling", f"choose one with {', '.join(ROPE_TYPES)}")
    try:
        context_length = raw["max_position_embeddings"]
        rope.setdefault("original_max_position_embeddings", context_length)
        if rope["rope_type"] == "yarn":
            context_length = max(context_length, int(rope["factor"] * rope["original_max_position_embeddings"]))
        query_heads = raw["num_attention_heads"]
        return ModelConfig(
            vocab_size=raw["vocab_size"],
            hidden_size=raw["hidden_size"],
            intermediate_size=raw["intermediate_size"],
            query_heads=query_heads,
            kv_heads=raw.get("num_key_value_heads") or query_heads,
            head_size=raw.get("head_dim") or raw["hidden_size"] // query_heads,
            windows=_windows(architecture, raw),
            norm_eps=raw.get("rms_norm_eps", 1e-6),
            rope=rope,
            context_length=context_length,
            tied_embeddings=raw.get("tie_word_embeddings", False),
            dtype=raw.get("dtype") or raw.get("torch_dtype") or "float32",
        )
    except KeyError as missing:
        raise StartupError(f"The config.json of {name} has no {missing}: download the model again.") from None


def _windows(architecture: str, raw: dict[str, Any]) -> tuple[int | None, ...]:
    layers, window = range(raw["num_hidden_layers"]), raw.get("sliding_window")
    if architecture == "MistralForCausalLM":
        return tuple(window for _ in layers)
    if not raw.get("use_sliding_window"):
        return tuple(None for _ in layers)
    if kinds := raw.get("layer_types"):
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    return tuple(window if layer >= raw["max_window_layers"] else None for layer in layers)
