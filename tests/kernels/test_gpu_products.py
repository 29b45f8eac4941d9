"""Triton's routing and its expert and quantized products: on a GPU if there is one, or else under the interpreter."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton.language as tl
from triton.runtime import interpreter

from slackwater.kernels import matrix as storage
from slackwater.kernels.gpu.backend import TritonKernels
from slackwater.kernels.gpu.check import TOLERANCE, error
from slackwater.kernels.gpu.product_check import ProductCheck
from slackwater.kernels.interface import Heads, QuantizedWeight, Routing, WeightFormat
from slackwater.kernels.reference import Assignment, ReferenceKernels
from tests.kernels.weights import FORMATS, random_weight
from tests.support.cuda import CUDA, DEVICE, ON_GPU

# The interpreter cannot compute in bfloat16. It warns of the NaN that these tests put in on purpose.
DTYPE = torch.bfloat16 if ON_GPU else torch.float16
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
kernels, reference = TritonKernels(DEVICE, DTYPE, Heads(1, 1, 16)), ReferenceKernels(DEVICE, DTYPE)
kernels.fast_paths.clear()  # Activations keep their 16 bits here. test_fp8.py has the products that round them.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random(*shape):
    return torch.randn(shape).to(DEVICE, DTYPE)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert error(actual.cpu(), expected.cpu()) < TOLERANCE[DTYPE]


def load_experts(loader, name, routing, experts, hidden, width):
    gates, ups, downs = (
        [random_weight(name, *shape)[0] for _ in range(experts)]
        for shape in [(width, hidden), (width, hidden), (hidden, width)]
    )
    router = loader.router(torch.randn(experts, hidden) * hidden**-0.5, None, routing)
    return router, loader.gated_expert_matrices(gates, ups), loader.expert_matrices(downs)


@pytest.mark.parametrize(
    ("name", "tokens"), [*zip([name for name in FORMATS if name != "bfloat16"], [1, 17, 65] * 9, strict=False)]
)
def test_dense_products_from_packed_weights(name, tokens):
    (gate, plain_gate), (up, plain_up) = (random_weight(name, 37, 200) for _ in range(2))
    x, biases = random(tokens, 200), [torch.randn(37), torch.randn(37)]
    gates, ups = x.cpu().float() @ plain_gate.T, x.cpu().float() @ plain_up.T
    assert_close(kernels.linear(x, kernels.matrix([gate, up], biases)), torch.cat([gates, ups], 1) + torch.cat(biases))
    assert_close(kernels.swiglu(x, kernels.gated_matrix(gate, up)), F.silu(gates) * ups)


@pytest.mark.parametrize(("dtype", "group"), [("int4", None), ("int4", 32), ("int4", 48), ("int4", 64), ("int8", 48)])
def test_any_group_size_with_zero_points_and_activation_order(dtype, group, monkeypatch):
    monkeypatch.setattr(storage, "_DEQUANTIZED_VALUES", 3 * 256)
    values, order = torch.randint(-8, 8, (20, 256), dtype=torch.int8), torch.randperm(256)
    group_of = torch.arange(256) // (group or 256)
    scales = torch.rand(20, int(group_of[-1]) + 1) + 0.5
    zeros = torch.randint(-8, 8, scales.shape, dtype=torch.int8)
    matrix = kernels.matrix([QuantizedWeight(WeightFormat(dtype, group, True), values, scales, zeros, order)])
    x = random(2, 256)
    expected = x.cpu().float()[:, order] @ ((values - zeros[:, group_of]) * scales[:, group_of]).T
    assert_close(kernels.linear(x, matrix), expected)
    assert_close(reference.linear(x, matrix), expected)


@pytest.fixture
def bfloat16_arithmetic(monkeypatch):
    """The interpreter computes on bfloat16's bits as if they were integers. This makes it go through float32."""
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    binary_op, dot = builder.binary_op, builder.create_dot

    def wide(x):
        return handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if x.dtype == tl.bfloat16 else x

    def operate(self, a, b, operation):
        result = binary_op(self, wide(a), wide(b), operation)
        return self.cast_impl(result, a.dtype) if a.dtype == tl.bfloat16 else result

    monkeypatch.setattr(builder, "binary_op", operate)
    monkeypatch.setattr(builder, "create_dot", lambda self, a, b, *others: dot(self, wide(a), wide(b), *others))


