import json

import pytest

from slackwater.core.errors import StartupError
from slackwater.engine.models.fit import require_memory
from slackwater.engine.models.registry import parse_config
from tests.support.serving import slackwater

QWEN3_30B_A3B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "torch_dtype": "bfloat16",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 40_960,
}


def test_the_parameters_are_those_on_the_model_card():
    assert round(parse_config("m", QWEN3_30B_A3B).parameters / 1e9, 1) == 30.5


@pytest.mark.parametrize(("gigabytes", "remedies"), [(40, ["--quantize int8", "4-bit"]), (24, ["4-bit"]), (8, [])])
def test_a_refusal_names_only_the_remedies_that_would_fit(gigabytes, remedies):
    with pytest.raises(StartupError, match=r"needs 61\.0 GB") as refusal:
        require_memory("m", parse_config("m", QWEN3_30B_A3B), gigabytes * 10**9)
    assert [each for each in ("--quantize int8", "4-bit") if each in str(refusal.value)] == remedies


def test_doctor_judges_each_model_from_its_config_alone(tmp_path):
    changes = {"small": {"num_hidden_layers": 1}, "huge": {"num_experts": 10**6}, "odd": {"architectures": ["Mamba"]}}
    for name, change in changes.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(QWEN3_30B_A3B | change))
    models = [flag for name in changes for flag in ("--model", tmp_path / name)]
    done = slackwater("doctor", "--data-dir", tmp_path, "--device", "cpu", "--quantize", "int8", *models)
    small, huge, odd = done.stdout.split("\nModel ")[1:]
    assert done.returncode == 1
    assert "ok" in small and "1.2 GB" in small
    assert "FAIL" in huge and "GB for its weights" in huge
    assert "FAIL" in odd and "architecture Mamba" in odd
