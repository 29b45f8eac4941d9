"""How an engine starts with the GPU's fast paths and with an FP8 KV cache."""

from pathlib import Path

import pytest
import torch

from slackwater.core.config import load_settings
from slackwater.core.errors import StartupError
from slackwater.engine.config import EngineConfig
from slackwater.engine.execution.gpu import graphs
from slackwater.engine.execution.loading import load_runner
from slackwater.kernels.gpu import attention_launch, attention_plan, backend, check
from slackwater.kernels.gpu.hardware import FastPath, Hardware
from tests.engine.execution.test_gpu import start  # noqa: F401
from tests.engine.harness import Rig, request
from tests.engine.tiny import TINY
from tests.kernels.hardware import H100
from tests.support.cuda import ON_GPU

# ruff: noqa: F811
slow = pytest.mark.slow
on_a_simulated_gpu = pytest.mark.skipif(ON_GPU, reason="It makes the kernels take the device for an H100.")


@pytest.fixture
def h100(monkeypatch):
    """Also gives the tiny model layers in shapes that cuBLAS takes."""
    family, dtype, options = TINY["qwen3-yarn"]
    monkeypatch.setitem(TINY, "qwen3-yarn", (family, dtype, options | {"hidden_size": 32, "intermediate_size": 48}))
    monkeypatch.setattr(Hardware, "of", lambda device: H100)


def logprobs(runner):
    rig = Rig(runner, blocks=runner.blocks, largest=48)
    rig.post(request(0, [5, 9, 2, 7, 1], 2, logprobs=0))
    rig.drain()
    return [each.logprob for each in rig.samples[0]]


@slow
@pytest.mark.parametrize("model", ["qwen3-yarn", "deepseek-v3"])
def test_an_fp8_cache_has_more_blocks_and_graphs_generate_from_it_what_the_reference_does(start, model):
    fast, plain = (start(model, buckets=[2], kv_cache_dtype="fp8", gpu_kernels=k) for k in ("graphs", "reference"))
    wider = start(model, gpu_kernels="reference")
    assert fast.graphs is not None and fast.blocks // wider.blocks == wider.kernels.kv_dtype.itemsize
    assert fast.block_format == plain.block_format != wider.block_format
    assert logprobs(fast) == pytest.approx(logprobs(plain), abs=5e-2 if ON_GPU else 1e-3)


@slow
@on_a_simulated_gpu
def test_fp8_products_pass_their_check_in_graphs_and_stale_inputs_still_fail_it(start, h100, monkeypatch, caplog):
    runner = start(buckets=[4], quantize="fp8")
    assert runner.graphs is not None and runner.kernels.fast_paths == set(FastPath) and not caplog.text
    assert logprobs(runner) == pytest.approx(logprobs(start(quantize="fp8", gpu_kernels="reference")), abs=0.3)
    load = graphs.Graphs._load
    monkeypatch.setattr(graphs.Graphs, "_load", lambda self, staged: self._owner or load(self, staged))
    assert start(buckets=[2], quantize="fp8").graphs is None


@slow
@on_a_simulated_gpu
def test_each_fast_path_that_fails_is_left_out_and_the_graphs_stay(start, h100, monkeypatch, caplog):
    launch = backend.launch

    def out_of_resources(kernel, *arguments, **constants):
        assert constants.get("LANES") != 256, "out of shared memory"
        launch(kernel, *arguments, **constants)

    monkeypatch.setattr(backend, "launch", out_of_resources)
    monkeypatch.setattr(torch, "_scaled_mm", None)
    monkeypatch.setattr(attention_launch, "from_cache", lambda stored, dtype: stored * 1.1)
    monkeypatch.setattr(attention_plan, "_LEAST_FUSED", 64)
    monkeypatch.setattr(attention_plan, "_FUSED_MULTIPLE", 64)
    for module in (backend, check):
        monkeypatch.setattr(module, "WIDE_FROM_TOKENS", 60)
    runner = start(buckets=[2], quantize="fp8", max_step_tokens=64)
    assert runner.graphs is not None and runner.kernels.fast_paths == set()
    assert [message.partition(" for ")[0] for message in caplog.messages] == [path.value for path in FastPath]


@slow
def test_a_model_with_a_sliding_window_keeps_to_the_paged_kernel(start):
    assert FastPath.FUSED_PREFILL not in start("mistral-window", gpu_kernels="triton").kernels.fast_paths


@pytest.mark.parametrize(
    ("flags", "reason"), [({"device": "cpu"}, "a GPU"), ({"attach": ["m=http://127.0.0.1:1"]}, "Slackwater's own")]
)
def test_an_fp8_cache_is_refused_by_name_where_nothing_could_use_it(flags, reason):
    with pytest.raises(StartupError, match=f"--kv-cache-dtype fp8 needs {reason}"):
        load_settings(flags | {"kv_cache_dtype": "fp8"}, {})


def test_an_engine_that_finds_only_a_cpu_refuses_an_fp8_cache_before_it_reads_the_checkpoint():
    with pytest.raises(StartupError, match="--kv-cache-dtype fp8 needs a GPU"):
        load_runner(EngineConfig(None, Path(), device="cpu", kv_cache_dtype="fp8"))