@pytest.mark.parametrize("activations", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dtype", ["int4", "int8", "fp8"])
def test_every_stored_value_is_widened_exactly(dtype, activations, bfloat16_arithmetic):
    values = torch.arange(-128, 128).to(torch.int8).view(16, 16)
    if dtype == "fp8":
        values = values.masked_fill(values & 127 == 127, 0).view(torch.float8_e4m3fn)  # all but NaN
    values = values >> 4 if dtype == "int4" else values
    matrix = kernels.matrix([QuantizedWeight(WeightFormat(dtype), values, torch.ones(16, 1))])
    assert torch.equal(kernels.linear(torch.eye(16).to(DEVICE, activations), matrix).cpu().float(), values.float().T)


@pytest.mark.parametrize(
    ("experts", "routing"),
    [
        (8, Routing(2)),
        (40, Routing(3, renormalize=False)),
        (12, Routing(4, "sigmoid", scale=2.5, groups=3, top_groups=2)),
        (6, Routing(2, "sigmoid", renormalize=False)),
    ],
)
def test_routing_chooses_as_the_reference_does_and_gives_nan_rows_real_experts(experts, routing):
    router, x = kernels.router(torch.randn(experts, 32) / 4, torch.randn(experts) / 4 - 1, routing), random(9, 32)
    x[7], x[8, 0] = torch.nan, torch.inf
    ours, theirs = kernels.route(x, router), reference.route(x[:7], router)
    assert ours.experts[:7].tolist() == theirs.experts.tolist()
    assert error(ours.weights[:7], theirs.weights) < 1e-5
    for chosen in ours.experts[7:].tolist():
        assert len(set(chosen) & set(range(experts))) == routing.top_k


@pytest.mark.parametrize(
    ("counts", "height"),
    [([0, 1, 0, 0, 1], 16), ([17, 1, 1, 17], 16), ([0, 0, 64, 0], 16), ([65, 0, 3], 64), ([900, 129, 0, 128], 128)],
)
def test_each_pair_lies_in_one_tile_of_its_expert_and_no_other_expert_is_read(counts, height):
    experts = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))[torch.randperm(sum(counts))]
    tiled = kernels.sort_pairs(Assignment(experts[:, None].to(DEVICE), None), len(counts))
    assert tiled.tile_pairs.shape[1] == height
    assert (tiled.tile_experts >= 0).sum() == sum(-(-count // height) for count in counts)
    for expert, count in enumerate(counts):
        expected = (experts == expert).nonzero().flatten().tolist() + [-1] * (-count % height)
        assert tiled.tile_pairs[tiled.tile_experts == expert].flatten().tolist() == expected


@pytest.mark.parametrize(("name", "tokens"), [*zip(FORMATS, [100, 1, 2, 30, 3] * 9, strict=False)])
def test_expert_layers(name, tokens):
    router, gated, down = load_experts(kernels, name, Routing(2), 3, 136, 24)
    x = random(tokens + 1, 136)
    x[-1] = torch.nan  # as a graph's padding may be

    def layer(each):
        assignment = each.route(x, router)
        return each.expert_linear(each.expert_swiglu(x, gated, assignment), down, assignment)[:-1]

    assert_close(layer(kernels), layer(reference))


def test_tiles_past_the_first_band_and_weights_past_two_billion_values_are_reached():
    experts, weight = (1 << 31) // (64 * 128) + 1, random(64, 128)
    values = torch.empty(experts * 64, 128, dtype=DTYPE, device=DEVICE)  # a CPU commits only what we touch
    values[-64:] = weight
    chosen = Assignment(torch.zeros(150, 1, device=DEVICE), torch.ones(150, 1, device=DEVICE))
    tiled, x = kernels.sort_pairs(chosen, 10), random(150, 128)
    tiled = replace(tiled, tile_experts=torch.where(tiled.tile_experts == 0, experts - 1, tiled.tile_experts))
    assert_close(kernels.expert_linear(x, storage.Matrix(values, 128, experts=experts), tiled), x @ weight.T)


@pytest.mark.parametrize("name", ["fp8", "int4-zeros"])
def test_a_graph_looks_up_new_tokens_in_a_quantized_embedding(name):
    weight, plain = random_weight(name, 9, 200)
    matrix, token_ids = kernels.embedding(weight), torch.zeros(2, dtype=torch.int32, device=DEVICE)
    with CUDA.stream(CUDA.Stream()):
        CUDA.synchronize()
        (graph := CUDA.CUDAGraph()).capture_begin(CUDA.graph_pool_handle())
        embedded = kernels.embed(matrix, token_ids)
        graph.capture_end()
    token_ids.copy_(torch.tensor([8, 3]))
    graph.replay()
    assert_close(embedded, plain[[8, 3]])


@pytest.mark.parametrize("name", ["linear", "swiglu", "route", "expert_swiglu", "expert_linear"])
def test_the_check_names_a_product_that_is_slightly_wrong(name, monkeypatch):
    check, right, weight = ProductCheck(reference), getattr(TritonKernels, name), random_weight("int8", 16, 16)[0]
    check.matrix([weight]), check.gated_matrix(weight, weight), load_experts(check, "bfloat16", Routing(1), 2, 16, 16)

    def wrong(*arguments):
        result = right(*arguments)
        getattr(result, "weights", result)[-1] *= 1 + 2 * TOLERANCE[DTYPE]
        return result

    monkeypatch.setattr(TritonKernels, name, wrong)
    assert check.disagreements(kernels, 2) == [name]
