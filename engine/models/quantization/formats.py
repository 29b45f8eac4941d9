"""Reads a linear layer in any checkpoint format as a `QuantizedWeight`, a slice of its outputs at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from slackwater.core.errors import StartupError
from slackwater.engine.models.interface import Tensors
from slackwater.engine.models.quantization.config import Quantization
from slackwater.kernels.interface import GROUP_MULTIPLE, AnyWeight, QuantizedWeight, Weight, WeightFormat

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # which nibble of a word holds each of its eight outputs
_FP8_MAX = 448.0


@dataclass(frozen=True, slots=True)
class LazyWeight:
    """A weight whose rows are computed when they are asked for."""

    shape: tuple[int, ...]
    read: Callable[[int, int], Tensor]

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Tensor:
        rows, *columns = index if isinstance(index, tuple) else (index,)
        return self.read(*rows.indices(self.shape[0])[:2])[:, *columns]


def read_linear(tensors: Tensors, name: str, quantization: Quantization) -> AnyWeight:
    if f"{name}.qweight" in tensors:
        return _awq_or_gptq(tensors, name, quantization)
    if f"{name}.weight_packed" in tensors:
        return _pack_quantized(tensors, name, quantization)
    values = tensors[f"{name}.weight"]
    if (dtype := values[:1].dtype) not in (torch.int8, torch.float8_e4m3fn):
        return values
    # Despite its name, `weight_scale_inv` multiplies the values too.
    scales = tensors[f"{name}.weight_scale_inv" if f"{name}.weight_scale_inv" in tensors else f"{name}.weight_scale"]
    zeros = None
    if not quantization.symmetric:
        zeros = _for_each_output(tensors[f"{name}.weight_zero_point"], values.shape[0], quantization.block_rows)
    scales = _for_each_output(scales, values.shape[0], quantization.block_rows)
    return _weight(name, "int8" if dtype == torch.int8 else "fp8", quantization, values, scales, zeros)


def quantize(weight: Weight, dtype: Any) -> QuantizedWeight:
    """Round a weight to int8 or FP8, with a scale for each output."""

    def scales_of(rows: Tensor) -> Tensor:
        return rows.abs().amax(1, keepdim=True).float().clamp(min=1e-30) / (127 if dtype == "int8" else _FP8_MAX)

    def values(start: int, stop: int) -> Tensor:
        scaled = (rows := weight[start:stop]) / scales_of(rows)
        return scaled.round_().to(torch.int8) if dtype == "int8" else scaled.to(torch.float8_e4m3fn)

    scales = LazyWeight((weight.shape[0], 1), lambda start, stop: _in_parts(weight, start, stop, scales_of))
    return QuantizedWeight(WeightFormat(dtype), LazyWeight(weight.shape, values), scales)


def _in_parts(weight: Weight, start: int, stop: int, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """A slice of scales has very many rows, so the weight behind it is read in smaller slices."""
    return torch.cat([convert(weight[first : min(first + 256, stop)]) for first in range(start, stop, 256)])


def _weight(
    name: str,
    dtype: Any,
    quantization: Quantization,
    values: Weight,
    scales: Weight,
    zeros: Weight | None,
    group_of_input: Tensor | None = None,
) -> QuantizedWeight:
    (outputs, inputs), groups = values.shape, scales.shape[1]
    group = (
        quantization.group if quantization.group and -(-inputs // quantization.group) == groups else inputs // groups
    )
    if scales.shape[0] != outputs or (groups > 1 and (group % GROUP_MULTIPLE or -(-inputs // group) != groups)):
        raise StartupError(f"The scales of {name} do not match its weights: download the model again.")
    form = WeightFormat(dtype, group if groups > 1 else None, zeros is not None)
    if group_of_input is None or group_of_input.is_meta or bool((group_of_input.diff() >= 0).all()):
        return QuantizedWeight(form, values, scales, zeros)
    # Activation order scatters each group. The inputs are sorted by group here, and the activations as they come.
    order = group_of_input.argsort(stable=True)
    return QuantizedWeight(form, LazyWeight(values.shape, lambda a, b: values[a:b][:, order]), scales, zeros, order)


def _for_each_output(stored: Weight, outputs: int, block_rows: int) -> Weight:
    """[outputs, groups], from one scale for the whole tensor, for each output, or for each block of outputs."""
    if len(stored.shape) == 2 and stored.shape[0] == outputs:
        return stored
    whole = stored[:].reshape(stored.shape[0] if stored.shape else 1, -1)
    share = outputs if len(whole) == 1 else 1 if len(whole) == outputs else block_rows
    rows = outputs if -(-outputs // share) == len(whole) else len(whole)
    return LazyWeight((rows, whole.shape[1]), lambda start, stop: whole[torch.arange(start, stop) // share])


def _fields(words: Tensor, bits: int, offset: int = 0) -> Tensor:
    """[..., words, fields]: the unsigned fields of int32 words, lowest first, moved to lie around zero as int8."""
    fields = words.clone(memory_format=torch.contiguous_format).view(torch.uint8).view(*words.shape, 4)
    if bits == 4:
        fields = torch.stack([fields & 15, fields >> 4], dim=-1).flatten(-2)
    return (((fields + offset) & (1 << bits) - 1) - (1 << bits - 1)).view(torch.int8)


def _packed_along_outputs(
    words: Callable[[slice], Tensor], shape: tuple[int, int], bits: int, order: list[int] | None = None, offset: int = 0
) -> Weight:
    """`words` gives [columns, words] for a slice of the words, each of which holds some adjacent outputs."""

    def read(start: int, stop: int) -> Tensor:
        fields = _fields(words(slice(start // per_word, -(-stop // per_word))), bits, offset)
        fields = fields[..., order] if order else fields
        return fields.flatten(1)[:, start % per_word :][:, : stop - start].T.contiguous()

    per_word = 32 // bits
    return LazyWeight(shape, read)


def _pack_quantized(tensors: Tensors, name: str, quantization: Quantization) -> QuantizedWeight:
    """compressed-tensors packs values along the inputs, and zero points along the outputs."""
    packed, stated = tensors[f"{name}.weight_packed"], tensors[f"{name}.weight_shape"][:]
    outputs, words = packed.shape
    inputs = words * 32 // quantization.bits if stated.is_meta else int(stated[1])
    bits = 4 if inputs > words * 4 else 8
    values = LazyWeight((outputs, inputs), lambda a, b: _fields(packed[a:b], bits).flatten(1)[:, :inputs])
    scales, zeros = _for_each_output(tensors[f"{name}.weight_scale"], outputs, 1), None
    if not quantization.symmetric:
        points = tensors[f"{name}.weight_zero_point"]
        zeros = _packed_along_outputs(lambda rows: points[rows].T, (outputs, scales.shape[1]), bits)
    groups = tensors[f"{name}.weight_g_idx"][:] if f"{name}.weight_g_idx" in tensors else None
    return _weight(name, f"int{bits}", quantization, values, scales, zeros, groups)


def _awq_or_gptq(tensors: Tensors, name: str, quantization: Quantization) -> QuantizedWeight:
    """Both store every tensor with the outputs last. AWQ packs values along the outputs, and GPTQ along the inputs."""
    packed, stored_scales, points = (tensors[f"{name}.{part}"] for part in ("qweight", "scales", "qzeros"))
    groups, outputs = stored_scales.shape
    if (bits := 32 * points.shape[1] // outputs) not in (4, 8):  # A layer's bits may differ from the config's.
        raise StartupError(f"{name} is quantized to {bits} bits, which Slackwater cannot run: choose 4 or 8.")
    order = _AWQ_ORDER if quantization.method == "awq" else None
    if order:
        values = _packed_along_outputs(lambda part: packed[:, part], (outputs, packed.shape[0]), bits, order=order)
    else:
        shape = outputs, packed.shape[0] * 32 // bits
        values = LazyWeight(shape, lambda a, b: _fields(packed[:, a:b].T, bits).flatten(1))
    scales, zeros = LazyWeight((outputs, groups), lambda a, b: stored_scales[:, a:b].T), None
    if not quantization.symmetric:
        offset = quantization.zero_offset
        zeros = _packed_along_outputs(lambda part: points[:, part], (outputs, groups), bits, order=order, offset=offset)
    group_of_input = tensors[f"{name}.g_idx"][:] if f"{name}.g_idx" in tensors else None
    return _weight(name, f"int{bits}", quantization, values, scales, zeros, group_of_input)
