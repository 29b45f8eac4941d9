"""Latent attention on each device against the reference. Without a GPU, Triton's interpreter runs its kernels."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from slackwater.core.models import BLOCK_TOKENS
from slackwater.kernels.cpu.backend import CpuKernels
from slackwater.kernels.gpu import check
from slackwater.kernels.gpu.backend import TritonKernels
from slackwater.kernels.interface import LatentHeads, Layout
from slackwater.kernels.reference import ReferenceKernels
from tests.kernels.hardware import H100
from tests.support.cuda import DEVICE, ON_GPU

ODD = LatentHeads(3, 1, 52, 12, 0.2, nope=10, value=7, interleaved=False)
GLM = LatentHeads(20, 1, 576, 64, 1 / 16, nope=192, value=256)
KIMI = LatentHeads(64, 1, 576, 64, 0.14468, nope=128, value=128)
slow = pytest.mark.slow


class Layer:
    """One layer's latent attention, with the same random weights on any kernels."""

    def __init__(self, kernels, heads, blocks):
        torch.manual_seed(0)
        weight = torch.randn(heads.query * (heads.nope + heads.value), heads.rank) * heads.rank**-0.5
        self.kernels, self.heads, self.cache = kernels, heads, kernels.latent_cache(blocks, heads)
        self.norm, self.matrices = kernels.vector(torch.rand(heads.rank) + 0.5), kernels.latent_matrices(weight, heads)

    def __call__(self, tokens, spans, tables):
        """A step. Each span is a range of positions, and `tokens` has the inputs at each, repeating if they run out."""
        positions = np.concatenate([np.arange(*span) for span in spans])
        q, kv, angles = (each[positions % len(each)] for each in tokens)
        layout = Layout(positions, np.cumsum([0, *(stop - start for start, stop in spans)]), tables)
        kernels, step = (
            self.kernels,
            self.kernels.attention_metadata(layout, angles.cos().numpy(), angles.sin().numpy()),
        )
        kernels.latent_store(kernels.vector(kv), self.heads, self.norm, 1e-6, self.cache, step)
        return kernels.to_host(kernels.latent_attention(kernels.vector(q), self.heads, self.matrices, self.cache, step))


def random_tokens(heads, count):
    torch.manual_seed(1)
    widths = heads.query * (heads.nope + heads.rotary), heads.size, heads.rotary // 2
    return [torch.randn(count, width) for width in widths]


@pytest.mark.parametrize("heads", [ODD, pytest.param(GLM, marks=slow)])
def test_the_cpu_matches_the_reference_on_ragged_steps_over_shuffled_blocks(heads):
    tables, tokens = np.random.default_rng(0).permutation(3 * 19).reshape(3, -1), random_tokens(heads, 600)
    ours, theirs = (Layer(each, heads, tables.size) for each in (CpuKernels(2), ReferenceKernels("cpu", torch.float32)))
    done = np.zeros(3, np.int64)
    for counts in [(1, 32, 255), (31, 1, 1), (1, 300, 1), (230, 1, 290), (1, 1, 1)]:
        spans = list(zip(done, done := done + counts, strict=True))
        np.testing.assert_allclose(ours(tokens, spans, tables), theirs(tokens, spans, tables), rtol=1e-4, atol=2e-5)


def test_on_a_cpu_chunks_neighbours_and_threads_change_no_bit():
    tables, tokens = np.arange(2 * 19).reshape(2, -1), random_tokens(ODD, 600)
    whole = Layer(CpuKernels(1), ODD, tables.size)(tokens, [(0, 600)], tables[:1])
    layer, stops = Layer(CpuKernels(2), ODD, tables.size), [1, 250, 261, 511, 512, 513, 599, 600]
    for index, (start, stop) in enumerate(zip([0, *stops], stops, strict=False)):
        chunk = layer(tokens, [(5 * index, 5 * index + 5), (start, stop)], tables)[5:]
        np.testing.assert_array_equal(chunk, whole[start:stop])


@pytest.mark.parametrize("device", ["cpu", pytest.param("triton", marks=slow)])
def test_a_decode_at_the_end_of_262144_tokens_weighs_them_all(device):
    """The first half of the context repeats some blocks and the second half others, so neither can be left out."""
    hardware = None if ON_GPU else H100  # Its larger tiles halve the interpreter's time.
    kernels = CpuKernels(2) if device == "cpu" else TritonKernels(DEVICE, torch.float16, ODD, hardware=hardware)
    table, tokens = np.arange(262_144 // BLOCK_TOKENS)[None], random_tokens(ODD, 128)
    table = table % 2 + table // (table.size // 2) * 2
    table[0, -1], results = 4, []
    for layer in (Layer(each, ODD, 5) for each in (kernels, ReferenceKernels("cpu", torch.float32))):
        layer(tokens, [(0, 128)], np.arange(4)[None])
        results.append(torch.tensor(layer(tokens, [(262_143, 262_144)], table)))
    assert check.error(*results) < 5e-3


@pytest.mark.parametrize(
    ("heads", "spans", "hopper"),
    [
        pytest.param(ODD, ((0, 1), (510, 5), (31, 45)), False, id="odd sizes"),
        pytest.param(ODD, ((520, 33),), False, id="a split tall tile", marks=slow),
        pytest.param(GLM, ((63, 1), (600, 2), (9, 33)), False, id="GLM-4.7-Flash", marks=slow),
        pytest.param(KIMI, ((64, 1), (512, 1), (0, 33)), True, id="Kimi K2", marks=slow),
    ],
)
def test_the_triton_kernels_match_the_reference(heads, spans, hopper):
    kernels = TritonKernels(DEVICE, torch.float16, heads, hardware=H100 if hopper and not ON_GPU else None)
    assert check.disagreements(kernels, heads, (16, 16), [None], spans) == []


@pytest.mark.parametrize("name", ["latent_store", "latent_attention"])
def test_the_check_names_a_kernel_that_pairs_rotary_values_wrongly(name, monkeypatch):
    right = getattr(TritonKernels, name)

    def wrong(self, x, heads, *others):
        return right(self, x, replace(heads, interleaved=True), *others)

    monkeypatch.setattr(TritonKernels, name, wrong)
    assert check.disagreements(TritonKernels(DEVICE, torch.float16, ODD), ODD, (16, 16), [None], [(3, 1)]) == [name]
