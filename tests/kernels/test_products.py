"""Dense and expert products in every weight format, against plain arithmetic in float32."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from slackwater.kernels.cpu import amx, selection
from slackwater.kernels.cpu.backend import CpuKernels
from slackwater.kernels.cpu.matrix import Choice
from slackwater.kernels.cpu.onednn import OneDnnMatrix
from slackwater.kernels.cpu.simd import HAS_BF16, HAS_VNNI
from slackwater.kernels.cpu.tile import Microkernel
from slackwater.kernels.interface import Routing
from slackwater.kernels.reference import ReferenceKernels
from tests.kernels.weights import FORMATS, random_weight

DOTS = frozenset([Microkernel.BFLOAT16_DOT] * HAS_BF16 + [Microkernel.INT8_DOT] * HAS_VNNI)
ROUTINGS = [Routing(3), Routing(2, renormalize=False), Routing(4, "sigmoid", scale=2.5, groups=4, top_groups=2)]
reference = ReferenceKernels("cpu", torch.float32)


def rounding_kernels(on_amx):
    if not (amx.usable() if on_amx else DOTS):
        pytest.skip("this CPU lacks the instructions")
    return CpuKernels(2, lambda *_: Choice(DOTS, amx=on_amx))


@pytest.fixture(params=["reference", "cpu", "cpu with dot products", "cpu with AMX"])
def device(request):
    """Kernels, what makes a tensor their array, and how far a row of their results may be off."""
    torch.manual_seed(0)
    if request.param == "reference":
        return reference, torch.clone, 1e-5
    if request.param == "cpu":
        return CpuKernels(2), torch.Tensor.numpy, 1e-5
    return rounding_kernels(request.param == "cpu with AMX"), torch.Tensor.numpy, 3e-2


def assert_close(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert ((torch.as_tensor(actual) - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


@pytest.mark.parametrize("name", FORMATS)
def test_dense_products_and_embeddings(device, name):
    kernels, array, tolerance = device
    for outputs, inputs in [(77, 200), (40, 1152)]:
        (gate, plain_gate), (up, plain_up) = (random_weight(name, outputs, inputs) for _ in range(2))
        stacked, gated = kernels.matrix([gate, up]), kernels.gated_matrix(gate, up)
        for rows in [*range(1, 18), 32, 33, 131]:
            x = torch.randn(rows, inputs)
            assert_close(kernels.linear(array(x), stacked), x @ torch.cat([plain_gate, plain_up]).T, tolerance)
            assert_close(kernels.swiglu(array(x), gated), F.silu(x @ plain_gate.T) * (x @ plain_up.T), tolerance)
        ids = np.random.default_rng(0).permutation(outputs)
        assert_close(kernels.embed(kernels.embedding(up), ids), plain_up[ids], 1e-6)


def expert_layer(kernels, name, routing, experts=16, hidden=128, width=72):
    """The layer as a function of an array, and as a function of a tensor that runs every expert on every token."""
    shapes = [(width, hidden), (width, hidden), (hidden, width)]
    (gates, plain_gates), (ups, plain_ups), (downs, plain_downs) = (
        zip(*(random_weight(name, *shape) for _ in range(experts)), strict=True) for shape in shapes
    )
    chooser = torch.randn(experts, hidden) * hidden**-0.5, torch.randn(experts) / 4 * (routing.groups > 1), routing
    router, gated, down = (
        kernels.router(*chooser),
        kernels.gated_expert_matrices(gates, ups),
        kernels.expert_matrices(downs),
    )

    def ours(x):
        assignment = kernels.route(x, router)
        return kernels.expert_linear(kernels.expert_swiglu(x, gated, assignment), down, assignment)

    def plain(x):
        assignment = reference.route(x, reference.router(*chooser))
        shares = torch.zeros(len(x), experts).scatter(1, assignment.experts, assignment.weights)
        inner = F.silu(x @ torch.stack(plain_gates).mT) * (x @ torch.stack(plain_ups).mT)
        return torch.einsum("te,eth->th", shares, inner @ torch.stack(plain_downs).mT)

    return ours, plain


@pytest.mark.parametrize(("name", "routing"), [*zip(FORMATS, ROUTINGS * 3, strict=False)])
def test_expert_layers(device, name, routing):
    kernels, array, tolerance = device
    ours, plain = expert_layer(kernels, name, routing)
    for tokens in (1, 3, 200):
        x = torch.randn(tokens, 128)
        assert_close(ours(array(x)), plain(x), tolerance)


@pytest.mark.parametrize("on_amx", [False, True])
@pytest.mark.parametrize("name", ["bfloat16", "int8", "int4"])
def test_on_a_cpu_a_tokens_neighbours_change_no_bit_of_its_result(name, on_amx):
    torch.manual_seed(0)
    layer, _ = expert_layer(rounding_kernels(on_amx), name, ROUTINGS[0])
    x = torch.randn(150, 128).numpy()
    x[3] = np.nan
    np.testing.assert_array_equal(layer(x)[[0, 149]], np.concatenate([layer(x[:1]), layer(x[149:])]))


@pytest.mark.skipif(not (HAS_BF16 and HAS_VNNI), reason="oneDNN is not tried on this CPU")
@pytest.mark.parametrize("name", ["bfloat16", "int8"])
def test_onednn_products(name):
    torch.manual_seed(0)
    (gate, plain_gate), (up, plain_up) = (random_weight(name, 77, 200) for _ in range(2))
    x = torch.randn(9, 200) * torch.logspace(-1, 1, 9)[:, None]
    assert_close(OneDnnMatrix([gate, up])(x.numpy()), x @ torch.cat([plain_gate, plain_up]).T, 3e-2)
    assert_close(OneDnnMatrix([gate, up], gated=True)(x.numpy()), F.silu(x @ plain_gate.T) * (x @ plain_up.T), 3e-2)


@pytest.mark.skipif(not HAS_BF16, reason="there is nothing to choose on this CPU")
@pytest.mark.parametrize(
    ("seconds", "rounds", "onednn"),
    [([2, 1, 1.5], True, False), ([1, 0.95, 0.9], False, False), ([4, 3, 1], True, True)],
    ids=["ours wins", "within the noise", "oneDNN wins"],
)
def test_the_fastest_product_is_the_one_that_is_used(monkeypatch, seconds, rounds, onednn):
    measure = selection._time_s
    monkeypatch.setattr(amx, "usable", lambda: False)
    monkeypatch.setattr(selection, "_time_s", lambda products: all(measure(products)) and seconds)
    weight, plain = random_weight("bfloat16", 64, 128)
    kernels, x = CpuKernels(1, selection.fastest.__wrapped__), torch.randn(3, 128)
    matrix = kernels.matrix([weight])
    assert isinstance(matrix.multiply, OneDnnMatrix) == onednn
    assert np.allclose(kernels.linear(x.numpy(), matrix), x @ plain.T, atol=1e-5) != rounds


@pytest.mark.skipif(not amx.usable(), reason="this CPU has no AMX")
@pytest.mark.parametrize(
    ("seconds", "on_amx"), [([4, 3, 1, 1], True), ([4, 1, 0.95, 1], False), ([1, 2, 0.5, 1], True)]
)
def test_amx_is_used_where_it_is_clearly_the_fastest(monkeypatch, seconds, on_amx):
    monkeypatch.setattr(selection, "_time_s", lambda _: seconds)
    assert selection.fastest.__wrapped__("int8", 1) == Choice(frozenset([Microkernel.INT8_DOT]), amx=on_amx)
