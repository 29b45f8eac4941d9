"""Rotary position embeddings, with the scalings that checkpoints use to stretch their context."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slackwater.engine.models.errors import unsupported

# "dynamic" scaling begins past max_position_embeddings, which no request reaches, so it equals "default" here.
ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "yarn")


def rope_parameters(name: str, raw: dict[str, Any]) -> dict[str, Any]:
    """From a `config.json`. transformers 5 writes `rope_parameters`; before that, the same facts lay in three keys."""
    rope = {"rope_theta": raw.get("rope_theta", 1e4)} | (raw.get("rope_parameters") or raw.get("rope_scaling") or {})
    rope.setdefault("rope_type", rope.get("type", "default"))
    if rope["rope_type"] not in ROPE_TYPES:
        raise unsupported(name, f"uses {rope['rope_type']} RoPE scaling", f"choose one with {', '.join(ROPE_TYPES)}")
    rope.setdefault("original_max_position_embeddings", raw["max_position_embeddings"])
    return rope


def context_length_of(raw: dict[str, Any], rope: dict[str, Any]) -> int:
    """Checkpoints that add YaRN often leave `max_position_embeddings` at the length that they were trained on."""
    stretched = rope["factor"] * rope["original_max_position_embeddings"] if rope["rope_type"] == "yarn" else 0
    return int(max(raw["max_position_embeddings"], stretched))


def yarn_softmax_factor(rope: dict[str, Any]) -> float:
    """What latent attention's scores are multiplied by. Unlike the amplitude, it reaches the values not rotated too."""
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return float(1 + 0.1 * math.log(max(rope["factor"], 1)) * rope["mscale_all_dim"]) ** 2


class Rope:
    def __init__(self, parameters: dict[str, Any], head_size: int) -> None:
        # In float32 like the models' training code, whose rounding of large angles the weights have learned.
        exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
        frequencies = 1 / (float(parameters["rope_theta"]) ** exponents.astype(np.float64)).astype(np.float32)
        stretched = _stretched_share(parameters, frequencies, head_size)
        factor = parameters.get("factor", 1)
        self._frequencies = (frequencies * (1 - stretched) + frequencies / factor * stretched).astype(np.float32)
        self._amplitude = _yarn_amplitude(parameters) if parameters["rope_type"] == "yarn" else 1.0

    def at(self, positions: NDArray[np.int64]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """cos and sin, each [positions, head size / 2]."""
        angles = positions.astype(np.float32)[:, None] * self._frequencies
        return np.cos(angles) * self._amplitude, np.sin(angles) * self._amplitude


def _stretched_share(parameters: dict[str, Any], frequencies: NDArray[Any], head_size: int) -> Any:
    """For each frequency: 1 where it is divided by the whole factor, 0 where it is left alone."""
    trained_length = parameters["original_max_position_embeddings"]
    match parameters["rope_type"]:
        case "linear":
            return 1.0
        case "llama3":
            turns = trained_length * frequencies / (2 * math.pi)
            low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
            return np.clip((high - turns) / (high - low), 0, 1)
        case "yarn":
            # The ramp runs between the pairs that turn beta_fast and beta_slow times over the trained length.
            fast, slow = (
                head_size / 2 * math.log(trained_length / (turns * 2 * math.pi), parameters["rope_theta"])
                for turns in (parameters.get("beta_fast") or 32, parameters.get("beta_slow") or 1)
            )
            if parameters.get("truncate", True):
                fast, slow = math.floor(fast), math.ceil(slow)
            fast, slow = max(fast, 0), min(slow, head_size - 1)
            return np.clip((np.arange(len(frequencies)) - fast) / max(slow - fast, 1e-3), 0, 1)
        case _:
            return 0.0


def _yarn_amplitude(parameters: dict[str, Any]) -> float:
    if parameters.get("attention_factor") is not None:
        return float(parameters["attention_factor"])
    growth = 0.1 * math.log(max(parameters["factor"], 1))
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return float((1 + growth * parameters["mscale"]) / (1 + growth * parameters["mscale_all_dim"]))
    return 1 + growth
