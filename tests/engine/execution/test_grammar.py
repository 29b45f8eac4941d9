"""Grammars in real sandboxes, through the loop and a real runner: what one does costs only its own request."""

import json
import os
import signal
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import jsonschema
import psutil
import pytest
import torch

from slackwater.core.models import Controls, Device
from slackwater.core.requests import Tier
from slackwater.core.settings import FIRST_RUN_MODEL
from slackwater.engine.execution import grammar
from slackwater.engine.execution.gpu.model_runner import GpuModelRunner
from slackwater.engine.execution.grammar import GrammarPool
from slackwater.engine.execution.model_runner import ModelRunner
from slackwater.engine.frontend.grammar_worker import GrammarWorker
from slackwater.engine.frontend.sandbox import ForkServer, _RecentReplies
from slackwater.engine.frontend.schemas import json_rule
from slackwater.engine.frontend.tokenizer import Tokenizer
from slackwater.engine.inputs import Abort
from slackwater.engine.models.checkpoint import fetch
from slackwater.engine.models.loader import WeightLoader
from slackwater.engine.models.weights import load_model
from slackwater.kernels.gpu.backend import TritonKernels
from slackwater.kernels.reference import ReferenceKernels
from tests.engine.grammars import ScriptedGrammar
from tests.engine.harness import Rig, request
from tests.engine.tiny import TINY, save_tiny
from tests.support.cuda import CUDA, DEVICE, ON_GPU, spare_the_interpreter
from tests.support.schemas import SLOW_PATTERN, wide
from tests.support.services import wait_for
from tests.support.serving import gone


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    small = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    return fetch(save_tiny(tmp_path_factory.mktemp("model"), *TINY["mistral-window"][:2], small))


def load(checkpoint, kernels):
    return load_model(checkpoint.config, WeightLoader(checkpoint.folder), kernels)


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=":")
    monkeypatch.setattr(grammar, "MASK_CPU_S", 0.2)
    monkeypatch.setattr(grammar, "COMPILE_CPU_S", 0.4)
    with closing(GrammarPool(ForkServer(64 << 20, ScriptedGrammar))) as pool:
        yield pool


@pytest.fixture
def rig(checkpoint, pool):
    kernels = ReferenceKernels("cpu", torch.float32)
    return Rig(ModelRunner(load(checkpoint, kernels), kernels, 64, Device("cpu")), slots=16, grammars=pool)


def constrained(id, text, tier=Tier.BATCH, salt=b"a", new_tokens=5):
    return replace(request(id, range(id, 20), new_tokens, tier, salt), grammar=text)


def run_until(rig, *ids):
    wait_for(lambda: rig.step(20) or {*ids} <= {*rig.finished, *rig.ended})


def sandboxes(pool):
    return psutil.Process(pool._server._process.pid).children()


@pytest.mark.parametrize("position", [-1, 0, 2, 4], ids=["compiling", "first", "middle", "last"])
@pytest.mark.parametrize("tier", [Tier.SYNC, Tier.BATCH])
def test_a_late_mask_delays_only_its_own_request_and_nothing_is_computed_twice(rig, tmp_path, tier, position):
    rig.post(constrained(0, f"wait 0 {position} {tmp_path / 'go'}", tier))
    rig.post(constrained(1, "fine", Tier.SYNC, b"b"), request(2, range(9), 30))
    run_until(rig, 1, 2)
    wait_for(lambda: rig.step() or len(rig.tokens[0]) == max(position, 0))
    assert rig.tokens[1] == [0, 1, 2, 3, 4] and 0 not in rig.finished
    (tmp_path / "go").touch()
    run_until(rig, 0)
    assert rig.tokens[0] == [0, 1, 2, 3, 4]
    assert rig.scheduler.computed_tokens.total() == (20 + 4) + (19 + 4) + (9 + 29)
    assert not (rig.scheduler.sequences or rig.scheduler.blocks_in_use or rig.executor._states)


def test_the_gpu_runner_defers_a_late_mask_too(checkpoint, pool, tmp_path, monkeypatch):
    if not ON_GPU:
        spare_the_interpreter(monkeypatch.setattr)
    kernels = TritonKernels(DEVICE, torch.float16 if ON_GPU else torch.float32, checkpoint.config.heads)
    rig = Rig(GpuModelRunner(load(checkpoint, kernels), kernels, 8, Device("cuda"), CUDA), blocks=8, grammars=pool)
    late, failing = (
        constrained(17, f"wait 17 1 {tmp_path / 'go'}", new_tokens=3),
        constrained(18, "fail 18 1", salt=b"b"),
    )
    rig.post(late, failing, request(0, range(3), 3))
    run_until(rig, 0, 18)
    assert "scripted" in rig.ended[18].message and 17 not in rig.finished
    (tmp_path / "go").touch()
    run_until(rig, 17)
    assert rig.tokens[17] == [0, 1, 2]


