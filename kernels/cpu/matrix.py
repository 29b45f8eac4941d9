"""A weight, or a layer's experts, packed for our own product, with the microkernel that multiplies it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from slackwater.kernels.cpu import amx, linear
from slackwater.kernels.cpu.operands import Product
from slackwater.kernels.cpu.panels import PanelFormat, Storage, pack, unpack_rows
from slackwater.kernels.cpu.simd import LANES
from slackwater.kernels.cpu.tile import PANEL, TILE_ROWS, Microkernel, address_of
from slackwater.kernels.interface import AnyWeight, Floats, Ints, QuantizedWeight

Allocate = Callable[[tuple[int, ...]], NDArray[np.uint8]]

NO_INTS = np.empty(0, np.int64)

_WIDENING = {Storage.FLOAT16: Microkernel.FLOAT16, Storage.BFLOAT16: Microkernel.BFLOAT16}


@dataclass(frozen=True, slots=True)
class Choice:
    """How weights are multiplied. By default, in float32."""

    dots: frozenset[Microkernel] = frozenset()
    """The microkernels that may round the activations."""
    amx: bool = False
    """Those run on AMX."""
    onednn: bool = False
    """Dense layers go to oneDNN. Experts and embeddings never do."""


def _microkernel(form: PanelFormat, dots: frozenset[Microkernel]) -> Microkernel:
    if form.is_per_channel_int8 and Microkernel.INT8_DOT in dots:
        return Microkernel.INT8_DOT
    if (form.group or form.storage is Storage.BFLOAT16) and Microkernel.BFLOAT16_DOT in dots:
        return Microkernel.BFLOAT16_DOT
    return _WIDENING.get(form.storage, Microkernel.FLOAT32)


class PackedMatrix:
    def __init__(
        self,
        experts: Sequence[Sequence[AnyWeight]],
        choice: Choice,
        allocate: Allocate,
        threads: int,
        *,
        gated: bool = False,
    ) -> None:
        """Each expert's weights are stacked, or with `gated` are its gate and up. A dense layer has one expert."""
        weights = experts[0]
        self.outputs = weights[0].shape[0] if gated else sum(weight.shape[0] for weight in weights)
        self._inputs, self._form = weights[0].shape[1], (form := PanelFormat.of(weights))
        self._panels = allocate((len(experts), -(-self.outputs // (LANES if gated else PANEL)), form.size))
        for panels, each in zip(self._panels, experts, strict=True):
            pack(torch.from_numpy(panels), form, each, gated)
        kind, zeros_at = _microkernel(form, choice.dots), form.zeros_at * form.zero_points
        on_amx = choice.amx and kind in choice.dots
        kernel = (amx.address_of(kind), amx.ROWS) if on_amx else (address_of(kind), TILE_ROWS)
        self._product = np.array(
            Product(*kernel, kind, gated, form.storage, form.group, form.scale_storage, form.scales_at, zeros_at)
        )
        order = weights[0].input_order if isinstance(weights[0], QuantizedWeight) else None
        self._input_order = None if order is None else order.numpy()
        self._tickets, self._threads = np.zeros(1, np.int64), threads

    def __call__(self, x: Floats, sources: Ints = NO_INTS, starts: Ints = NO_INTS) -> Floats:
        if self._input_order is not None:
            x = x.take(self._input_order, axis=1)
        assert x.shape[1] == self._inputs, "the weight has other inputs than its config says"
        if x.shape[1] != self._form.depth:
            x = np.pad(x, ((0, 0), (0, self._form.depth - x.shape[1])))
        out = linear.multiply(x, sources, starts, self._panels, self._product, self._tickets, self._threads)
        return out if out.shape[1] == self.outputs else np.ascontiguousarray(out[:, : self.outputs])

    def rows(self, indices: Ints) -> Floats:
        rows = unpack_rows(torch.from_numpy(self._panels[0]), self._form, torch.from_numpy(indices.copy()))
        return np.ascontiguousarray(rows.numpy()[:, : self._inputs])
