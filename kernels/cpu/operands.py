"""Converts a product's operands into what its microkernel reads, a piece at a time, in a thread's own buffers."""

from typing import Any, NamedTuple

from numba import njit

from slackwater.kernels.cpu.convert import (
    FP8_FACTOR,
    load_bfloat16,
    load_field,
    load_float16,
    load_fp8,
    load_int8,
    store_bfloat16,
    store_bfloat16_pairs,
    store_int8,
    store_int32,
)
from slackwater.kernels.cpu.panels import Storage
from slackwater.kernels.cpu.simd import LANES, lane_max, lane_sum, load, maximum, splat, store
from slackwater.kernels.cpu.tile import INT8_GROUP, INT8_SCALES, INT8_SUMS, PANEL, Microkernel


class Product(NamedTuple):
    """How one matrix is multiplied. Kernels are given it as an int64 array, which Numba takes faster than a tuple."""

    kernel: int  # the microkernel's address
    tile_rows: int  # the most rows that it takes
    microkernel: int
    gated: int
    storage: int
    group: int
    scale_storage: int
    scales_at: int
    zeros_at: int  # 0 without zero points


@njit(cache=True, error_model="numpy")
def stage_row(source: Any, depth: int, microkernel: int, target: Any) -> None:
    """`depth` activations, in the type that the microkernel multiplies."""
    if microkernel == Microkernel.BFLOAT16_DOT:
        for k in range(0, depth, LANES):
            store_bfloat16(target, k // 2, load(source, k))
    elif microkernel == Microkernel.INT8_DOT:
        for first in range(0, depth, INT8_GROUP):
            largest, total = splat(1e-30), splat(0)
            for k in range(first, first + INT8_GROUP, LANES):
                largest = maximum(largest, maximum(load(source, k), splat(0) - load(source, k)))
            scale = lane_max(largest) / 127
            for k in range(first, first + INT8_GROUP, LANES):
                total = total + store_int8(target, k // 4, load(source, k) * splat(1 / scale))
            target[INT8_SCALES + first // INT8_GROUP] = scale
            store_int32(target, INT8_SUMS + first // INT8_GROUP, -128 * int(lane_sum(total)))
    else:
        for k in range(0, depth, LANES):
            store(target, k, load(source, k))


@njit(cache=True)
def load_scales(panel: Any, product: Product, index: int) -> Any:
    """LANES scales of a panel, from the one at `index`."""
    if product.scale_storage == Storage.BFLOAT16:
        return load_bfloat16(panel, product.scales_at + 2 * index)
    if product.scale_storage == Storage.FLOAT16:
        return load_float16(panel, product.scales_at + 2 * index)
    return load(panel, product.scales_at + 4 * index)


@njit(cache=True, inline="always")
def _store_two(target: Any, k: int, lane: int, even: Any, odd: Any, as_bfloat16: bool) -> None:
    if as_bfloat16:
        store_bfloat16_pairs(target, k // 2 * PANEL + lane, even, odd)
    else:
        store(target, k * PANEL + lane, even)
        store(target, (k + 1) * PANEL + lane, odd)


@njit(cache=True, error_model="numpy")
def dequantize(panel: Any, product: Product, first: int, depth: int, target: Any) -> None:
    """`depth` inputs of a quantized panel from `first` on, as a panel of float32, or of bfloat16 for BFLOAT16_DOT."""
    narrow = product.microkernel == Microkernel.BFLOAT16_DOT
    for group in range(first // product.group, -(-(first + depth) // product.group)):
        start, stop = max(group * product.group, first), min((group + 1) * product.group, first + depth)
        for lane in range(0, PANEL, LANES):
            scale = load_scales(panel, product, group * PANEL + lane)
            zero = load_int8(panel, product.zeros_at + group * PANEL + lane) if product.zeros_at else splat(0)
            if product.storage == Storage.FP8:
                scale = scale * splat(FP8_FACTOR)
                for k in range(start, stop, 2):
                    even, odd = load_fp8(panel, k * PANEL + lane), load_fp8(panel, (k + 1) * PANEL + lane)
                    _store_two(target, k - first, lane, even * scale, odd * scale, narrow)
                continue
            bits = 4 if product.storage == Storage.INT4 else 8
            mask, per_word, zero = (1 << bits) - 1, 32 // bits, zero + splat(1 << bits - 1)
            for word in range(start // per_word, stop // per_word):
                at = 4 * (word * PANEL + lane)
                for j in range(0, per_word, 2):
                    even, odd = load_field(panel, at, j * bits, mask), load_field(panel, at, (j + 1) * bits, mask)
                    k = word * per_word + j - first
                    _store_two(target, k, lane, (even - zero) * scale, (odd - zero) * scale, narrow)
