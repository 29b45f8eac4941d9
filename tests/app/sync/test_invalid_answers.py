"""A worker that passes on an odd answer fails that one request, and the usage of others is still counted."""

import math

from slackwater.core.results import Delta, TokenLogprob, Usage
from tests.support.services import wait_for

ODD = [
    Delta(finish_reason="stop", usage=Usage(2**64 - 1)),
    Delta(finish_reason="stop", usage=Usage(1, 0, -5)),
    Delta(finish_reason="stop", usage=Usage(None)),
    Delta(text="a", logprobs=(TokenLogprob("a", None),), finish_reason="stop", usage=Usage(1)),
    Delta(text="a", logprobs=(TokenLogprob("a", math.nan),), finish_reason="stop", usage=Usage(1)),
]


def test_an_invalid_live_answer_fails_alone_and_is_not_counted(site, monkeypatch):
    backend = site.worker()
    with monkeypatch.context() as patch:
        for delta in ODD:

            async def generate(*_, delta=delta, **__):
                yield delta

            patch.setattr(backend, "generate", generate)
            for stream in (False, True):
                answer = site.run({"prompt": "a", "stream": stream})
                assert (answer.status_code, "is not valid" in answer.text) == (500, True)
    site.run({"prompt": "one two"}).raise_for_status()
    (record,) = wait_for(lambda: site.store.usage.totals(site.key.account))
    assert (record.requests, record.usage) == (1, Usage(2, 0, 2))
