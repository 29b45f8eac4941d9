"""Reads the `quantization_config` of a `config.json`, and refuses by name a format that the engine cannot read.

A config does not always list every layer that it leaves alone. So the loader goes by each layer's tensors, and
`Quantization.covers` serves only to estimate memory before they are downloaded.
"""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from slackwater.core.errors import StartupError
from slackwater.engine.models.errors import unsupported
from slackwater.kernels.interface import GROUP_MULTIPLE

ON_LOAD = "--quantize"

_FORMATS = "choose a checkpoint in 16 bits, FP8, int8, compressed-tensors int4, AWQ or GPTQ"
_NEVER_QUANTIZED = ("embed_tokens", "lm_head")


@dataclass(frozen=True, slots=True)
class Quantization:
    method: str
    """A checkpoint's `quant_method`, or `ON_LOAD` for a 16-bit checkpoint that is converted as it loads."""
    dtype: Literal["int4", "int8", "fp8"]
    group: int | None = None
    """How many inputs share a scale. None gives each output one."""
    block_rows: int = 1
    """How many outputs share a scale."""
    symmetric: bool = True
    zero_offset: int = 0
    """What is added to a stored zero point. GPTQ's first format stores one less than the value."""
    activation_order: bool = False
    """Each layer scatters its groups over its inputs in an order of its own."""
    ignore: tuple[str, ...] = ()
    """Regular expressions for the layers that stay in 16 bits."""

    @property
    def bits(self) -> int:
        return 4 if self.dtype == "int4" else 8

    @property
    def on_load(self) -> bool:
        return self.method == ON_LOAD

    @property
    def bytes_per_parameter(self) -> float:
        """In memory, where each output has scales of its own."""
        group_bytes = (4 if self.dtype == "fp8" else 2) + (not self.symmetric)
        return self.bits / 8 + (group_bytes / self.group if self.group else 0)

    def covers(self, layer: str) -> bool:
        if layer.endswith("kv_b_proj"):  # Latent attention holds it dequantized.
            return False
        if self.on_load:
            return True
        return not layer.endswith(_NEVER_QUANTIZED) and not (self.ignore and re.search(_any_of(self.ignore), layer))


@cache
def _any_of(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """A config may list hundreds of layers, which is more than `re` keeps compiled."""
    return re.compile("|".join(f"(?:{each})" for each in patterns))


def parse_quantization(name: str, raw: dict[str, Any] | None, quantize: str | None) -> Quantization | None:
    """`quantize` is the operator's `--quantize`."""
    if not raw:
        return Quantization(ON_LOAD, "int8" if quantize == "int8" else "fp8") if quantize else None
    method = str(raw.get("quant_method")).lower()
    if quantize:
        raise StartupError(f"The model {name} is already quantized with {method}: leave out --quantize.")
    listed = raw.get("modules_to_not_convert") or raw.get("ignored_layers") or ()
    ignore = tuple(rf"(^|\.){re.escape(each)}(\.|$)" for each in listed)
    match method:
        case "fp8" | "fbgemm_fp8":
            rows, group = raw.get("weight_block_size") or (1, None)
            found = Quantization(method, "fp8", group, rows, ignore=ignore)
        case "compressed-tensors":
            found = _compressed_tensors(name, raw)
        case "awq" | "gptq":
            found = _awq_or_gptq(name, method, raw, ignore)
        case _:
            raise unsupported(name, f"is quantized with {method}", _FORMATS)
    if (found.group or 0) % GROUP_MULTIPLE:
        raise unsupported(name, f"has a scale for every {found.group} inputs", "choose groups of 32, 64 or 128")
    return found


def _awq_or_gptq(name: str, method: str, raw: dict[str, Any], ignore: tuple[str, ...]) -> Quantization:
    layout = str(raw.get("version") or "gemm" if method == "awq" else raw.get("checkpoint_format") or "gptq").lower()
    if layout not in ("gemm", "gptq", "gptq_v2"):
        raise unsupported(name, f"is quantized with {method} in its {layout} layout", _FORMATS)
    if (bits := raw["bits"]) not in ((4,) if method == "awq" else (4, 8)):
        raise unsupported(name, f"is quantized with {method} to {bits} bits", _FORMATS)
    group = raw["group_size"] if raw["group_size"] > 0 else None
    symmetric = method == "gptq" and raw.get("sym", True)
    for override in (raw.get("dynamic") or {}).values():  # GPTQModel's settings for some of the layers
        if override.get("sym", symmetric) != symmetric or override.get("bits", bits) not in (4, 8):
            raise unsupported(name, f"is quantized with {method}, with other `sym` or `bits` in some layers", _FORMATS)
    reordered = bool(group and raw.get("desc_act") and not raw.get("static_groups"))
    dtype: Any = f"int{bits}"
    return Quantization(method, dtype, group, 1, symmetric, int(layout == "gptq"), reordered, ignore)


def _compressed_tensors(name: str, raw: dict[str, Any]) -> Quantization:
    def refuse(what: object) -> StartupError:
        return unsupported(name, f"is quantized with compressed-tensors' {what}", _FORMATS)

    if raw.get("transform_config"):
        raise refuse("transforms")
    if (sparsity := (raw.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise refuse(sparsity)
    groups = [each for each in (raw.get("config_groups") or {}).values() if each.get("weights")]
    for layout in {raw.get("format"), *(each.get("format") for each in groups)} - {None, "mixed-precision"}:
        if layout not in ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"):
            raise refuse(layout)
    if not groups:
        raise refuse("scheme for activations alone")
    for weights in (each["weights"] for each in groups):
        if (weights["type"], weights["num_bits"]) not in (("int", 4), ("int", 8), ("float", 8)):
            raise refuse(f"{weights['type']}{weights['num_bits']}")
    weights = groups[0]["weights"]
    for option, default in (("symmetric", True), ("block_structure", None)):
        if any(each["weights"].get(option, default) != weights.get(option, default) for each in groups):
            raise refuse(f"schemes that differ in `{option}`")
    rows, group = weights.get("block_structure") or (1, max(weights.get("group_size") or 0, 0) or None)
    dtype: Any = "fp8" if weights["type"] == "float" else f"int{weights['num_bits']}"
    # A vision model's config names the decoder's layers with a prefix, which is dropped here.
    ignore = tuple(
        each[3:] if each.startswith("re:") else re.escape(each[max(each.find("layers."), 0) :]) + "$"
        for each in raw.get("ignore") or ()
    )
    reordered = any(each["weights"].get("actorder") in ("group", "dynamic", True) for each in groups)
    return Quantization("compressed-tensors", dtype, group, rows, weights.get("symmetric", True), 0, reordered, ignore)
