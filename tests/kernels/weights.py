"""Random weights in each format."""

import torch

from slackwater.kernels.interface import QuantizedWeight, WeightFormat

FORMATS = {
    "bfloat16": (None, torch.bfloat16),
    "int8": (WeightFormat("int8"), torch.float32),
    "int8-groups-zeros": (WeightFormat("int8", 128, zero_points=True), torch.float16),
    "fp8": (WeightFormat("fp8"), torch.bfloat16),
    "fp8-blocks": (WeightFormat("fp8", 128), torch.float32),
    "int4": (WeightFormat("int4", 32), torch.bfloat16),
    "int4-zeros": (WeightFormat("int4", 128, zero_points=True), torch.float16),
}


def random_weight(name, outputs, inputs):
    """A weight whose outputs are of about the size of its inputs, and its values in float32."""
    form, dtype = FORMATS[name]
    if form is None:
        weight = (torch.randn(outputs, inputs) * inputs**-0.5).to(dtype)
        return weight, weight.float()
    largest, group = {"int4": 8, "int8": 128, "fp8": 128}[form.dtype], form.group or inputs
    if form.dtype == "fp8":  # Every finite value, the subnormal ones too.
        bits = torch.randint(127, (outputs, inputs)) + 128 * torch.randint(2, (outputs, inputs))
        values = bits.to(torch.uint8).view(torch.float8_e4m3fn)
    else:
        values = torch.randint(-largest, largest, (outputs, inputs), dtype=torch.int8)
    scales = ((torch.rand(outputs, -(-inputs // group)) + 0.5) / largest * inputs**-0.5).to(dtype)
    zeros = torch.randint(-largest, largest, scales.shape, dtype=torch.int8) if form.zero_points else None

    def spread(by_group):
        return by_group.float().repeat_interleave(group, dim=1)[:, :inputs]

    plain = (values.float() - (spread(zeros) if form.zero_points else 0)) * spread(scales)
    return QuantizedWeight(form, values, scales, zeros), plain
