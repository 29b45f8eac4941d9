"""Several ranks give what one rank gives, through the real scheduler, kernels and collectives."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import PIL.Image
import pytest
import torch

from slackwater.core.errors import StartupError
from slackwater.core.models import Controls, Device
from slackwater.core.requests import GenerateRequest, Image, Tier
from slackwater.engine.config import EngineConfig, ParallelConfig
from slackwater.engine.execution.distributed import group
from slackwater.engine.execution.loading import load_runner
from slackwater.engine.frontend.tokenizer import Tokenizer
from slackwater.engine.inputs import ImageFile, ImageInput
from slackwater.engine.models.checkpoint import fetch
from slackwater.engine.shared_state import SharedDeviceState
from tests.engine import kimi
from tests.engine.harness import Rig, request
from tests.engine.models.test_parity import BLOCKS, PROMPTS
from tests.engine.models.test_quantized import save_in_block_fp8
from tests.engine.ranks import on_ranks, record_logits
from tests.engine.tiny import TINY, save_tiny
from tests.support.services import wait_for

WIDE = {"moe_intermediate_size": 80, "head_dim": 24}
"""Four ranks then cut experts and heads inside the groups of 32 inputs that share a scale."""


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folders = {}

    def checkpoint_of(model, weights=None):
        if (model, block_fp8 := weights == "block fp8") not in folders:
            family, dtype, options = TINY[model]
            folder = tmp_path_factory.mktemp("tiny")
            changes = {key: value for key, value in WIDE.items() if key in options} if block_fp8 else {}
            save_tiny(folder / "plain", family, dtype, options | changes)
            if block_fp8:
                save_in_block_fp8(folder / "plain", folder / "fp8")
            folders[model, block_fp8] = str(folder / ("fp8" if block_fp8 else "plain"))
        return fetch(folders[model, block_fp8], quantize=None if block_fp8 else weights)

    return checkpoint_of


def generate(runner):
    """Two queued requests share a prefix. A sync one arrives inside a step, and takes every block."""
    seen, rig = record_logits(runner), Rig(runner, blocks=BLOCKS, largest=27)
    requests = [request(0, PROMPTS[0], 8), request(1, PROMPTS[1], 8), request(2, PROMPTS[2], 8, Tier.SYNC)]
    rig.post(Controls(slack=1), *requests[:2])
    while len(rig.tokens[1]) < 3:
        rig.step()
    rig.post(requests[2], after_polls=3)
    rig.step()
    assert rig.scheduler.suspended is not None
    rig.drain()
    assert rig.finished[1].cached_tokens == 64
    assert rig.scheduler.computed_tokens.total() > sum(one.max_length for one in requests), "nothing was preempted"
    return rig.tokens, np.stack([logits for id in range(3) for logits in seen[id].values()])


def assert_same_as_one_rank(checkpoint, layouts, run=generate):
    with on_ranks(checkpoint, 1) as (alone,):
        tokens, logits = run(alone)
    for ranks, expert_parallel in layouts:
        with on_ranks(checkpoint, ranks, expert_parallel) as runners:
            actual = run(runners[0])
        np.testing.assert_allclose(actual[1], logits, atol=5e-4, err_msg=f"{ranks} ranks, {expert_parallel=}")
        assert actual[0] == tokens


QUICK = [("llama-linear-bias", None), ("granite-moe", "int8"), ("deepseek-v3", None), ("glm4-moe", "block fp8")]
EVERY = [(model, weights) for model in TINY for weights in (None, "int8", "fp8", "block fp8")]


@pytest.mark.parametrize(
    ("model", "weights"), [pytest.param(*each, marks=[] if each in QUICK else [pytest.mark.slow]) for each in EVERY]
)
def test_two_and_four_ranks_give_one_ranks_logits_and_tokens(tiny, model, weights):
    """Most of these models have two KV heads, so with four ranks each is held twice."""
    checkpoint = tiny(model, weights)
    experts = [False, True] if checkpoint.config.experts else [False]
    assert_same_as_one_rank(checkpoint, [(ranks, whole) for ranks in (2, 4) for whole in experts])


def test_large_activations_go_through_gloos_own_all_reduce(tiny, monkeypatch):
    monkeypatch.setattr(group, "_EXCHANGE_BYTES", 0)
    assert_same_as_one_rank(tiny("llama-linear-bias"), [(4, False)])


def test_kimi_in_int4_with_an_image_that_spans_several_steps(tmp_path):
    kimi.save_tiny_kimi(tmp_path)
    checkpoint, file = fetch(str(tmp_path)), ImageFile(tmp_path / "tide.png", (150, 70), False)
    PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (70, 150, 3), np.uint8)).save(file.path)
    asked = GenerateRequest([{"role": "user", "content": "Which tide?"}], images=(Image("", 0, 4),))
    prompt = Tokenizer(checkpoint).prepare(asked, 999, [ImageInput(file.path.read_bytes(), *file[1:])])

    @torch.inference_mode()
    def run(runner):
        seen, rig = (
            record_logits(runner),
            Rig(runner, largest=13, blocks=BLOCKS, prepare=runner.vision_encoder.preprocess),
        )
        rig.post(replace(request(0, prompt.token_ids, 6), images=(file,), tiles=prompt.tiles))
        wait_for(lambda: rig.step() or rig.finished)
        return rig.tokens, np.stack(list(seen[0].values()))

    assert_same_as_one_rank(checkpoint, [(2, True), (4, False)], run)


def count_segments(runner, monkeypatch):
    """How many of each step's segments the rank has run."""
    counts, bind = [], runner.ranks.bind

    def counting(*arguments):
        def counted(segment):
            counts[step] += 1
            segment()

        step = len(counts)
        counts.append(0)
        return [lambda segment=segment: counted(segment) for segment in bind(*arguments)]

    monkeypatch.setattr(runner.ranks, "bind", counting)
    return counts


