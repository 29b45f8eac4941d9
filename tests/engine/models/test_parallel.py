"""Dividing a model among ranks: which numbers are refused, and that the parts of every format add up."""

import numpy as np
import pytest
import torch

from slackwater.core.errors import StartupError
from slackwater.engine.models import fit
from slackwater.engine.models.checkpoint import read_config
from slackwater.engine.models.loader import WeightLoader
from slackwater.engine.models.parallel import Parallelism, for_rank, require_divisible
from slackwater.engine.models.quantization.config import parse_quantization
from slackwater.engine.models.registry import parse_config
from slackwater.engine.models.shard import Part
from slackwater.engine.models.weights import ModelWeights
from slackwater.kernels.cpu.backend import CpuKernels
from slackwater.kernels.gpu.backend import TritonKernels
from slackwater.kernels.interface import Heads
from slackwater.kernels.reference import ReferenceKernels
from tests.engine import kimi
from tests.engine.models.test_fit import QWEN3_30B_A3B
from tests.engine.models.test_quantized import CONFIGS, LAYERS
from tests.support.cuda import DEVICE, ON_GPU


@pytest.mark.parametrize(
    ("changes", "ranks", "expert_parallel", "sentence"),
    [
        ({}, 3, False, "32 attention heads, which 3 ranks cannot share: set --tensor-parallel to 1, 2, 4, 8, 16 or 32"),
        ({"num_attention_heads": 12, "num_key_value_heads": 6}, 4, False, "6 KV heads.* to 1, 2, 3, 6 or 12"),
        ({"num_experts": 60}, 8, True, "60 experts.* to 1, 2 or 4"),
        ({"moe_intermediate_size": 4}, 8, False, "4 wide.* to 1, 2 or 4"),
        ({"architectures": ["Qwen3ForCausalLM"]}, 2, True, "no experts: leave out --expert-parallel"),
    ],
)
def test_a_number_that_does_not_divide_the_model_is_refused_with_those_that_do(
    changes, ranks, expert_parallel, sentence
):
    with pytest.raises(StartupError, match=sentence):
        require_divisible("m", parse_config("m", QWEN3_30B_A3B | changes), ranks, expert_parallel)


def test_a_model_too_large_for_one_gpu_is_told_how_many_would_hold_it(monkeypatch):
    monkeypatch.setattr(fit, "available_bytes", lambda _: 20 * 10**9)
    config = parse_config("m", QWEN3_30B_A3B)
    with pytest.raises(StartupError, match=r"30\.5 GB for its weights on each of 2 ranks.* --tensor-parallel 4,"):
        fit.require_fit("m", config, "cuda", Parallelism(2))
    assert fit.require_fit("m", config, "cuda", Parallelism(4))[0] == config.weight_bytes // 4
    with pytest.raises(StartupError, match=r"only 5\.0 GB"):  # The ranks of a CPU share its memory.
        fit.require_fit("m", config, "cpu", Parallelism(4))
    fit.require_fit("m", config, "cpu", Parallelism(4, hosts=4))


def test_the_memory_arithmetic_of_the_recipe_for_kimi(tmp_path):
    kimi.save_configs(tmp_path, kimi.config_of())
    own = for_rank(read_config(str(tmp_path)), 0, 8, True)
    assert (round(own.weight_bytes / 2**30, 1), own.block_bytes(2) // 32) == (71.5, 70_272)


@pytest.mark.parametrize("seed", range(20))
def test_the_parts_of_a_dimension_cover_it_once(seed):
    size, ranks, unit = np.random.default_rng(seed).integers(1, [500, 9, 33]).tolist()
    parts = [Part(rank, ranks, unit).within(size) for rank in range(ranks)]
    assert [index for part in parts for index in part] == list(range(size))
    assert all(part.start % unit == 0 for part in parts)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize(("ranks", "unit"), [(2, 16), (3, 16), (3, 1)])
def test_in_every_format_a_ranks_part_has_exactly_the_layers_weights(name, ranks, unit):
    """A unit of 1 cuts inside groups, as a head size that is no multiple of 16 does."""
    weights = ModelWeights(WeightLoader(LAYERS), parse_quantization(name, CONFIGS[name], None))
    (weight,), whole = weights.linears([name]), weights.dequantized(name).float()
    for rank in range(ranks):
        part = Part(rank, ranks, unit)
        rows, columns = (list(part.within(size)) for size in whole.shape)
        cases = [(weights.part_of(weight, inputs=part), whole[:, columns])]
        cases += [(weights.part_of(weight, outputs=part), whole[rows])] if rows else []
        for own, expected in cases:
            identity = torch.eye(expected.shape[1])
            for kernels, x in ((CpuKernels(1), identity.numpy()), (ReferenceKernels("cpu", torch.float32), identity)):
                np.testing.assert_allclose(kernels.linear(x, kernels.matrix([own])), expected.T, rtol=1e-5, atol=1e-7)


def test_the_gpus_product_reads_a_part_with_activation_order():
    name, dtype = "gptq-activation-order", torch.float16 if ON_GPU else torch.float32
    weights = ModelWeights(WeightLoader(LAYERS), parse_quantization(name, CONFIGS[name], None))
    whole, kernels = weights.dequantized(name).float(), TritonKernels(DEVICE, dtype, Heads(1, 1, 16))
    own = weights.part_of(weights.linears([name])[0], inputs=Part(1, 2))
    x = torch.randn(3, whole.shape[1] // 2, generator=torch.Generator().manual_seed(0))
    actual = kernels.linear(x.to(DEVICE, dtype), kernels.matrix([own])).float().cpu()
    torch.testing.assert_close(actual, x @ whole[:, x.shape[1] :].T, rtol=2e-2, atol=2e-2 if ON_GPU else 1e-4)
