"""Quantized checkpoints: each format against its own library, and whole models against transformers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from slackwater.core.errors import StartupError
from slackwater.engine.models.checkpoint import fetch
from slackwater.engine.models.loader import WeightLoader
from slackwater.engine.models.quantization.config import parse_quantization
from slackwater.engine.models.registry import parse_config
from slackwater.engine.models.weights import ModelWeights
from slackwater.kernels import weights as slicing
from slackwater.kernels.cpu.backend import CpuKernels
from slackwater.kernels.interface import QuantizedWeight
from slackwater.kernels.reference import ReferenceKernels
from tests.engine.models.test_fit import QWEN3_30B_A3B
from tests.engine.models.test_parity import PROMPTS, assert_parity, logits_of
from tests.engine.tiny import TINY, save_tiny

LAYERS = Path(__file__).with_name("quantized")
with safe_open(LAYERS / "model.safetensors", "pt") as file:
    CONFIGS = {name: json.loads(text) for name, text in sorted(file.metadata().items())}
BLOCK = 32


@pytest.mark.parametrize("name", CONFIGS)
def test_each_format_gives_the_weight_that_its_own_library_reads(name, monkeypatch):
    monkeypatch.setattr(slicing, "SLICE_VALUES", 500)  # Slices then start in the middle of a packed word.
    tensors = WeightLoader(LAYERS)
    weights, expected = (
        ModelWeights(tensors, parse_quantization(name, CONFIGS[name], None)),
        tensors[f"{name}.expected"][:],
    )
    assert isinstance(weights.linears([name])[0], QuantizedWeight)
    torch.testing.assert_close(weights.dequantized(name), expected, rtol=1e-3, atol=1e-6)
    identity = torch.eye(expected.shape[1])
    for kernels, x in ((CpuKernels(1), identity.numpy()), (ReferenceKernels("cpu", torch.float32), identity)):
        product = kernels.linear(x, kernels.matrix(weights.linears([name])))
        np.testing.assert_allclose(product, expected.T, rtol=1e-3, atol=1e-6)


def save_in_block_fp8(plain, quantized):
    """As DeepSeek and Qwen ship it. `plain` is left with the same weights in float32."""
    tensors, stored = {}, {}
    for file in plain.glob("*.safetensors*"):
        tensors |= load_file(file) if file.suffix == ".safetensors" else {}
        file.unlink()
    for name, weight in tensors.items():
        stored[name] = weight
        if name.endswith("_proj.weight"):
            scales = torch.rand([-(-size // BLOCK) for size in weight.shape]) / 100 + 0.005
            spread = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: len(weight), : weight.shape[1]]
            stored |= {name: (weight / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            tensors[name] = stored[name].float() * spread
    shutil.copytree(plain, quantized)
    save_file(tensors, plain / "model.safetensors")
    save_file(stored, quantized / "model.safetensors")
    config = json.loads((plain / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    (quantized / "config.json").write_text(json.dumps(config))


def test_an_expert_model_in_block_fp8_matches_transformers_on_the_same_weights(tmp_path):
    save_tiny(tmp_path / "plain", *TINY["glm4-moe"])
    save_in_block_fp8(tmp_path / "plain", tmp_path / "fp8")
    assert_parity(str(tmp_path / "fp8"), CpuKernels(2), PROMPTS, 5e-4, same_weights=tmp_path / "plain")
    with pytest.raises(StartupError, match="already quantized with fp8"):
        fetch(str(tmp_path / "fp8"), quantize="int8")


@pytest.mark.parametrize(("dtype", "most_error"), [("int8", 0.05), ("fp8", 0.2)])
def test_quantizing_on_load_halves_the_weights_and_keeps_the_logits_close(tmp_path, dtype, most_error):
    name = save_tiny(tmp_path, *TINY["granite-moe"])
    plain, quantized = fetch(name), fetch(name, quantize=dtype)
    assert quantized.config.weight_bytes * 2 == plain.config.weight_bytes
    expected, actual = (logits_of(each, CpuKernels(2), PROMPTS[0][:20]) for each in (plain, quantized))
    assert 0 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < most_error


def compressed(**weights):
    group = {"weights": {"type": "int", "num_bits": 4, "group_size": 32} | weights}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMV"}, "gemv layout"),
        ({"quant_method": "gptq", "bits": 3, "group_size": 128}, "3 bits"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128, "dynamic": {"+:.*": {"sym": False}}}, "other `sym`"),
        (
            compressed()
            | {
                "config_groups": {
                    each: compressed(symmetric=each)["config_groups"]["group_0"] for each in (True, False)
                }
            },
            "differ in",
        ),
        (compressed(type="float"), "float4"),
        (compressed(group_size=8), "every 8 inputs"),
        (compressed() | {"format": "marlin-24"}, "marlin-24"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transforms"),
    ],
)
def test_a_format_that_is_lacking_is_refused_by_name(config, named):
    with pytest.raises(StartupError, match=named):
        parse_quantization("m", config, None)


def test_a_gptq_layer_is_read_by_its_own_bits():
    tensors = WeightLoader(LAYERS)
    weights = ModelWeights(tensors, parse_quantization("m", CONFIGS["gptq"], None))
    torch.testing.assert_close(
        weights.dequantized("gptq-8-bits"), tensors["gptq-8-bits.expected"][:], rtol=1e-3, atol=1e-6
    )


def test_experts_with_activation_order_are_refused_from_the_config():
    quantization = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True}
    with pytest.raises(StartupError, match="activation order"):
        parse_config("m", QWEN3_30B_A3B | {"quantization_config": quantization})


def test_layers_of_one_product_must_share_a_format():
    weights = ModelWeights(WeightLoader(LAYERS), parse_quantization("m", CONFIGS["gptq"], None))
    with pytest.raises(StartupError, match="quantizes them alike"):
        weights.linears(["gptq", "gptq-activation-order"])
