"""Writes model.safetensors: one layer in each format, with the weight that the format's own library reads from it.

pip install compressed-tensors==0.21.0 auto-round==0.16.1 && python tests/engine/models/quantized/make.py
"""

import json
from pathlib import Path

import torch
from auto_round.export.export_to_awq.utils import dequantize_gemm
from auto_round_extension.torch.qlinear_torch_zp import QuantLinear
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from safetensors.torch import save_file

OUTPUTS, INPUTS, GROUP = 32, 96, 32


def compressed_tensors(layout, shape, scale_shape, **weights):
    arguments = QuantizationArgs(**weights)
    scheme, compressor = (
        QuantizationScheme(targets=["Linear"], weights=arguments),
        BaseCompressor.get_value_from_registry(layout),
    )
    largest = 448 if arguments.type == "float" else 2 ** (arguments.num_bits - 1)
    state = {"weight": torch.randn(shape), "weight_scale": (torch.rand(scale_shape) + 2) / largest}
    if not arguments.symmetric:
        state["weight_zero_point"] = torch.randint(-8, 8, scale_shape, dtype=torch.int8)
    stored = compressor.compress(state, scheme)
    config = {"quant_method": "compressed-tensors", "format": layout}
    config["config_groups"] = {"group_0": {"weights": arguments.model_dump(mode="json")}}
    return config, stored, compressor.decompress(dict(stored), scheme)["weight"]


def awq():
    def words(*shape):
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)

    stored = {"qweight": words(INPUTS, OUTPUTS // 8), "qzeros": words(INPUTS // GROUP, OUTPUTS // 8)}
    stored["scales"] = torch.rand(INPUTS // GROUP, OUTPUTS).half()
    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}
    return config, stored, dequantize_gemm(stored["qweight"], stored["qzeros"], stored["scales"].float(), 4, GROUP).T


def gptq(bits, symmetric=False, activation_order=False):
    layer, shape = QuantLinear(bits, GROUP, INPUTS, OUTPUTS, False, g_idx=activation_order), (OUTPUTS, INPUTS // GROUP)
    zeros = torch.full(shape, 2 ** (bits - 1)) if symmetric else torch.randint(1, 2**bits, shape)
    layer.pack(torch.nn.Linear(INPUTS, OUTPUTS, bias=False), (torch.rand(shape) + 1) / 2**bits / 8, zeros, device="cpu")
    if activation_order:
        layer.g_idx = layer.g_idx[torch.randperm(INPUTS)]
    config = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "sym": symmetric}
    return config, layer.state_dict(), layer(torch.eye(INPUTS)).T


torch.manual_seed(0)
plain, by_group = ((OUTPUTS + 5, INPUTS), (OUTPUTS + 5, INPUTS // GROUP))
by_channel, groups = (OUTPUTS + 5, 1), {"strategy": "group", "group_size": GROUP}
layers = {
    "fp8-tensor": compressed_tensors("float-quantized", plain, (1,), type="float", strategy="tensor"),
    "fp8-channel": compressed_tensors("float-quantized", plain, by_channel, type="float", strategy="channel"),
    "fp8-partial-blocks": compressed_tensors(
        "float-quantized", (40, 80), (2, 3), type="float", strategy="block", block_structure=[32, 32]
    ),
    "int8-channel": compressed_tensors("int-quantized", plain, by_channel, strategy="channel"),
    "int8-packed": compressed_tensors("pack-quantized", plain, by_group, **groups),
    "int4": compressed_tensors("pack-quantized", plain, by_group, num_bits=4, **groups),
    "int4-zero-points": compressed_tensors("pack-quantized", plain, by_group, num_bits=4, symmetric=False, **groups),
    "awq": awq(),
    "gptq": gptq(4),
    "gptq-symmetric": gptq(4, symmetric=True),
    "gptq-8-bits": gptq(8),
    "gptq-activation-order": gptq(4, activation_order=True),
}
tensors = {
    f"{name}.{key}": tensor.contiguous()
    for name, (_, stored, expected) in layers.items()
    for key, tensor in {**stored, "expected": expected.detach().float()}.items()
}
configs = {name: json.dumps(config) for name, (config, *_) in layers.items()}
save_file(tensors, Path(__file__).with_name("model.safetensors"), configs)
