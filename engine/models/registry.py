"""Finds a checkpoint's family. Each entry is `file:class` within this folder, and is imported only when it is used."""

import pkgutil
from dataclasses import replace
from typing import Any

from slackwater.core.errors import StartupError
from slackwater.engine.models.config import ModelConfig
from slackwater.engine.models.errors import unsupported
from slackwater.engine.models.interface import Model
from slackwater.engine.models.quantization.config import parse_quantization
from slackwater.engine.models.vision.interface import VisionModel

DECODERS = {
    "LlamaForCausalLM": "llama:LlamaForCausalLM",
    "MistralForCausalLM": "mistral:MistralForCausalLM",
    "MinistralForCausalLM": "mistral:MistralForCausalLM",
    "Qwen2ForCausalLM": "qwen2:Qwen2ForCausalLM",
    "Qwen3ForCausalLM": "qwen3:Qwen3ForCausalLM",
    "GraniteForCausalLM": "granite:GraniteForCausalLM",
    "GraniteMoeForCausalLM": "granite:GraniteMoeForCausalLM",
    "MixtralForCausalLM": "mixtral:MixtralForCausalLM",
    "Qwen3MoeForCausalLM": "qwen3_moe:Qwen3MoeForCausalLM",
    "Glm4MoeForCausalLM": "glm4_moe:Glm4MoeForCausalLM",
    "Glm4MoeLiteForCausalLM": "glm4_moe_lite:Glm4MoeLiteForCausalLM",
    "DeepseekV3ForCausalLM": "deepseek_v3:DeepseekV3ForCausalLM",
}
"""By the `architectures` of a `config.json`."""

VISION_MODELS = {
    "idefics3": "vision.idefics3:Idefics3",
    "kimi_k25": "vision.kimi_k25:KimiK25",
}
"""By the `model_type` of a `config.json`."""


def model_class(architecture: str) -> type[Model]:
    found: type[Model] = pkgutil.resolve_name(f"{__package__}.{DECODERS[architecture]}")
    return found


def vision_class(raw: dict[str, Any]) -> type[VisionModel] | None:
    """None for a model without a vision encoder."""
    entry = VISION_MODELS.get(str(raw.get("model_type")))
    return pkgutil.resolve_name(f"{__package__}.{entry}") if entry else None


def parse_config(name: str, raw: dict[str, Any], quantize: str | None = None) -> ModelConfig:
    """Read a decoder's `config.json`, refusing by name whatever the engine cannot run."""
    architecture = (raw.get("architectures") or [raw.get("model_type")])[0]
    if architecture not in DECODERS:
        others = "SmolVLM, Kimi K2.5, or an encoder such as BERT; or serve it with another engine and --attach that"
        raise unsupported(name, f"has the architecture {architecture}", f"choose {', '.join(DECODERS)}, {others}")
    try:
        quantization = parse_quantization(name, raw.get("quantization_config"), quantize)
        config = model_class(architecture).parse_config(name, raw | {"architectures": [architecture]})
    except KeyError as missing:
        raise StartupError(f"The config.json of {name} has no {missing}: download the model again.") from None
    if config.experts and quantization and quantization.activation_order:
        raise unsupported(name, "has experts that are quantized with activation order", "choose one without desc_act")
    return replace(config, quantization=quantization)
