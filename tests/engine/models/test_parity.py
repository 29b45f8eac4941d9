"""Logits and greedy text against transformers, through the real scheduler, runner and kernels."""

import json
import shutil
from collections import defaultdict

import numpy as np
import pytest
import torch
import transformers

from slackwater.core.errors import StartupError
from slackwater.core.models import Controls, Device
from slackwater.core.requests import Tier
from slackwater.core.settings import FIRST_RUN_MODEL
from slackwater.engine.execution.model_runner import ModelRunner
from slackwater.engine.models.checkpoint import fetch
from slackwater.engine.models.loader import WeightLoader
from slackwater.engine.models.weights import load_model
from slackwater.kernels.cpu.backend import CpuKernels
from slackwater.kernels.reference import ReferenceKernels
from tests.engine.harness import Rig, request
from tests.engine.tiny import TINY, save_tiny

BLOCKS = 8
_TOKENS = np.random.default_rng(0).integers(0, 203, 400).tolist()
PROMPTS = [_TOKENS[:80], _TOKENS[:70] + _TOKENS[100:109], _TOKENS[160:]]
KERNELS = {
    "cpu": lambda: CpuKernels(2),
    "reference": lambda: ReferenceKernels("cpu", torch.float32),
}


class RecordingRunner(ModelRunner):
    """Keeps the logits of every sampled token, by request and position."""

    def __init__(self, checkpoint, kernels):
        model = load_model(checkpoint.config, WeightLoader(checkpoint.folder, checkpoint.decoder_prefix), kernels)
        super().__init__(model, kernels, BLOCKS, Device("cpu"))
        self.seen = defaultdict(dict)

    def forward(self, step):
        def record():
            for index, chunk in enumerate(chunk for chunk in step.chunks if chunk.sampling):
                self.seen[chunk.request_id][chunk.stop] = forward.result()[index].copy()

        forward = super().forward(step)
        forward.segments.append(record)
        return forward


def logits_of(checkpoint, kernels, prompt):
    rig = Rig(RecordingRunner(checkpoint, kernels), blocks=BLOCKS)
    rig.post(request(0, prompt, 1))
    rig.drain()
    return rig.runner.seen[0][len(prompt)]


def assert_parity(name, kernels, prompts, tolerance, same_weights=None):
    """Two queued requests share a prefix and are prefilled in chunks; then a sync one takes every block."""
    checkpoint = fetch(name)
    rig = Rig(RecordingRunner(checkpoint, kernels), blocks=BLOCKS, largest=27)
    requests = [request(0, prompts[0], 12), request(1, prompts[1], 12), request(2, prompts[2], 12, Tier.SYNC)]
    rig.post(Controls(slack=1), *requests[:2])
    while len(rig.tokens[1]) < 4:
        rig.step()
    rig.post(requests[2], after_polls=3)
    rig.drain()
    assert rig.finished[1].cached_tokens == 64
    assert rig.scheduler.computed_tokens.total() > sum(one.max_length for one in requests), "nothing was preempted"

    theirs = transformers.AutoModelForCausalLM.from_pretrained(same_weights or checkpoint.folder, dtype=torch.float32)
    for one in requests:
        prompt = one.prompt_token_ids
        with torch.inference_mode():
            expected = theirs(torch.tensor([prompt + rig.tokens[one.id][:-1]])).logits[0, len(prompt) - 1 :].numpy()
        np.testing.assert_allclose(np.stack(list(rig.runner.seen[one.id].values())), expected, atol=tolerance)
        assert rig.tokens[one.id] == expected.argmax(1).tolist()


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("model", TINY)
def test_each_family_matches_transformers(tmp_path, model, kernels):
    assert_parity(save_tiny(tmp_path, *TINY[model]), KERNELS[kernels](), PROMPTS, 5e-4)


def test_the_real_model_matches_transformers():
    encode = transformers.AutoTokenizer.from_pretrained(FIRST_RUN_MODEL).encode
    tides = encode("The tide turns twice a day, and between ebb and flood the water stands still for a while. " * 4)
    counting = encode(", ".join(map(str, range(100))))[:240]
    prompts = [tides[:72] + encode("\nSailors call this"), tides[:72] + encode("\nThe capital of France"), counting]
    assert_parity(FIRST_RUN_MODEL, CpuKernels(2), prompts, 1e-3)


def test_on_a_cpu_batching_and_chunking_change_no_bit_of_a_sampled_answer(tmp_path):
    checkpoint = fetch(save_tiny(tmp_path, *TINY["mistral-window"]))
    runs = []
    for largest, neighbours in ((200, 0), (13, 2)):
        rig = Rig(RecordingRunner(checkpoint, CpuKernels(2)), blocks=BLOCKS, largest=largest)
        rig.post(*(request(id, range(id, 20), 40) for id in range(1, 1 + neighbours)))
        rig.post(request(0, range(90), 20, temperature=1.0, seed=7))
        rig.drain()
        runs.append(np.stack(list(rig.runner.seen[0].values())))
    np.testing.assert_array_equal(*runs)


def test_a_config_from_before_transformers_5_reads_the_same(tmp_path):
    current = fetch(save_tiny(tmp_path, *TINY["llama-llama3"])).config
    raw = json.loads((tmp_path / "config.json").read_text())
    scaling = raw.pop("rope_parameters")
    raw |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling, "torch_dtype": raw.pop("dtype")}
    (tmp_path / "config.json").write_text(json.dumps(raw))
    assert fetch(str(tmp_path)).config == current


@pytest.mark.parametrize(
    ("change", "sentence"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "architecture GPT2LMHeadModel"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "quantized with mxfp4"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"hidden_size": 5_760_000}, "GB for its weights"),
        ({}, r"no model\*.safetensors"),
    ],
)
def test_a_model_that_cannot_run_is_refused_by_name(tmp_path, change, sentence):
    shutil.copyfile(fetch(FIRST_RUN_MODEL).folder / "config.json", config := tmp_path / "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(StartupError, match=sentence):
        fetch(str(tmp_path), device="cpu")
