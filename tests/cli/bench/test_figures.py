import numpy as np
import pytest

from slackwater.cli.bench.figures import paired, summarize
from slackwater.cli.bench.replay import Replay, split_trace
from slackwater.cli.bench.target import RequestTiming
from slackwater.cli.bench.trace import Arrival


def replay(count, first_s, per_token_s, **backlog):
    """A request each second, of three tokens."""
    answers = []
    for due in range(count):
        chunks = [due + first_s + token * per_token_s for token in range(3)]
        answers.append(RequestTiming(due, 3, chunks, ended=chunks[-1]))
    return Replay(answers, count, **backlog)


def test_tax_is_backlog_over_empty_and_harvest_is_of_the_idle_time():
    loaded = replay(200, 0.3, 0.11, queued=[(0, 0), (200, 9000)], alone_tokens=400, alone_s=4)
    loaded.answers[0].error = "429"
    figures = summarize(replay(200, 0.2, 0.1), loaded, replay(200, 0.2, 0.09))
    assert figures["sync_tax"]["first_token"] == {"p50": pytest.approx(1.5), "p99": None}
    assert figures["sync_tax"]["per_token"]["p50"] == pytest.approx(1.1)
    assert figures["noise"]["per_token"]["p99"] == pytest.approx(0.9)
    assert figures["harvest"] == pytest.approx(45 / 60, rel=0.01)
    assert figures["replays"]["backlog"]["refused"] == 1


def test_pairing_finds_a_small_tax_among_requests_that_differ_widely():
    rng = np.random.default_rng(0)
    own_s = rng.lognormal(0, 1.5, 200)

    def noisy(tax):
        first_s = own_s * tax * rng.lognormal(0, 0.1, len(own_s))
        return Replay([RequestTiming(0, 2, [each, each + 1], ended=each + 1) for each in first_s], 1)

    tax, noise = (paired(noisy(each), noisy(1))["first_token"] for each in (1.08, 1))
    assert noise["low"] < 1 < noise["high"] < tax["low"] < 1.08 < tax["high"]


def test_requests_in_flight_together_count_once_toward_busy_time():
    answers = [
        RequestTiming(0, 1, ended=4),
        RequestTiming(1, 1, ended=2),
        RequestTiming(3, 1, ended=5),
        RequestTiming(9, 1, ended=10),
    ]
    assert Replay(answers, 10).idle_share == pytest.approx(0.4)


def test_a_trace_cut_into_rounds_joins_up_again():
    whole = Replay()
    for part in split_trace([Arrival(at_s, 1, 2) for at_s in (0, 1, 5, 6, 9)], time_scale=2, rounds=2):
        answers = [RequestTiming(arrival.at_s, 2) for arrival in part.arrivals]
        whole.extend(Replay(answers, part.seconds, [(0, 0), (1, 3), (part.seconds, 7)]))
    assert [answer.due for answer in whole.answers] == [0, 2, 10, 12, 18]
    assert whole.queued == [(0, 0), (1, 3), (10, 7), (11, 10), (18, 14)]
