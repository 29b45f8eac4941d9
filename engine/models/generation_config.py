"""The sampling values that a checkpoint's authors recommend, from its `generation_config.json`."""

from collections.abc import Mapping
from typing import Any

# The values that a request could have. `top_k` 0 and `top_p` 0 are left out, because there they mean "no limit".
_RANGES = {
    "temperature": (0, 5),
    "top_p": (1e-9, 1),
    "top_k": (1, 2**31 - 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 2),
}
_MIN_TEMPERATURE = 1e-5


def sampling_defaults(generation_config: Mapping[str, Any]) -> tuple[tuple[str, int | float], ...]:
    """Like vLLM, it does not read `do_sample`. A value that no request could have is left out."""
    found: dict[str, int | float] = {}
    for name, (least, most) in _RANGES.items():
        value: Any = generation_config.get(name)
        if type(value) in (int, float) and least <= value <= most:
            found[name] = int(value) if name == "top_k" else float(value)
    if found.get("temperature", 1) < _MIN_TEMPERATURE:
        found["temperature"] = 0.0
    return tuple(found.items())
