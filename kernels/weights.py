"""Reads weights a few rows at a time, so that converting one never needs a second copy of it in memory."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate

import torch

from slackwater.kernels.interface import AnyWeight, QuantizedWeight, Weight

SLICE_VALUES = 1 << 20


def parts(weights: Sequence[AnyWeight], name: str) -> list[Weight]:
    """The "values", "scales" or "zeros" of each weight. A weight that is not quantized is its own values."""
    return [getattr(each, name) if isinstance(each, QuantizedWeight) else each for each in weights]


def total_rows(weights: Sequence[Weight]) -> int:
    return sum(weight.shape[0] for weight in weights)


def common_dtype(weights: Sequence[Weight]) -> torch.dtype:
    return reduce(torch.promote_types, {weight[:1].dtype for weight in weights})


def row_slices(weights: Sequence[Weight], multiple: int = 1) -> Iterator[tuple[int, torch.Tensor]]:
    """The rows of the weights stacked, as slices of one dtype, each with the index of its first row.

    Every slice but the last has a `multiple` of rows.
    """
    dtype = common_dtype(weights)
    height = max(SLICE_VALUES // weights[0].shape[1] // multiple, 1) * multiple
    *offsets, rows = accumulate((weight.shape[0] for weight in weights), initial=0)
    for start in range(0, rows, height):
        pieces = [
            weight[max(start - offset, 0) : min(start + height - offset, weight.shape[0])].to(dtype)
            for weight, offset in zip(weights, offsets, strict=True)
            if offset < start + height and start < offset + weight.shape[0]
        ]
        yield start, torch.cat(pieces) if len(pieces) > 1 else pieces[0]
