"""The GPU's runner and graphs on two ranks: with NCCL if there are two GPUs, and otherwise over `tests.support.cuda`.

Rank 1 is this file run as a program.
"""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from slackwater.core.models import Controls, Device
from slackwater.core.requests import Tier
from slackwater.engine.config import EngineConfig, ParallelConfig
from slackwater.engine.execution.devices import open_device
from slackwater.engine.execution.distributed.follower import follow
from slackwater.engine.execution.distributed.joining import join
from slackwater.engine.execution.gpu import graphs
from slackwater.engine.execution.gpu.loading import start_runner
from slackwater.engine.execution.gpu.model_runner import GpuModelRunner
from slackwater.engine.models.checkpoint import fetch
from slackwater.engine.models.loader import WeightLoader
from slackwater.kernels.gpu.backend import TritonKernels
from slackwater.kernels.reference import ReferenceKernels
from tests.engine.harness import Rig, request
from tests.engine.tiny import TINY, save_tiny
from tests.support.cuda import CUDA, DEVICE, ON_GPU, CapturableGroup, spare_the_interpreter

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL needs a GPU a rank")]

FEW = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "vocab_size": 61}
FEW |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}


def load(folder, rank, patch=setattr):
    patch(graphs, "_GRAPH_BYTES", 1)
    if not ON_GPU:
        spare_the_interpreter(patch)
    config = EngineConfig(fetch(str(folder), device="cuda"), folder, kv_cache_mb=1, max_step_tokens=2)
    reference = ReferenceKernels(DEVICE, torch.float16 if ON_GPU else torch.float32)
    device = open_device(f"auto:{rank}")
    ranks = join(config, ParallelConfig(2, rank, True, folder / "ranks"), device, reference.dtype, None)
    if not ON_GPU:
        ranks._collectives._group = CapturableGroup(ranks.host)
    runner = start_runner(config, WeightLoader(folder), reference, Device("cuda"), CUDA, [4], ranks=ranks)
    ranks.leading = rank == 0
    return runner


@contextmanager
def two_ranks(folder, monkeypatch, fault=""):
    family, _, options = TINY["glm4-moe"]
    save_tiny(folder, family, torch.float16, options | FEW)
    with subprocess.Popen([sys.executable, "-m", "tests.engine.execution.test_gpu_ranks", folder, fault]) as other:
        try:
            yield load(folder, 0, monkeypatch.setattr)
        finally:
            other.kill()
            if ON_GPU:
                torch.distributed.distributed_c10d._abort_process_group()


def assert_generates_what_transformers_does(runner, folder):
    rig = Rig(runner, blocks=runner.blocks, largest=48)
    requests = [request(0, range(9), 3, logprobs=0), request(1, [5, 9, 2], 2, Tier.SYNC, logprobs=0)]
    rig.post(Controls(slack=0), requests[0])
    rig.step()
    rig.post(requests[1], after_polls=1)
    rig.step()
    assert rig.scheduler.suspended is not None
    rig.drain()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for one in requests:
        with torch.inference_mode():
            logits = theirs(torch.tensor([one.prompt_token_ids + rig.tokens[one.id][:-1]])).logits
        best = logits[0, len(one.prompt_token_ids) - 1 :].log_softmax(1).max(1).values
        np.testing.assert_allclose([each.logprob for each in rig.samples[one.id]], best, atol=5e-2 if ON_GPU else 1e-3)


def test_graphs_hold_the_collectives_and_each_rank_its_own_experts(tmp_path, monkeypatch):
    with two_ranks(tmp_path, monkeypatch) as runner:
        assert runner.graphs is not None
        assert_generates_what_transformers_does(runner, tmp_path)


@pytest.mark.parametrize("fault", ["kernel", "capture"])
def test_what_fails_on_one_rank_is_given_up_on_both(tmp_path, monkeypatch, fault):
    with two_ranks(tmp_path, monkeypatch, fault) as runner:
        assert runner.graphs is None if fault == "capture" else not isinstance(runner, GpuModelRunner)
        assert_generates_what_transformers_does(runner, tmp_path)


if __name__ == "__main__":
    if sys.argv[2] == "kernel":
        TritonKernels.swiglu = lambda self, x, matrix: x.new_zeros(len(x), matrix.outputs // 2)
    if sys.argv[2] == "capture":
        graphs.Graphs._segments_per_graph = None
    follow(load(Path(sys.argv[1]), 1))
