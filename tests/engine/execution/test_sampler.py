import numpy as np
import pytest
import torch
import transformers

from slackwater.engine.execution.sampler import sample
from tests.engine.harness import sampling_metadata

LOGITS = np.array([2.0, -1.0, 1.5, 0.0, 1.0, -30.0, 0.5], np.float32)


@pytest.mark.parametrize(
    ("sampling", "processors"),
    [
        ({}, []),
        ({"temperature": 0.5}, [transformers.TemperatureLogitsWarper(0.5)]),
        ({"top_k": 3}, [transformers.TopKLogitsWarper(3)]),
        ({"top_p": 0.7}, [transformers.TopPLogitsWarper(0.7)]),
        ({"top_p": 0.0}, [transformers.TopKLogitsWarper(1)]),
        ({"top_k": 3, "top_p": 0.8}, [transformers.TopKLogitsWarper(3), transformers.TopPLogitsWarper(0.8)]),
        (
            {"temperature": 2.0, "min_p": 0.5},
            [transformers.TemperatureLogitsWarper(2.0), transformers.MinPLogitsWarper(0.5)],
        ),
        ({"top_p": 0.7, "min_p": 0.3}, [transformers.TopPLogitsWarper(0.7), transformers.MinPLogitsWarper(0.3)]),
        ({"min_p": 1.0}, [transformers.TopKLogitsWarper(1)]),
        ({"repetition_penalty": 2.0}, [transformers.RepetitionPenaltyLogitsProcessor(2.0)]),
    ],
)
def test_tokens_are_drawn_as_transformers_would_draw_them(sampling, processors):
    scores = transformers.LogitsProcessorList(processors)(torch.tensor([[0, 1]]), torch.tensor(LOGITS[None]))
    expected = scores.softmax(-1)[0].numpy()
    options = {"temperature": 1.0} | sampling
    drawn = [sample(LOGITS, sampling_metadata([0, 1], seed=seed, **options)).token_id for seed in range(4000)]
    shares = np.bincount(drawn, minlength=len(LOGITS)) / len(drawn)
    np.testing.assert_allclose(shares, expected, atol=0.025)
    assert not shares[expected == 0].any()


def test_the_draw_depends_on_seed_and_position_alone():
    def draws(seed, token):
        return [
            sample(LOGITS, sampling_metadata([token] * n, temperature=1.0, seed=seed)).token_id for n in range(1, 40)
        ]

    assert draws(1, 0) == draws(1, 3) != draws(2, 0)
    assert len(set(draws(1, 0))) > 3


@pytest.mark.parametrize(
    ("sampling", "answer", "chosen"),
    [
        ({"presence_penalty": 0.6}, [], 0),
        ({"presence_penalty": 0.6}, [0], 2),
        ({"presence_penalty": 0.4}, [0, 0], 0),
        ({"frequency_penalty": 0.4}, [0, 0], 2),
        ({"logit_bias": {5: 100.0}}, [], 5),
    ],
)
def test_penalties_count_the_answer_and_bias_shifts_a_token(sampling, answer, chosen):
    assert sample(LOGITS, sampling_metadata([0], answer, **sampling)).token_id == chosen


def test_logprobs_are_the_models_own():
    expected = torch.tensor(LOGITS).log_softmax(-1).tolist()
    result = sample(LOGITS, sampling_metadata([0], logprobs=2, logit_bias={3: 9.0}))
    assert (result.token_id, result.logprob) == (3, pytest.approx(expected[3]))
    assert result.top == ((0, pytest.approx(expected[0])), (2, pytest.approx(expected[2])))


@pytest.mark.parametrize("overflow", [np.nan, np.inf])
def test_logits_that_overflowed_still_give_a_token(overflow):
    logits = np.array([1.0, overflow, 0.0], np.float32)
    assert sample(logits, sampling_metadata([0], temperature=1.0, top_p=0.5)).token_id == 1
