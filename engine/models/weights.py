"""Gives a model its weights, whatever format they are stored in."""

from collections.abc import Sequence
from functools import partial

import torch

from slackwater.core.errors import StartupError
from slackwater.engine.models.config import ModelConfig
from slackwater.engine.models.interface import Model, Tensors
from slackwater.engine.models.quantization.config import Quantization
from slackwater.engine.models.quantization.formats import LazyWeight, quantize, read_linear
from slackwater.engine.models.registry import model_class
from slackwater.engine.models.shard import WHOLE, Part, Shard
from slackwater.engine.models.slicing import take_inputs, take_outputs
from slackwater.kernels.interface import AnyWeight, Kernels, QuantizedWeight, Weight
from slackwater.kernels.matrix import Matrix


def load_model(config: ModelConfig, tensors: Tensors, kernels: Kernels) -> Model:
    return model_class(config.architecture)(config, ModelWeights(tensors, config.quantization, config.shard), kernels)


class ModelWeights:
    def __init__(self, tensors: Tensors, quantization: Quantization | None, shard: Shard | None = None) -> None:
        self._tensors, self._quantization, self.shard = tensors, quantization, shard or Shard()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> Weight:
        return self._tensors[name]

    def linears(self, names: Sequence[str]) -> list[AnyWeight]:
        if self._quantization is None or self._quantization.on_load:
            return [self._converted(name, self._tensors[f"{name}.weight"]) for name in names]
        weights = [read_linear(self._tensors, name, self._quantization) for name in names]
        for name, weight in zip(names, weights, strict=True):
            if not _alike(weights[0], weight):
                raise StartupError(
                    f"{names[0]} and {name} are computed as one product, but differ in their format or their "
                    "activation order: choose a checkpoint that quantizes them alike."
                )
        return weights

    def stacked_experts(self, name: str, parts: int) -> list[list[AnyWeight]]:
        stacked = self._tensors[name]
        experts, rows, inputs = stacked.shape

        def read(expert: int, first: int, start: int, stop: int) -> torch.Tensor:
            return stacked[expert : expert + 1, first + start : first + stop][0]

        return [
            [
                self._converted(name, LazyWeight((rows // parts, inputs), partial(read, expert, first)))
                for expert in self.shard.experts.within(experts)
            ]
            for first in range(0, rows, rows // parts)
        ]

    def part_of(self, weight: AnyWeight, outputs: Part = WHOLE, inputs: Part = WHOLE) -> AnyWeight:
        return take_inputs(take_outputs(weight, outputs.within(weight.shape[0])), inputs.within(weight.shape[1]))

    def dequantized(self, name: str, outputs: Part = WHOLE) -> torch.Tensor:
        if self._quantization is None or self._quantization.on_load:
            return _dequantize(self.part_of(self._tensors[f"{name}.weight"], outputs))
        return _dequantize(self.part_of(read_linear(self._tensors, name, self._quantization), outputs))

    def _converted(self, name: str, weight: Weight) -> AnyWeight:
        if weight[:1].dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise StartupError(f"{name} is stored as {weight[:1].dtype}, in a layout that Slackwater cannot read.")
        on_load = self._quantization and self._quantization.on_load
        return quantize(weight, self._quantization.dtype) if self._quantization and on_load else weight


def _alike(first: AnyWeight, other: AnyWeight) -> bool:
    if not isinstance(first, QuantizedWeight) or not isinstance(other, QuantizedWeight):
        return isinstance(first, QuantizedWeight) == isinstance(other, QuantizedWeight)
    if first.input_order is None or other.input_order is None:
        return first.format == other.format and first.input_order is other.input_order
    return first.format == other.format and torch.equal(first.input_order, other.input_order)


def _dequantize(weight: AnyWeight) -> torch.Tensor:
    if not isinstance(weight, QuantizedWeight):
        return weight[:]
    plain = Matrix.stack([weight], str(weight.scales[:1].device), torch.float32).rows(slice(None), torch.float32)
    return plain if weight.input_order is None else plain[:, weight.input_order.argsort()]
