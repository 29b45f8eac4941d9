"""One rank's outputs or inputs of a linear layer, in any format. Every weight keeps its exact value."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from slackwater.engine.models.quantization.formats import LazyWeight
from slackwater.kernels.interface import GROUP_MULTIPLE, AnyWeight, QuantizedWeight, Weight


def take_outputs(weight: AnyWeight, outputs: range) -> AnyWeight:
    if len(outputs) == weight.shape[0]:
        return weight
    if not isinstance(weight, QuantizedWeight):
        return _rows(weight, outputs)
    zeros = None if weight.zeros is None else _rows(weight.zeros, outputs)
    return replace(weight, values=_rows(weight.values, outputs), scales=_rows(weight.scales, outputs), zeros=zeros)


def take_inputs(weight: AnyWeight, inputs: range) -> AnyWeight:
    if len(inputs) == weight.shape[1]:
        return weight
    columns = slice(inputs.start, inputs.stop)
    if not isinstance(weight, QuantizedWeight):
        return _columns(weight, columns)
    if weight.format.group is None:
        return replace(weight, values=_columns(weight.values, columns))
    if weight.input_order is not None or inputs.start % GROUP_MULTIPLE:
        return _take_scattered_inputs(weight, weight.format.group, inputs)
    # A part that starts inside a group gets smaller groups, which repeat the scales.
    group = math.gcd(weight.format.group, inputs.start)
    sources = torch.arange(inputs.start, inputs.stop, group) // weight.format.group
    return _regrouped(weight, _columns(weight.values, columns), group, sources)


def _take_scattered_inputs(weight: QuantizedWeight, group: int, inputs: range) -> QuantizedWeight:
    """With activation order, a rank has a few inputs of every group. Each few is padded with weights of zero."""
    order = torch.arange(weight.shape[1]) if weight.input_order is None else weight.input_order
    own = ((order >= inputs.start) & (order < inputs.stop)).nonzero()[:, 0]
    runs = own.split((own // group).unique_consecutive(return_counts=True)[1].tolist())
    columns = torch.cat([torch.cat([run, run[:1].repeat(-len(run) % GROUP_MULTIPLE)]) for run in runs])
    padding = torch.cat([torch.arange(len(run) + -len(run) % GROUP_MULTIPLE) >= len(run) for run in runs])

    def values(start: int, stop: int) -> Tensor:
        stored = weight.values[start:stop]
        zero = 0 if weight.zeros is None else weight.zeros[start:stop][:, columns // group]
        return torch.where(padding, zero, stored.view(torch.int8)[:, columns]).view(stored.dtype)

    padded = LazyWeight((weight.shape[0], len(columns)), values)
    regrouped = _regrouped(weight, padded, GROUP_MULTIPLE, columns[::GROUP_MULTIPLE] // group)
    return replace(regrouped, input_order=order[columns] - inputs.start)


def _regrouped(weight: QuantizedWeight, values: Weight, group: int, sources: Tensor) -> QuantizedWeight:
    """`sources` has, for each new group, the old one whose scale and zero point it takes."""
    zeros = None if weight.zeros is None else _columns(weight.zeros, sources)
    form = replace(weight.format, group=group if len(sources) > 1 else None)
    return QuantizedWeight(form, values, _columns(weight.scales, sources), zeros)


def _rows(weight: Weight, rows: range) -> Weight:
    return LazyWeight((len(rows), weight.shape[1]), lambda start, stop: weight[rows.start + start : rows.start + stop])


def _columns(weight: Weight, columns: slice | Tensor) -> Weight:
    width = len(columns) if isinstance(columns, Tensor) else columns.stop - columns.start
    return LazyWeight((weight.shape[0], width), lambda start, stop: weight[start:stop][:, columns].contiguous())
