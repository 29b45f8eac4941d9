"""FP8 activations and the FP8 KV cache: on a GPU if there is one, or else under Triton's interpreter."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from slackwater.kernels.gpu import check
from slackwater.kernels.gpu.backend import TritonKernels
from slackwater.kernels.gpu.product_check import ProductCheck
from slackwater.kernels.interface import Heads, LatentHeads, Layout, QuantizedWeight, Routing, WeightFormat
from slackwater.kernels.reference import FP8, ReferenceKernels, from_cache
from tests.kernels.hardware import A100, H100
from tests.kernels.test_gpu_products import load_experts
from tests.kernels.weights import random_weight
from tests.support.cuda import DEVICE, ON_GPU

HALF, ONE_HEAD = torch.float16, Heads(1, 1, 16)
LATENT = LatentHeads(3, 1, 52, 12, 0.2, nope=10, value=7)
kernels = TritonKernels(DEVICE, HALF, ONE_HEAD, hardware=None if ON_GPU else H100)
reference = ReferenceKernels(DEVICE, HALF)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of the NaN that these tests put in on purpose
needs_fp8_cores = pytest.mark.skipif(not kernels.hardware.has_fp8, reason="This GPU has no FP8 tensor cores.")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("heads", [Heads(4, 2, 48), LATENT])
def test_attention_over_an_fp8_cache_matches_the_reference(heads):
    fp8 = TritonKernels(DEVICE, HALF, heads, FP8)
    assert check.disagreements(fp8, heads, (16, 16), [None], [(70, 1), (0, 33)]) == []


def test_every_float16_is_cached_as_the_nearest_fp8_and_large_ones_saturate():
    heads, layout = Heads(4, 4, 1024), Layout(np.arange(16), np.array([0, 16]), np.zeros((1, 1), np.int64))
    every = torch.arange(-(1 << 15), 1 << 15).short().view(HALF).nan_to_num(0, torch.inf, -torch.inf).to(DEVICE)
    for each in (TritonKernels(DEVICE, HALF, heads, FP8), ReferenceKernels(DEVICE, HALF, FP8)):
        qkv, cache = F.pad(every.view(16, 4096), (8192, 0)), each.kv_cache(1, heads)
        each.rope_store(qkv, heads, cache, each.attention_metadata(layout, *np.ones((2, 16, 512), np.float32)))
        assert torch.equal(from_cache(cache[1, 0, :16], HALF).flatten(), every.clamp(-448, 448).to(FP8).to(HALF))


@pytest.mark.parametrize("heads", [Heads(4, 2, 16), LATENT])
def test_fp8_blocks_take_half_the_memory_and_are_copied_bit_for_bit(heads):
    fp8, allocate = ReferenceKernels(DEVICE, HALF, FP8), "latent_cache" if heads is LATENT else "kv_cache"
    source, target = (getattr(fp8, allocate)(3, heads) for _ in range(2))
    assert 2 * source.nbytes == getattr(reference, allocate)(3, heads).nbytes
    source.random_(-128, 128)
    fp8.write_blocks(target, heads, [2, 0, 1], fp8.read_blocks(source, heads, [2, 0, 1]).cpu())
    assert torch.equal(source, target)


@needs_fp8_cores
@pytest.mark.parametrize(
    ("name", "shape", "tokens"),
    [("fp8", (48, 208), 3), ("fp8", (37, 200), 17), ("fp8-blocks", (37, 200), 2), ("fp8-blocks", (48, 256), 65)],
    ids=["by cuBLAS", "in a shape that cuBLAS refuses", "in blocks", "in blocks and tall tiles"],
)
def test_dense_products_round_each_token_by_its_own_scale(name, shape, tokens):
    (gate, plain_gate), (up, plain_up) = (random_weight(name, *shape) for _ in range(2))
    x, bias = (torch.randn(tokens, shape[1]) * torch.logspace(-1, 1, tokens)[:, None]).half(), torch.randn(shape[0])
    scales = x.float().abs().amax(1, keepdim=True) / 448
    rounded = (x * (1 / scales)).to(FP8).float() * scales
    gates, ups = rounded @ plain_gate.T, rounded @ plain_up.T
    x = torch.cat([x, torch.zeros_like(x[:1]), torch.full_like(x[:1], torch.nan)]).to(DEVICE)
    ours = kernels.linear(x, kernels.matrix([gate], [bias])).cpu()
    assert check.error(ours[:-1], F.pad(gates, (0, 0, 0, 1)) + bias) < 1e-2
    assert check.error(kernels.swiglu(x, kernels.gated_matrix(gate, up))[:-2].cpu(), F.silu(gates) * ups) < 1e-2


@needs_fp8_cores
@pytest.mark.parametrize(("name", "tokens"), [pytest.param("fp8", 30, marks=pytest.mark.slow), ("fp8-blocks", 2)])
def test_expert_layers_differ_from_the_reference_by_rounding(name, tokens):
    router, gated, down = load_experts(kernels, name, Routing(2), 3, 136, 72)
    x = torch.randn(tokens, 136).to(DEVICE, HALF)

    def layer(each):
        assignment = each.route(x, router)
        return each.expert_linear(each.expert_swiglu(x, gated, assignment), down, assignment)

    assert 0.01 < check.error(layer(kernels), layer(reference)) < 0.1


@needs_fp8_cores
def test_the_check_allows_for_rounding_and_still_names_a_slightly_wrong_product(monkeypatch):
    products, weight, right = ProductCheck(reference), random_weight("fp8", 32, 64)[0], TritonKernels.linear
    products.matrix([weight]), products.gated_matrix(weight, weight)
    assert products.quantizes_activations(kernels) and products.disagreements(kernels, 3) == []
    monkeypatch.setattr(TritonKernels, "linear", lambda *arguments: right(*arguments) * 1.05)
    assert products.disagreements(kernels, 3) == ["linear"]


def test_activations_keep_16_bits_on_older_gpus_and_for_groups_that_the_tensor_cores_cannot_take():
    def quantizes(hardware, group):
        each, values = TritonKernels(DEVICE, HALF, ONE_HEAD, hardware=hardware), torch.ones(16, 96).to(FP8)
        weight = QuantizedWeight(WeightFormat("fp8", group), values, torch.ones(16, 96 // group))
        return each.quantizes_activations(each.matrix([weight]))

    assert [quantizes(H100, 32), quantizes(H100, 48), quantizes(A100, 32)] == [True, False, False]
