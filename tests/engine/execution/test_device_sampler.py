"""The sampler on the device against the one on the host, with the Triton kernels and with plain torch."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from slackwater.engine.execution.gpu import sampler_check
from slackwater.engine.execution.gpu.sampler import DeviceSampler
from slackwater.engine.execution.gpu.token_counts import TokenCounts
from slackwater.engine.execution.sampler import sample
from slackwater.engine.scheduling.output import PLACEHOLDER
from slackwater.kernels.gpu import backend, sampling_launch
from slackwater.kernels.gpu.sampling_launch import TorchSampling, TritonSampling
from tests.engine.harness import sampling_metadata
from tests.support.cuda import DEVICE

RULES = [
    {},
    {"temperature": 1.0},
    {"temperature": 0.3, "top_k": 3, "logprobs": 2},
    {"temperature": 2.0, "top_p": 0.7, "logprobs": 0},
    {"temperature": 1.0, "top_p": 0.0},
    {"temperature": 1.0, "top_k": 10, "top_p": 0.8, "repetition_penalty": 2.0},
    {"temperature": 1.0, "top_k": 999, "presence_penalty": 2.0, "frequency_penalty": 1.0, "logit_bias": {7: 3.0}},
    {"logit_bias": {5: 100.0}, "logprobs": 5},
    {"temperature": 2.0, "min_p": 0.4},
    {"temperature": 1.5, "min_p": 0.1, "top_k": 30, "top_p": 0.9},
    {"temperature": 2.0, "min_p": 1.0},
    {"temperature": 0.01, "top_p": 0.9, "logit_bias": {7: -1e30, 40: -1e30}},
]
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.2, "frequency_penalty": 0.3}


@pytest.fixture(params=[TritonSampling, TorchSampling])
def new_sampler(request):
    def new_sampler(vocab_size, max_rows):
        sampler = DeviceSampler(vocab_size, DEVICE, max_rows)
        sampler.kernels = request.param()
        return sampler

    return new_sampler


def random_logits(rows, vocab_size, seed=0):
    return torch.randn(rows, vocab_size, generator=torch.Generator().manual_seed(seed)) * 2


def on_device(sampler, logits, sequences, bitmasks=None):
    """As the engine calls it, with the newest token of each output on the device alone."""
    last, hidden = [], []
    for each in sequences:
        output = each[1].output_token_ids if each else []
        last.append(output[-1] if output else 1)
        hidden.append((each[0], each[1]._replace(output_token_ids=[*output[:-1], PLACEHOLDER])) if output else each)
    given = logits.to(DEVICE, copy=True)
    sampled = sampler.start(given, torch.tensor(last, dtype=torch.int32, device=DEVICE), hidden, bitmasks or {})
    token_ids = sampled.token_ids.tolist()  # which waits for the device
    torch.testing.assert_close(given.cpu(), logits, rtol=0, atol=0, equal_nan=True)
    assert token_ids == [each.token_id for each in sampled.read()]
    return sampled.read()


def assert_same_as_host(sampler, logits, sequences, bitmasks=None):
    samples = on_device(sampler, logits, sequences, bitmasks)
    for row, (ours, each) in enumerate(zip(samples, sequences, strict=True)):
        assert 0 <= ours.token_id < logits.shape[1]
        if each:
            expected = sample(logits[row].float().numpy(), each[1], (bitmasks or {}).get(row))
            assert (ours.token_id, ours.logprob) == (expected.token_id, pytest.approx(expected.logprob, abs=1e-4)), row
            assert [value for _, value in ours.top] == pytest.approx([value for _, value in expected.top], abs=1e-4)
    return samples


@pytest.mark.parametrize("seeds", [3, pytest.param(40, marks=pytest.mark.slow)])
def test_sampling_on_the_device_chooses_what_the_host_would(new_sampler, monkeypatch, seeds):
    monkeypatch.setattr(sampling_launch, "_BLOCK", 128)
    monkeypatch.setattr(sampling_launch, "_SPANS", 4)
    monkeypatch.setattr(sampling_launch, "_COLUMNS", 16)
    metadata = [sampling_metadata(range(9), [7, 7, 140], seed=seed, **rule) for seed in range(seeds) for rule in RULES]
    logits = random_logits(len(metadata), 150)
    logits[:, [7, 140]] += 4
    logits[1, 4], logits[9, 6] = torch.inf, torch.nan
    masks = [bytes([0b01010101] * 20), bytes([0b10011000] * 19)]
    bitmasks = {row: masks[row % 2] for row in range(0, len(metadata), 5)}
    samples = assert_same_as_host(new_sampler(150, len(metadata)), logits, list(enumerate(metadata)), bitmasks)
    assert [token_id for token_id, _ in samples[7].top] == logits[7].topk(5).indices.tolist()


@pytest.mark.parametrize("rule", [{"top_k": 2}, {"top_p": 0.5}, {"top_k": 40}, {"top_p": 0.999999}])
def test_tokens_that_tie_at_a_threshold_are_all_kept_and_masked_ones_never(new_sampler, rule):
    logits = torch.full((4, 50), -torch.inf, dtype=torch.float16)
    logits[:, [3, 10, 20, 30, 49]] = torch.tensor([0.5, 1.0, 0.5, 0.5, 0.4995], dtype=torch.float16)
    sequences = [(seed, sampling_metadata([0], temperature=1.0, seed=seed, **rule)) for seed in range(4)]
    assert_same_as_host(new_sampler(50, 4), logits, sequences)


@pytest.mark.parametrize("chance", [0.0, 1 - 2**-48])
def test_the_extreme_draws_choose_a_token_that_is_allowed(new_sampler, monkeypatch, chance):
    monkeypatch.setattr("slackwater.engine.execution.gpu.sampler.uniform", lambda _: chance)
    mask = (1 << 70 | 1 << 130).to_bytes(26, "little")
    sequences = [(0, sampling_metadata([0], temperature=1.0))]
    (chosen,) = on_device(new_sampler(203, 1), random_logits(1, 203), sequences, {0: mask})
    assert chosen.token_id == (130 if chance else 70)


@pytest.mark.parametrize("steps", [20, pytest.param(300, marks=pytest.mark.slow)])
def test_counts_follow_sequences_that_repeat_a_position_skip_ahead_lose_their_row_or_reuse_an_id(new_sampler, steps):
    sampler, random = new_sampler(8, 3), np.random.default_rng(0)
    prompts, outputs = {id: [id] for id in range(4)}, {id: [] for id in range(4)}
    for step in range(steps):
        ids = random.permutation(4)[:3].tolist()
        sequences = [(id, sampling_metadata(prompts[id], outputs[id], **PENALTIES)) for id in ids]
        sequences[0] = sequences[0] if step % 3 else None
        assert_same_as_host(sampler, random_logits(3, 8, step) / 4, sequences)
        for id, each in zip(ids, sequences, strict=True):
            if each:
                row, expected = sampler._counts._held[id][0], np.bincount(outputs[id][:-1], minlength=8)
                expected += (expected > 0) | np.isin(range(8), prompts[id])
                assert sampler._counts.table[row].tolist() == expected.tolist()
                outputs[id] += random.integers(0, 8, random.choice([0, 1, 1, 1, 1, 2])).tolist()
            if random.random() < 0.1:
                prompts[id], outputs[id] = random.integers(0, 8, 2).tolist(), []
                assert_same_as_host(sampler, random_logits(1, 8), [(id, sampling_metadata(prompts[id], **PENALTIES))])


def test_a_sequence_that_goes_on_is_counted_from_its_metadata_only_once(monkeypatch):
    rebuilt, counts = [], TokenCounts(8, torch.device(DEVICE), 2)
    monkeypatch.setattr(counts, "_rebuild", lambda stale: rebuilt.extend(one.seed for one in stale.values()))
    assert not counts.table.numel()
    for length in range(1, 6):  # Each step also has a new request, which comes first and needs a row.
        counts.advance([(id, sampling_metadata([0], [1] * length, seed=id)) for id in (length, 0)])
    assert rebuilt == [1, 0, 2, 3, 4, 5]


def test_a_step_that_ran_out_of_memory_can_be_sampled_again(new_sampler, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    sampler, logits = new_sampler(3, 1), torch.tensor([[1.0, 0.9, 0.0]])
    steps = [[(0, sampling_metadata([2], output, presence_penalty=0.5))] for output in ([0], [0, 2])]
    on_device(sampler, logits, steps[0])
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(sampler.kernels, "adjust", out_of_memory)
        on_device(sampler, logits, steps[1])
    assert on_device(sampler, logits, steps[1])[0].token_id == 1


@pytest.mark.slow
@pytest.mark.parametrize("spread", [0.3, 2.0], ids=["flat", "peaked"])
def test_a_large_vocabulary_is_drawn_from_as_on_the_host(new_sampler, spread):
    rules = [{}, {"top_p": 0.9}, {"top_k": 5000}, {"top_k": 20, "top_p": 0.8}]
    sequences = [(row, sampling_metadata([0], temperature=0.8, seed=row, **rule)) for row, rule in enumerate(rules)]
    assert_same_as_host(new_sampler(128_256, 4), (random_logits(4, 128_256) * spread).half(), sequences)


def test_the_start_up_check_launches_every_variant_that_a_request_can(monkeypatch):
    launch, variants = backend.launch, set()

    def record(kernel, grid, *arguments, **constants):
        variants.add((kernel, *((each.dtype, each.data_ptr() % 16) for each in arguments), *constants.items()))
        launch(kernel, grid, *arguments, **constants)

    monkeypatch.setattr(backend, "launch", record)
    assert sampler_check.disagreements(51, DEVICE, torch.float16, 1) == []
    checked, sampler = set(variants), DeviceSampler(51, DEVICE, 1)
    logits, last = random_logits(2, 51).half().to(DEVICE)[1:], torch.zeros(1, dtype=torch.int32, device=DEVICE)
    for rule in RULES:
        sampler.start(logits, last, [(0, sampling_metadata([0], **rule))], {})
    assert variants == checked and len(checked) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "dtype", "vocab_size"),
    [("A100", "float16", 50_257), ("H100", "bfloat16", 128_256), ("H100", "float16", 203)],
)
def test_the_kernels_compile_within_shared_memory(gpu, dtype, vocab_size):
    command = [sys.executable, "-m", "tests.kernels.compiling_sampling", gpu, dtype, str(vocab_size)]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    variants = json.loads(run.stdout)
    assert len(variants) == 3 and all(each["cubin"] and each["shared"] <= 48 << 10 for each in variants.values())