@pytest.mark.parametrize("arrives_after", [1, 4, 7])
def test_every_rank_stops_a_queued_step_at_the_same_segment_and_goes_on_from_it(tiny, monkeypatch, arrives_after):
    with on_ranks(tiny("llama-linear-bias"), 2) as runners:
        counts, rig = [count_segments(runner, monkeypatch) for runner in runners], Rig(runners[0], blocks=BLOCKS)
        rig.post(Controls(slack=0), request(0, range(20), 1))
        rig.post(request(1, range(5), 1, Tier.SYNC), after_polls=arrives_after)
        while not rig.finished:
            rig.step()
        runners[0].ranks.free_bytes(runners[0].device)  # It returns once the other rank has caught up.
        assert list(rig.finished) == [1] and counts == [[arrives_after, 8]] * 2
        rig.drain()
        runners[0].ranks.free_bytes(runners[0].device)
        assert counts == [[8, 8]] * 2


@pytest.mark.parametrize("tier", [Tier.SYNC, Tier.BATCH])
@pytest.mark.parametrize(("rank", "operation"), [(0, "swiglu"), (1, "embed"), (3, "attention"), (2, "take")])
def test_when_one_rank_runs_out_of_memory_all_try_a_smaller_step(tiny, monkeypatch, caplog, rank, operation, tier):
    def answer(runner):
        rig = Rig(runner, blocks=BLOCKS)
        rig.post(request(0, PROMPTS[0][:60], 4, tier))
        rig.drain()
        return rig.tokens[0]

    with on_ranks(tiny("llama-linear-bias"), 4) as runners:
        expected, real = answer(runners[0]), getattr(runners[rank].kernels, operation)

        def short_of_memory(*arguments):
            if max(len(each) for each in arguments if isinstance(each, np.ndarray)) > 10:
                raise torch.OutOfMemoryError
            return real(*arguments)

        monkeypatch.setattr(runners[rank].kernels, operation, short_of_memory)
        assert answer(runners[0]) == expected and len(expected) == 4
    assert "had no memory for a step of 60 tokens" in caplog.text