@pytest.mark.parametrize(
    ("text", "sentence"), [("spin 1 2", "limit of"), ("grow 1 2 100", "limit of"), ("fail 1 2", "(scripted)")]
)
def test_a_request_that_passes_a_limit_fails_alone_among_those_with_its_grammar(rig, text, sentence):
    rig.post(*(constrained(id, text) for id in range(3)))
    run_until(rig, 0, 1, 2)
    assert list(rig.ended) == [1] and sentence in rig.ended[1].message
    assert rig.tokens[0] == rig.tokens[2] == [0, 1, 2, 3, 4]


def masks_of(pool, matchers):
    wait_for(lambda: pool.poll() or not pool.pending)
    return [matcher.mask for matcher in matchers]


@pytest.mark.parametrize("position", [0, 1])
def test_only_the_request_that_ended_a_batch_of_masks_is_moved_to_its_own_sandbox(pool, monkeypatch, position):
    monkeypatch.setattr(grammar, "_REVIEW_S", 60)
    first = pool.matcher(constrained(0, text := f"grow 2 {position} 100"))
    masks_of(pool, [first])
    matchers = [first, *(pool.matcher(constrained(id, text)) for id in range(1, 5))]
    if position:
        masks_of(pool, matchers)
        for matcher in matchers:
            matcher.advance(0)
    assert [isinstance(mask, bytes) for mask in masks_of(pool, matchers)] == [True, True, False, True, True]
    assert [matcher.key.only_for for matcher in matchers] == [None, None, 2, None, None]


@pytest.mark.parametrize(("on_cpu", "sizes"), [(False, [3, 2, 2]), (True, [7])])
def test_many_requests_with_one_grammar_are_spread_over_spare_cores(pool, monkeypatch, on_cpu, sizes):
    monkeypatch.setattr(grammar, "_SHARD_REQUESTS", 2)
    pool.spare_cores, pool.model_on_cpu = 3, on_cpu
    matchers = [pool.matcher(constrained(id, "fine")) for id in range(7)]
    masks_of(pool, matchers)
    for matcher in matchers[1:]:
        matcher.advance(0)
    masks = masks_of(pool, matchers)
    assert [mask[0] for mask in masks] == [1, 2, 2, 2, 2, 2, 2] and masks[1] is masks[6]
    assert [len(each.matchers) for each in pool._grammars.values()] == sizes and len(sandboxes(pool)) == len(sizes)


def test_a_grammar_that_never_compiles_is_tried_in_one_sandbox_however_many_requests_it_has(pool, monkeypatch):
    monkeypatch.setattr(grammar, "_SHARD_REQUESTS", 1)
    forks, fork, pool.spare_cores = [], pool._server.fork, 3
    monkeypatch.setattr(pool._server, "fork", lambda: forks.append(1) or fork())
    failures = masks_of(pool, [pool.matcher(constrained(id, "grow 0 -1 100")) for id in range(3)])
    assert all("to compile" in failure.message for failure in failures) and len(forks) == 1


def test_a_mask_that_was_sent_lately_goes_as_a_number(monkeypatch):
    monkeypatch.setattr("slackwater.engine.frontend.sandbox._RECENT_REPLIES", 2)
    replies, sender, receiver = [b"a", b"b", "why", b"a", b"c", b"a", b"c", b"a"], _RecentReplies(), _RecentReplies()
    sent = [sender.encode(reply) for reply in replies]
    assert sent == [b"a", b"b", "why", 0, b"c", b"a", 0, 1]
    assert [receiver.decode(each) for each in sent] == replies


def test_a_grammar_that_never_compiles_fails_its_requests_and_is_not_tried_again(rig, pool):
    rig.post(constrained(0, "spin 0 -1"), constrained(1, "spin 0 -1"))
    run_until(rig, 0, 1)
    rig.post(constrained(2, "spin 0 -1"))
    rig.step(2)
    assert list(rig.ended) == [0, 1, 2] and "to compile" in rig.ended[2].message


