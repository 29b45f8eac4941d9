"""The GPU's runner, graphs and sampling: on a GPU if there is one, and otherwise over `tests.support.cuda`."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from slackwater.core.models import Controls, Device
from slackwater.core.requests import Tier
from slackwater.engine.config import EngineConfig
from slackwater.engine.execution.executor import run_to_end
from slackwater.engine.execution.forward_pass import ForwardPass
from slackwater.engine.execution.gpu import executor, graphs
from slackwater.engine.execution.gpu.loading import start_runner
from slackwater.engine.execution.gpu.model_runner import GpuModelRunner
from slackwater.engine.models.checkpoint import fetch
from slackwater.engine.models.loader import WeightLoader
from slackwater.engine.scheduling.output import PLACEHOLDER
from slackwater.engine.scheduling.policy import StepKind
from slackwater.kernels.gpu import backend, sampling_launch
from slackwater.kernels.gpu.backend import TritonKernels
from slackwater.kernels.reference import ReferenceKernels
from tests.engine.harness import Rig, request
from tests.engine.test_prompt_logprobs import assert_scored_as_transformers_does
from tests.engine.tiny import TINY, save_tiny
from tests.support.cuda import CUDA, DEVICE, ON_GPU, CudaOnCpu, spare_the_interpreter

SMALL = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "_GRAPH_BYTES", 1)
    if not ON_GPU:
        spare_the_interpreter(monkeypatch.setattr)

    def start(model="qwen3-yarn", cuda=CUDA, buckets=(2, 4), vision_encoder=None, quantize=None, **settings):
        family, _, options = TINY[model]
        options = options | SMALL
        if "kv_lora_rank" in options:  # transformers gives every head of latent attention its own key.
            options["num_key_value_heads"] = options["num_attention_heads"]
        checkpoint = fetch(save_tiny(tmp_path, family, torch.float16, options), device="cuda", quantize=quantize)
        reference = ReferenceKernels(DEVICE, torch.float16 if ON_GPU else torch.float32)
        config = replace(EngineConfig(checkpoint, Path(), kv_cache_mb=1, max_step_tokens=2), **settings)
        weights = WeightLoader(checkpoint.folder)
        return start_runner(config, weights, reference, Device("cuda"), cuda, buckets, vision_encoder)

    return start


@pytest.mark.parametrize("model", ["qwen3-yarn", "mistral-window", pytest.param("deepseek-v3", marks=pytest.mark.slow)])
def test_a_tiny_model_generates_what_transformers_does(start, tmp_path, model):
    """Eager prefill, padded graphs of decodes and prefill together, and a sync arrival between two graphs."""
    runner = start(model)
    assert runner.graphs is not None
    rig, tokens = Rig(runner, blocks=runner.blocks, largest=48), np.random.default_rng(0).integers(0, 203, 60).tolist()
    requests = [
        request(0, tokens[:45], 5, logprobs=0),
        request(1, tokens[:32] + tokens[50:52], 3, logprobs=0),
        request(2, tokens[57:], 2, Tier.SYNC, logprobs=0),
    ]
    rig.post(Controls(slack=0), *requests[:2])
    rig.step(2)
    rig.post(requests[2], after_polls=1)
    rig.step()
    assert rig.scheduler.suspended is not None
    rig.drain()
    assert rig.finished[1].cached_tokens == 32 and rig.shared_state.busy_s > 0

    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    for one in requests:
        prompt = one.prompt_token_ids
        with torch.inference_mode():
            logits = theirs(torch.tensor([prompt + rig.tokens[one.id][:-1]])).logits
        expected = logits[0, len(prompt) - 1 :].log_softmax(1)
        chosen = expected[range(len(expected)), rig.tokens[one.id]]
        tolerance = 5e-2 if ON_GPU else 1e-3
        np.testing.assert_allclose(chosen, expected.max(1).values, atol=tolerance)
        np.testing.assert_allclose([each.logprob for each in rig.samples[one.id]], chosen, atol=tolerance)


def test_a_quantized_mixture_of_experts_generates_in_padded_graphs_what_the_reference_does(start, monkeypatch):
    family, dtype, options = TINY["glm4-moe"]  # a dense layer, and one with routed and shared experts
    few = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2, "vocab_size": 60}
    monkeypatch.setitem(TINY, "few experts", (family, dtype, options | few))
    fast, plain = (start("few experts", buckets=[4], quantize="int8", gpu_kernels=k) for k in ("graphs", "reference"))
    assert fast.graphs is not None
    samples = []
    for runner in (fast, plain):
        rig = Rig(runner, blocks=runner.blocks, largest=48)
        rig.post(request(0, [5, 9, 2], 2, logprobs=0))
        rig.drain()
        samples.append([each.logprob for each in rig.samples[0]])
    assert len(samples[0]) == 2 and samples[0] == pytest.approx(samples[1], abs=5e-2 if ON_GPU else 1e-3)


def test_sampled_tokens_feed_the_next_step_on_the_device_through_penalties_and_a_stop(start):
    def generate(runner, stop_token_ids=frozenset()):
        rig = Rig(runner, blocks=runner.blocks, largest=48)
        requests = [request(0, [5, 9], 4, frequency_penalty=2, repetition_penalty=1.5), request(1, [7], 4, Tier.SYNC)]
        requests[1].stop_token_ids = stop_token_ids
        rig.post(Controls(slack=1), *requests)
        rig.drain()
        return rig.tokens

    expected, runner = generate(start(gpu_kernels="reference")), start(buckets=[2])
    prepare, with_placeholders = runner.prepare_step, []

    def recording(output, states):
        with_placeholders.append(sum(chunk.token_ids[-1] == PLACEHOLDER for chunk in output.chunks))
        return prepare(output, states)

    runner.prepare_step = recording
    stop = expected[1][1]
    assert generate(runner, frozenset([stop])) == {0: expected[0], 1: expected[1][: expected[1].index(stop) + 1]}
    assert with_placeholders[1] == 2


def test_a_kernel_that_disagrees_or_cannot_run_falls_back_to_the_reference(start, monkeypatch, caplog):
    monkeypatch.setattr(TritonKernels, "swiglu", lambda self, x, matrix: x.new_zeros(len(x), matrix.outputs // 2))
    assert type(start().kernels) is ReferenceKernels
    assert "DISAGREE with the reference on this GPU (swiglu)" in caplog.text
    monkeypatch.setattr(TritonKernels, "linear", lambda self, x, matrix: x.new_zeros(len(x), matrix.outputs))
    monkeypatch.setattr(TritonKernels, "swiglu", ReferenceKernels.swiglu)
    assert type(start(quantize="fp8").kernels) is ReferenceKernels
    assert "DISAGREE with the reference on this GPU (linear)" in caplog.text
    monkeypatch.setattr(backend, "launch", None)
    assert not isinstance(start(), GpuModelRunner)
    assert "CANNOT RUN" in caplog.text


def test_sampling_kernels_that_disagree_fall_back_to_plain_torch_alone(start, monkeypatch, caplog):
    monkeypatch.setattr(sampling_launch.TritonSampling, "draw", lambda *_: None)
    assert type(start(gpu_kernels="triton").sampler.kernels) is sampling_launch.TorchSampling
    assert "that sample" in caplog.text and "DISAGREE" in caplog.text


def test_graphs_that_read_stale_inputs_are_not_used(start, monkeypatch, caplog):
    load = graphs.Graphs._load

    def load_once(self, staged):
        if self._owner is None:
            load(self, staged)
        self._owner = staged

    monkeypatch.setattr(graphs.Graphs, "_load", load_once)
    runner = start(buckets=[2])
    assert isinstance(runner, GpuModelRunner) and runner.graphs is None
    assert "graphs" in caplog.text and "DISAGREE" in caplog.text


def test_the_cache_gets_the_memory_that_the_largest_step_leaves(start):
    def cache_bytes(peak_bytes):
        runner = start(cuda=CudaOnCpu(10 << 20, peak_bytes), kv_cache_mb=None, gpu_kernels="reference")
        return sum(cache.nbytes for cache in runner.kv_caches) / 2**20

    assert [cache_bytes(0), cache_bytes(2 << 20)] == pytest.approx([9, 5], abs=0.05)


def test_the_vision_encoders_peak_is_kept_out_of_the_cache(start):
    cuda, peaks = CudaOnCpu(10 << 20), [0]
    cuda.max_memory_allocated = lambda: max(peaks)
    encoder = SimpleNamespace(dummy_tile=lambda: None, segments=lambda _: [lambda: peaks.append(2 << 20)])
    runner = start(cuda=cuda, vision_encoder=encoder, kv_cache_mb=None, gpu_kernels="reference")
    assert sum(cache.nbytes for cache in runner.kv_caches) / 2**20 == pytest.approx(5, abs=0.05)


def test_the_host_stays_only_a_few_segments_ahead_of_a_queued_step():
    in_flight = []
    forward = ForwardPass([lambda: in_flight.append(len(cuda_executor._stream._in_flight))] * 20, lambda: None)
    cuda_executor = executor.CudaExecutor(SimpleNamespace(prepare_step=lambda *_: forward), CUDA)
    run_to_end(cuda_executor.submit(SimpleNamespace(kind=StepKind.QUEUED, chunks=[None] * 512)))
    assert max(in_flight) == executor.MAX_IN_FLIGHT - 1

    for sequences, most in ((16, executor.MAX_IN_FLIGHT), (512, 7)):  # 4 ms of the host's work is a third of 12.
        cuda_executor._stream.last_step_s, in_flight[:] = 0.012, []
        run_to_end(cuda_executor.submit(SimpleNamespace(kind=StepKind.QUEUED, chunks=[None] * sequences)))
        assert max(in_flight) == in_flight[-1] == most - 1


def test_prompts_are_scored_eagerly_and_in_graphs_beside_a_live_stream(start, tmp_path):
    runner = start(buckets=[4])
    rig = Rig(runner, blocks=runner.blocks, largest=48)
    rig.scheduler.cost_model.max_scored = 9
    requests = [request(0, [5, 9], 4, Tier.SYNC), request(1, range(20, 42), 2, prompt_logprobs=2)]
    rig.post(Controls(slack=0.06), *requests)
    prepare, shapes = runner.prepare_step, []
    runner.prepare_step = lambda output, states: shapes.append(output.shape) or prepare(output, states)
    rig.drain()
    assert {(shape.tokens <= 4, shape.sampled) for shape in shapes if shape.scored} >= {(True, 1), (False, 0)}
    assert_scored_as_transformers_does(rig, requests, tmp_path, 5e-2 if ON_GPU else 1e-3)
