"""Chooses how weights are multiplied by timing the candidates, since a CPU's flags do not say which is fastest."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from slackwater.kernels.cpu import amx
from slackwater.kernels.cpu.matrix import Choice, PackedMatrix
from slackwater.kernels.cpu.onednn import OneDnnMatrix
from slackwater.kernels.cpu.simd import HAS_BF16, HAS_VNNI
from slackwater.kernels.cpu.tile import Microkernel
from slackwater.kernels.interface import AnyWeight, Floats, QuantizedWeight, WeightFormat

Operands = Literal["bfloat16", "int8"]

_SIZE, _ROWS, _ROUNDS = 1024, (1, 16, 96), 5
_MARGIN = 1.2  # by which a candidate must beat the more exact one before it, so that noise does not decide


@cache
def fastest(operands: Operands, threads: int) -> Choice:
    """For bfloat16 weights, or for int8 weights with a scale for each output."""
    if not (HAS_VNNI if operands == "int8" else HAS_BF16):
        return Choice()
    weight: AnyWeight = torch.ones(_SIZE, _SIZE, dtype=torch.bfloat16)
    dots = frozenset([Microkernel.BFLOAT16_DOT])
    if operands == "int8":
        weight = QuantizedWeight(WeightFormat("int8"), torch.ones(_SIZE, _SIZE, dtype=torch.int8), torch.ones(_SIZE, 1))
        dots = frozenset([Microkernel.INT8_DOT])
    ours = [Choice(), Choice(dots), *[Choice(dots, amx=True)] * amx.usable()]
    *seconds, onednn_s = _time_s(
        [*(PackedMatrix([[weight]], choice, _aligned, threads) for choice in ours), OneDnnMatrix([weight])]
    )
    best = 0
    for index in range(1, len(ours)):
        if seconds[index] * _MARGIN < seconds[best]:
            best = index
    return replace(ours[best], onednn=onednn_s * _MARGIN < min(seconds))


def _aligned(shape: tuple[int, ...]) -> NDArray[np.uint8]:
    return torch.empty(shape, dtype=torch.uint8).numpy()  # Unlike NumPy, torch starts an array on a cache line.


def _time_s(products: list[Callable[[Floats], Floats]]) -> list[float]:
    """Each product's best time at each size, summed. They take turns, so that a busy moment hits them alike."""
    seconds = np.empty((_ROUNDS, len(_ROWS), len(products)))
    for turn, size, index in np.ndindex(seconds.shape):
        x, started = np.ones((_ROWS[size], _SIZE), np.float32), time.perf_counter()
        products[index](x)
        seconds[turn, size, index] = time.perf_counter() - started
    return [float(each) for each in seconds.min(0).sum(0)]
