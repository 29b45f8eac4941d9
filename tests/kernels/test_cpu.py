import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from slackwater.core.models import BLOCK_TOKENS
from slackwater.kernels.cpu.backend import CpuKernels
from slackwater.kernels.cpu.simd import LANES
from slackwater.kernels.interface import Heads, Layout
from slackwater.kernels.reference import ReferenceKernels

reference = ReferenceKernels("cpu", torch.float32)


@pytest.fixture
def cpu():
    torch.manual_seed(0)
    return CpuKernels(threads=2)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected.numpy(), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("outputs", "inputs"), [(64, 48), (77, 5), (1, 3000)])
def test_linear_swiglu_and_embed_match_the_reference(cpu, dtype, outputs, inputs):
    gate, up = (torch.randn(2, outputs, inputs) * inputs**-0.5).to(dtype)
    bias = torch.randn(outputs)
    for rows in [*range(1, 14), 25, 131]:
        x = torch.randn(rows, inputs) * 3
        assert_close(
            cpu.linear(x.numpy(), cpu.matrix([up], [bias])), reference.linear(x, reference.matrix([up], [bias]))
        )
        expected = reference.swiglu(x, reference.gated_matrix(gate, up))
        assert_close(cpu.swiglu(x.numpy(), cpu.gated_matrix(gate, up)), expected)
    ids = np.arange(outputs)[::-1]
    np.testing.assert_array_equal(cpu.embed(cpu.embedding(up), ids), up.float().numpy()[ids])


def test_swiglu_holds_at_extreme_gates(cpu):
    gate, up = torch.tensor([[-1e4], [-90.0], [0.0], [90.0], [1e4]]), torch.ones(5, 1)
    x = torch.ones(1, 1)
    assert_close(
        cpu.swiglu(x.numpy(), cpu.gated_matrix(gate, up)), reference.swiglu(x, reference.gated_matrix(gate, up))
    )


def test_add_rms_norm_matches_the_reference(cpu):
    x, residual, weight = torch.randn(5, 83), torch.randn(5, 83), torch.randn(83)
    ours = residual.numpy().copy()
    assert_close(
        cpu.add_rms_norm(x.numpy(), ours, weight.numpy(), 0.1), reference.add_rms_norm(x, residual, weight, 0.1)
    )
    assert_close(ours, residual)


@pytest.mark.parametrize("heads", [Heads(9, 3, 64), Heads(4, 4, 24), Heads(14, 1, 128)])
@pytest.mark.parametrize("window", [None, 5, 270])
def test_attention_matches_the_reference_on_ragged_steps_over_shuffled_blocks(cpu, heads, window):
    blocks_each = 600 // BLOCK_TOKENS + 1
    tables = np.random.default_rng(0).permutation(3 * blocks_each).reshape(3, -1)
    caches = cpu.kv_cache(tables.size, heads), reference.kv_cache(tables.size, heads)
    q_weight, k_weight = torch.rand(2, heads.size) * 3
    done = np.zeros(3, np.int64)
    for counts in [(1, 32, 255), (31, 1, 1), (1, 300, 1), (230, 1, 290), (1, 1, 1)]:
        positions = np.concatenate([np.arange(start, start + count) for start, count in zip(done, counts, strict=True)])
        done += counts
        layout = Layout(positions, np.cumsum([0, *counts]), tables)
        angles = torch.randn(len(positions), heads.size // 2).numpy()
        qkv = torch.randn(len(positions), (heads.query + 2 * heads.kv) * heads.size)
        results = []
        for kernels, cache, x in zip((cpu, reference), caches, (qkv.numpy().copy(), qkv), strict=True):
            step = kernels.attention_metadata(layout, np.cos(angles), np.sin(angles))
            kernels.head_norm(x, heads, kernels.vector(q_weight), kernels.vector(k_weight), 1e-6)
            kernels.rope_store(x, heads, cache, step)
            results.append(kernels.attention(x, heads, cache, step, window))
        assert_close(*results)


@pytest.mark.parametrize("window", [None, 100])
def test_attention_matches_the_reference_when_some_sequences_share_a_prefix(cpu, window):
    heads, lengths = Heads(6, 2, 32), np.array([512, 530, 600, 515, 513, 599] * 8)
    tables = np.arange(len(lengths) * 19).reshape(-1, 19)
    for index, shared_blocks in enumerate([0, 16, 16, 9, 16, 0] * 8):
        tables[index, :shared_blocks] = tables[0, :shared_blocks]
    fill = Layout(np.arange(tables.size * BLOCK_TOKENS), np.array([0, tables.size * 32]), np.arange(tables.size)[None])
    stored, qkv = torch.randn(len(fill.positions), 320), torch.randn(len(lengths), 320)
    results = []
    for kernels, array in ((cpu, torch.Tensor.numpy), (reference, torch.clone)):
        cache, ones = kernels.kv_cache(tables.size, heads), np.ones((len(stored), 16), np.float32)
        kernels.rope_store(array(stored), heads, cache, kernels.attention_metadata(fill, ones, ones * 0))
        step = kernels.attention_metadata(Layout(lengths - 1, np.arange(len(lengths) + 1), tables), ones, ones)
        results.append(kernels.attention(array(qkv), heads, cache, step, window))
    assert_close(*results)


@pytest.mark.skipif(LANES != 16, reason="the other tests already run at this host's only vector width")
def test_the_kernels_also_hold_at_avx2_width(tmp_path):
    avx2 = {
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c",
        "NUMBA_CACHE_DIR": str(tmp_path),
        "NUMBA_OPT": "0",  # The kernels state their own vectors, so optimizing would only triple the time to compile.
    }
    files, chosen = [__file__, Path(__file__).with_name("test_products.py")], "dtype0 or heads1 or (dense and cpu)"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files, "-k", chosen]
    run = subprocess.run(command, env=os.environ | avx2, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
