"""A prompt's log probabilities, through the scheduler and the runners."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from slackwater.core.models import Controls
from slackwater.core.requests import Tier
from slackwater.engine.execution import calibration
from slackwater.engine.models.checkpoint import fetch
from tests.engine.harness import Rig, expected_answer, expected_scores, request
from tests.engine.ranks import on_ranks
from tests.engine.tiny import TINY, save_tiny

TOKENS = np.random.default_rng(0).integers(0, 203, 220).tolist()


def assert_scored_as_transformers_does(rig, requests, folder, tolerance=1e-3):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for one in requests:
        prompt = one.prompt_token_ids
        with torch.inference_mode():
            expected = theirs(torch.tensor([prompt])).logits[0].log_softmax(1)
        assert expected[-1, rig.tokens[one.id][0]] >= expected[-1].max() - tolerance
        if one.prompt_logprobs is None:
            assert not rig.prompt_logprobs[one.id]
            continue
        rows, (top_ids, top) = expected[:-1], map(np.stack, zip(*rig.prompt_tops[one.id], strict=True))
        np.testing.assert_allclose(rig.prompt_logprobs[one.id], rows[range(len(rows)), prompt[1:]], atol=tolerance)
        np.testing.assert_allclose(top, rows.topk(one.prompt_logprobs).values, atol=tolerance)
        np.testing.assert_allclose(top, rows.gather(1, torch.from_numpy(top_ids)), atol=tolerance)


@pytest.mark.parametrize(("model", "ranks"), [("granite-moe", 1), ("llama-linear-bias", 2)])
def test_they_equal_transformers_after_a_prefix_hit_a_preemption_and_an_eviction(tmp_path, model, ranks):
    with on_ranks(fetch(save_tiny(tmp_path, *TINY[model])), ranks) as (runner, *_):
        rig, logit_rows, forward = Rig(runner, blocks=7, largest=27), [], runner.forward
        rig.scheduler.cost_model.max_scored = 20

        def recording(step):
            whole = forward(step)
            whole.segments.append(lambda: logit_rows.append(len(whole.result()) if step.scorings() else 0))
            return whole

        runner.forward = recording
        cached, same = request(0, TOKENS[:70], 1), request(1, TOKENS[:100], 3, prompt_logprobs=2)
        short, flood = request(2, TOKENS[5:12], 2, prompt_logprobs=0), request(3, TOKENS[20:], 2, Tier.SYNC)
        rig.post(Controls(slack=1), cached)
        rig.drain()
        rig.post(short, same)
        rig.step(3)
        rig.post(flood, after_polls=3)
        rig.step()
        assert rig.scheduler.suspended is not None and 0 < len(rig.prompt_logprobs[1]) < 99
        rig.drain()
    assert rig.scheduler.recomputed_tokens > 0 and 20 <= max(logit_rows) <= 22
    assert_scored_as_transformers_does(rig, [cached, same, short, flood], tmp_path)


arrivals = st.tuples(st.integers(1, 110), st.sampled_from(Tier), st.booleans(), st.integers(0, 3), st.integers(0, 2))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(arrivals, min_size=1, max_size=7), st.booleans(), st.sampled_from([0, 0.5]))
def test_each_token_is_scored_once_whatever_else_arrives(arrivals, late, slack):
    rig, requests = Rig(late=late, blocks=5, largest=40), []
    rig.scheduler.cost_model.max_scored = 24
    rig.post(Controls(slack=slack))
    for id, (length, tier, scored, steps, polls) in enumerate(arrivals):
        requests.append(request(id, TOKENS[id % 2 :][:length], 3, tier, prompt_logprobs=0 if scored else None))
        rig.post(requests[-1], after_polls=polls)
        rig.step(steps)
    rig.drain()
    for one in requests:
        prompt = one.prompt_token_ids
        assert rig.prompt_logprobs[one.id] == ([] if one.prompt_logprobs is None else expected_scores(prompt))
        assert rig.tokens[one.id] == expected_answer(prompt, 3)


def test_a_scored_prompt_fills_the_prefix_cache_and_reads_only_what_it_has_scored():
    rig = Rig(blocks=8, largest=32)
    rig.post(Controls(slack=0), request(0, TOKENS[:100], 1, prompt_logprobs=0))
    rig.step(2)
    rig.scheduler._preempt(rig.scheduler.sequences[0])
    rig.post(request(1, TOKENS[:100], 1), request(2, TOKENS[:100], 1, prompt_logprobs=0))
    rig.drain()
    assert [rig.finished[id].cached_tokens for id in range(3)] == [0, 96, 0]
    assert rig.scheduler.recomputed_tokens == 0
    assert rig.prompt_logprobs[0] == rig.prompt_logprobs[2] == expected_scores(TOKENS[:100])


@pytest.mark.parametrize(("prompt_logprobs", "most_tokens"), [(None, 8), (0, 4)])
def test_the_cost_of_scoring_counts_against_the_slack(prompt_logprobs, most_tokens):
    rig = Rig()
    rig.scheduler.cost_model.scored_s = 0.1
    rig.post(Controls(slack=0.5), request(0, TOKENS[:8], 12, Tier.SYNC))
    rig.post(request(1, TOKENS, 1, prompt_logprobs=prompt_logprobs))
    rig.step(12)
    assert max(sum(count for _, count in step) for step in rig.runner.steps[1:]) == most_tokens


def test_calibration_times_a_step_that_scores(tmp_path, monkeypatch):
    def time_s(runner, context, tokens, sequences, scored=0):
        return 1.0 + tokens + 0.5 * min(scored, tokens - 1), 0.0

    monkeypatch.setattr(calibration, "_time_s", time_s)
    with on_ranks(fetch(save_tiny(tmp_path, *TINY["granite"])), 1) as (runner,):
        costs = calibration.measure(runner, slots=64)
    assert (costs.scored_s, costs.max_scored) == (pytest.approx(0.5), 64)
