"""A weight, or a layer's experts, in torch tensors: how the reference and the Triton kernels store them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from slackwater.kernels.interface import AnyWeight, QuantizedWeight, WeightFormat
from slackwater.kernels.weights import parts, row_slices, total_rows

INT4_SPAN = 128
"""int4 rows are padded to spans of this many inputs. Word i of a span's 32 holds inputs i, i + 32, i + 64 and i + 96,
each plus 8, from its lowest bits up. So one shift and one mask give 32 adjacent inputs, with nothing to interleave."""
_DEQUANTIZED_VALUES = 1 << 24  # that `multiply` holds at once, since each takes several float32 temporaries


@dataclass(frozen=True, slots=True)
class Matrix:
    """Each tensor is [outputs, ...]. A layer's experts lie one after another along the outputs."""

    values: Tensor
    """[outputs, inputs]. In int4, [outputs, int16 words]: see `INT4_SPAN`."""
    inputs: int
    format: WeightFormat | None = None
    scales: Tensor | None = None  # [outputs, groups]
    zeros: Tensor | None = None  # [outputs, groups]
    bias: Tensor | None = None
    experts: int = 1
    input_order: Tensor | None = None
    """The activations are put in this order before a product."""

    @classmethod
    def stack(cls, weights: Sequence[AnyWeight], device: str, dtype: torch.dtype) -> "Matrix":
        """Quantized weights stay as they are, and others become `dtype`."""

        def stacked(part: str, dtype: torch.dtype | None = None, *, nibbles: bool = False) -> Tensor:
            sources = parts(weights, part)
            for start, rows in row_slices(sources):
                rows = _pack_int4(rows) if nibbles else rows
                if not start:
                    whole = torch.empty(total_rows(sources), rows.shape[1], device=device, dtype=dtype or rows.dtype)
                whole[start : start + len(rows)] = rows
            return whole

        first = weights[0]
        if not isinstance(first, QuantizedWeight):
            return cls(stacked("values", dtype), first.shape[1])
        values = stacked("values", nibbles=first.format.dtype == "int4")
        zeros = stacked("zeros") if first.format.zero_points else None
        order = None if first.input_order is None else first.input_order.to(device)
        return cls(values, first.shape[1], first.format, stacked("scales"), zeros, input_order=order)

    @property
    def outputs(self) -> int:
        """Of one expert."""
        return len(self.values) // self.experts

    def rows(self, index: slice | Tensor, dtype: torch.dtype) -> Tensor:
        """Some rows of the weight, dequantized."""
        values = self.values[index]
        if self.format is None or self.scales is None:
            return values.to(dtype)
        if self.format.dtype == "int4":
            values = _unpack_int4(values)[:, : self.inputs]
        group_of = torch.arange(self.inputs, device=values.device) // (self.format.group or self.inputs)
        zeros = 0 if self.zeros is None else self.zeros[index].float()[:, group_of]
        return ((values.float() - zeros) * self.scales[index].float()[:, group_of]).to(dtype)

    def multiply(self, x: Tensor, expert: int = 0) -> Tensor:
        x = x if self.input_order is None else x[:, self.input_order]
        first, stop = expert * self.outputs, (expert + 1) * self.outputs
        if self.format is None:
            return F.linear(x, self.rows(slice(first, stop), x.dtype), self.bias)
        height = max(_DEQUANTIZED_VALUES // self.inputs, 1)
        slices = (slice(start, min(start + height, stop)) for start in range(first, stop, height))
        out = torch.cat([F.linear(x, self.rows(each, x.dtype)) for each in slices], dim=-1)
        return out if self.bias is None else out + self.bias


def _pack_int4(rows: Tensor) -> Tensor:
    unsigned = (F.pad(rows, (0, -rows.shape[1] % INT4_SPAN)) + 8).to(torch.int16)
    a, b, c, d = unsigned.unflatten(1, (-1, 4, INT4_SPAN // 4)).unbind(2)
    return torch.flatten(a | b << 4 | c << 8 | d << 12, 1)


def _unpack_int4(words: Tensor) -> Tensor:
    spans = words.unflatten(1, (-1, INT4_SPAN // 4))
    return torch.stack([spans >> shift & 15 for shift in (0, 4, 8, 12)], dim=2).flatten(1) - 8
