"""What latent attention's families need beyond `test_parity.py`."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from slackwater.core.errors import StartupError
from slackwater.core.models import BLOCK_TOKENS
from slackwater.engine.execution.ranks import Ranks
from slackwater.engine.models.checkpoint import fetch
from slackwater.engine.models.interface import ForwardBatch
from slackwater.engine.models.loader import WeightLoader
from slackwater.engine.models.registry import parse_config
from slackwater.engine.models.weights import load_model
from slackwater.kernels.cpu.backend import CpuKernels
from slackwater.kernels.interface import Layout
from tests.engine.tiny import TINY, save_tiny

YARN = {"type": "yarn", "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
KIMI = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "kimi_k2",
    "dtype": "bfloat16",
    "vocab_size": 163_840,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 1,
    "num_attention_heads": 64,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 384,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 262_144,
    "rope_theta": 50_000.0,
    "rope_scaling": {**YARN, "factor": 64.0, "beta_fast": 32.0, "beta_slow": 1.0},
}
TOKENS = np.random.default_rng(0).integers(0, 203, BLOCK_TOKENS)


def assert_same_logits(folder, theirs, first_position=0):
    """The tokens are rotated as if they began at `first_position`, with nothing before them."""
    checkpoint, kernels, places = fetch(folder), CpuKernels(2), np.arange(len(TOKENS))
    model = load_model(checkpoint.config, WeightLoader(checkpoint.folder), kernels)
    layout = Layout(places, np.array([0, len(TOKENS)]), np.zeros((1, 1), np.int64))
    metadata = kernels.attention_metadata(layout, *model.rope.at(first_position + places))
    caches = [spec.allocate(kernels, 1) for spec in model.config.kv_cache]
    batch = ForwardBatch(kernels, caches, TOKENS, metadata, places)
    for segment in Ranks().bind_for_capture(model.segments(needs_logits=True), batch):
        segment()
    with torch.inference_mode():
        expected = theirs(torch.tensor(TOKENS)[None], position_ids=torch.tensor(first_position + places)[None])
    np.testing.assert_allclose(batch.logits, expected.logits[0], atol=1e-3)


def test_kimi_has_its_published_sizes():
    config = parse_config("m", KIMI)
    assert round(config.parameters / 1e12, 2) == 1.03
    assert config.context_length == 262_144
    assert config.block_bytes(2) == 70_272 * BLOCK_TOKENS
    assert config.heads.softmax_scale == pytest.approx(0.14468, abs=5e-6)


def test_the_memory_estimate_leaves_kv_b_proj_unpacked():
    config = parse_config("m", KIMI, quantize="int8")
    assert config.weight_bytes - config.parameters == 61 * 512 * 64 * (128 + 128)


def test_a_latent_past_the_limit_is_refused():
    with pytest.raises(StartupError, match="at most 1024"):
        parse_config("m", KIMI | {"kv_lora_rank": 1024})


@pytest.mark.parametrize(
    "scaling",
    [
        pytest.param(KIMI["rope_scaling"], id="Kimi K2.5"),
        pytest.param({**YARN, "factor": 32.0, "beta_fast": 1.0, "beta_slow": 1.0}, id="Kimi K2"),
    ],
)
def test_the_last_positions_of_the_context_match_transformers(tmp_path, scaling):
    family, dtype, options = TINY["deepseek-v3"]
    length = int(4096 * scaling["factor"])
    rope = {"rope_parameters": {**scaling, "rope_theta": 50_000.0}, "max_position_embeddings": length}
    folder = save_tiny(tmp_path, family, dtype, options | rope | {"qk_rope_head_dim": 64})
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_same_logits(folder, theirs, length - len(TOKENS))


def test_projections_may_differ_in_their_format(tmp_path):
    """transformers' FP8 quantizer leaves `kv_a_proj_with_mqa` in 16 bits, since its rows do not fill whole blocks."""
    folder = save_tiny(tmp_path, *TINY["deepseek-v3"])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for path in tmp_path.glob("*.safetensors"):
        tensors = load_file(path)
        for name in [name for name in tensors if name.endswith(("_a_proj.weight", "_b_proj.weight"))]:
            scale = tensors[name].abs().amax(1, keepdim=True).float() / 448
            tensors |= {name: (values := (tensors[name] / scale).to(torch.float8_e4m3fn)), f"{name}_scale": scale}
            theirs.get_parameter(name).data = values.float() * scale
        save_file(tensors, path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "fp8"}}))
    assert_same_logits(folder, theirs)