@pytest.mark.parametrize("model", ["llama-linear-bias", "deepseek-v3"])
def test_kv_blocks_move_between_replicas_with_different_numbers_of_ranks(tiny, model):
    def answer(runner, blocks=None):
        """With `blocks`, the cache holds another prompt's values under this prompt's hashes, until they are written."""
        rig = Rig(runner, blocks=BLOCKS)
        rig.post(request(0, PROMPTS[0], 1))
        rig.drain()
        if blocks is not None:
            runner.write_blocks([0, 1], blocks)
        rig.post(request(1, PROMPTS[0], 4, logprobs=0))
        rig.drain()
        assert rig.finished[1].cached_tokens == 64
        return [each.logprob for each in rig.samples[1]]

    with on_ranks(tiny(model), 1) as (one,), on_ranks(tiny(model), 4) as (four, *_):
        expected = answer(one)
        assert answer(four) == pytest.approx(expected, abs=1e-4)
        blocks = one.read_blocks([0, 1])
        torch.testing.assert_close(four.read_blocks([0, 1]), blocks, atol=1e-4, rtol=1e-4)
        for runner in (one, four):
            assert answer(runner, blocks.flip(1)) != pytest.approx(expected, abs=1e-2)
            assert answer(runner, blocks) == pytest.approx(expected, abs=1e-4)


def test_the_ranks_take_the_smallest_cache_that_any_has_room_for(tiny):
    def load(config):
        return load_runner(replace(config, kv_cache_mb=2 - config.parallel.rank))

    with on_ranks(tiny("llama-linear-bias"), 2, load=load) as runners:
        block_bytes = runners[0].model.config.block_bytes(4)
        assert [runner.blocks for runner in runners] == [(1 << 20) // block_bytes] * 2


def test_ranks_that_were_given_different_weights_refuse_each_other(tiny, tmp_path):
    def load(rank):
        place = ParallelConfig(2, rank, False, tmp_path / "ranks")
        checkpoint = tiny("granite-moe", "int8" if rank else None)
        with pytest.raises(StartupError, match=r"Rank 1 has the weights .* same model, release and flags"):
            load_runner(EngineConfig(checkpoint, tmp_path, "cpu", parallel=place))

    tiny("granite-moe")
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(load, range(2)))


@pytest.mark.slow
def test_the_heartbeat_brings_rank_0_each_devices_load_and_names_the_rank_that_stops(tiny):
    reported, lost, frozen = [], {}, threading.Event()

    def load(config):
        def measure_load(device, busy_s):
            if rank == 2 and frozen.is_set():
                threading.Event().wait()
            return [rank, busy_s, 0, 0]

        rank, place = config.parallel.rank, replace(config.parallel, hang_s=5)
        monitor = SimpleNamespace(measure_load=measure_load, report_loads=reported.append)
        monitor.on_rank_lost = lambda error: lost.setdefault(rank, str(error))
        SharedDeviceState(config.shared_state_dir, Device("cpu"), rank).add_busy(1)
        return load_runner(replace(config, parallel=place), monitor)

    with on_ranks(tiny("llama-linear-bias"), 4, load=load):
        wait_for(lambda: [[1, 4, 0, 0], [2, 4, 0, 0], [3, 4, 0, 0]] in reported)
        frozen.set()
        wait_for(lambda: lost.keys() >= {0, 1, 3})
    assert lost[0] == "Rank 2 has stopped answering."


@pytest.mark.parametrize("operation", ["read_blocks", "write_blocks"])
def test_a_rank_with_no_memory_for_a_copy_of_blocks_fails_only_that_copy(tiny, monkeypatch, operation):
    with on_ranks(tiny("llama-linear-bias"), 2) as (first, second):
        blocks = torch.rand_like(first.read_blocks([0]))
        with monkeypatch.context() as patch, pytest.raises(MemoryError):
            patch.setattr(second.kernels, operation, Mock(side_effect=torch.OutOfMemoryError))
            first.write_blocks([0], blocks)
            first.read_blocks([0])
        first.write_blocks([0], blocks)
        assert torch.equal(first.read_blocks([0]), blocks)