def test_an_abort_stops_a_compilation_and_lets_the_accounts_next_one_start(rig, pool, tmp_path):
    rig.post(constrained(0, f"wait 0 -1 {tmp_path / 'never'}"), constrained(1, "fine"))
    (compiling,) = wait_for(lambda: rig.step() or (pool._grammars and sandboxes(pool)))
    wait_for(lambda: rig.step() or next(iter(pool._grammars.values())).sandbox.started)
    assert not rig.tokens
    rig.post(Abort(0))
    run_until(rig, 1)
    wait_for(lambda: not compiling.is_running())


def test_an_account_is_held_to_its_memory_over_all_its_grammars(rig, monkeypatch):
    monkeypatch.setattr(grammar, "ACCOUNT_MB", 70)
    monkeypatch.setattr(grammar, "_REVIEW_S", 0)
    rig.post(Controls(paused=True), constrained(0, "grow 0 0 30"), constrained(1, "grow 1 0 55"))
    rig.post(constrained(2, "grow 2 0 55", salt=b"b"))
    wait_for(lambda: rig.step() or any(each.failure for each in rig.engine._grammars._grammars.values()))
    rig.post(Controls())
    run_until(rig, 0, 1, 2)
    assert list(rig.ended) == [1] and "limit of 70 MB" in rig.ended[1].message


def test_a_busy_sandbox_gives_way_once_another_account_is_live(rig, pool, monkeypatch):
    monkeypatch.setattr(grammar, "COMPILE_CPU_S", 60)
    monkeypatch.setattr(grammar, "_BUSY_SHARE", 0.001)
    pool.sync_accounts = lambda: {b"a"}
    rig.post(constrained(0, "spin 0 -1", Tier.SYNC))
    wait_for(lambda: rig.step() or any(each.usage.cpu_s for each in pool._grammars.values()))
    (sandbox,) = sandboxes(pool)
    assert os.sched_getscheduler(sandbox.pid) != os.SCHED_IDLE
    pool.sync_accounts = lambda: {b"a", b"b"}
    wait_for(lambda: rig.step() or os.sched_getscheduler(sandbox.pid) == os.SCHED_IDLE)
    assert sandbox.status() != psutil.STATUS_STOPPED

    pool.model_on_cpu = True
    wait_for(lambda: rig.step() or sandbox.status() == psutil.STATUS_STOPPED)
    pool.sync_accounts = lambda: {b"a"}
    wait_for(lambda: rig.step() or sandbox.status() != psutil.STATUS_STOPPED)


def test_a_paused_sandbox_ends_with_its_engine(rig, pool, monkeypatch):
    monkeypatch.setattr(grammar, "COMPILE_CPU_S", 60)
    rig.post(constrained(0, "spin 0 -1", Tier.SYNC))
    wait_for(lambda: rig.step() or any(each.usage.cpu_s for each in pool._grammars.values()))
    (sandbox,) = sandboxes(pool)
    sandbox.suspend()
    pool._server._sock.close()  # as the kernel does when the engine dies
    assert pool._server._process.wait(30) == -signal.SIGKILL
    wait_for(lambda: gone(sandbox))


def test_the_engine_shows_that_it_is_alive_while_it_waits_for_a_grammar(rig, tmp_path):
    rig.post(constrained(0, f"wait 0 -1 {tmp_path / 'never'}"))
    rig.step(3)
    before = rig.shared_state.own_busy_s
    rig.step()
    assert rig.shared_state.own_busy_s > before


def test_llguidance_is_stopped_on_a_slow_pattern_and_follows_thousands_of_optional_fields():
    real = fetch(FIRST_RUN_MODEL)
    vocabulary = real.folder / "tokenizer.json", real.vocab_size, real.eos_token_ids
    with closing(GrammarPool(ForkServer(grammar.GRAMMAR_MB << 20, GrammarWorker, *vocabulary))) as pool:

        def next_mask(matcher):
            return wait_for(lambda: pool.poll() or matcher.mask)

        slow = pool.matcher(constrained(0, "start: " + json_rule(SLOW_PATTERN)))
        large = pool.matcher(constrained(1, "start: " + json_rule(schema := wide(3000, required=False)), salt=b"b"))
        jsonschema.validate(answer := {"field_7": 12, "field_2999": True}, schema)
        for token_id in Tokenizer(real)._codec.encode(json.dumps(answer)).ids:
            assert isinstance(next_mask(large), bytes)
            large.advance(token_id)
        assert int.from_bytes(next_mask(large), "little") == sum(1 << id for id in real.eos_token_ids)
        assert "256 MB" in next_mask(slow).message
