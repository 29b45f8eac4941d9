"""Stored bytes that are from another release, damaged, or not fit to be stored."""

import math
import struct

import msgspec
import numpy as np
import pytest

from slackwater.core.errors import Failure, Kind
from slackwater.core.models import Prices
from slackwater.core.requests import Tier
from slackwater.core.results import MAX_RESULT_TOKENS, Choice, Generation, PoolingOutput, TokenLogprob, ToolCall, Usage
from slackwater.protocol.internal import decode_call, encode_call
from slackwater.store import codec, tables
from slackwater.store.types import UsageRecord
from tests.release import samples
from tests.store import support as s


def with_new_field(fields, path):
    inner = fields
    for step in path:
        inner = inner[step]
    inner["novel"] = 1
    return fields


@pytest.mark.parametrize("path", [(), ("sampling",), ("tools",), ("tools", "offered", 0), ("images", 0)])
def test_a_request_with_an_unknown_field_is_not_run_queued_or_live(path):
    stored = codec.encode_request(samples.REQUESTS["chat"])
    with pytest.raises(codec.UnknownFormat, match="novel"):
        codec.decode_request(stored[:1] + msgspec.json.encode(with_new_field(msgspec.json.decode(stored[1:]), path)))
    call = with_new_field(msgspec.msgpack.decode(encode_call(samples.CALLS["generate"])), ("request", *path))
    with pytest.raises(msgspec.DecodeError, match="novel"):
        decode_call(msgspec.msgpack.encode(call))


@pytest.mark.parametrize("body", [b"\x06{}", b'\x04{"texts":[],"novel":1}'])
def test_a_request_of_a_newer_release_is_told_from_a_damaged_one_and_breaks_no_page(store, body):
    with pytest.raises(codec.UnknownFormat):
        codec.decode_request(body)
    batch = s.submit(store, s.new_key(store), 2)
    with store.database.write() as connection:
        connection.execute(tables.payloads.update().where(tables.payloads.c.number == 0).values(body=body))
    first, second = store.inspection.items(batch.id, 0, 10)
    assert ("upgrade" in first.request.message, second.request.text) == (True, "p1")


@pytest.mark.parametrize(
    "body", [b"", b"\x01", b'\x01{"text":', b'\x01{"text":1}', b'\x01{"text":"\xff"}', b"\x02\x80"]
)
def test_a_damaged_request_fails_its_item(body):
    assert codec.decode_request(body).kind is Kind.INTERNAL


def test_what_the_release_could_store_needs_only_version_1():
    requests = [request for name, request in samples.REQUESTS.items() if name != "refused"]
    assert {codec.request_version(request) for request in requests} == {1}


def generation(text="a", reason="stop", usage=s.USAGE, **fields):
    return Generation((Choice(text, reason, **fields),), usage)


UNFIT = [
    *(generation(logprobs=(TokenLogprob("a", odd),)) for odd in (None, math.nan, math.inf, "-1", np.float32(-1))),
    *(generation(logprobs=(TokenLogprob("a", -1.0, (odd,)),)) for odd in [("b", math.nan), (None, -1.0), ("b",)]),
    *(generation(usage=Usage(odd)) for odd in (2**64 - 1, 2**64, 2**63 - 1, 2**31, -1, 1.5, None, "1", True)),
    generation(usage=Usage(1, 2**40, 1)),
    generation(usage=Usage(1, 0, 2**40)),
    generation(usage=None),
    *(generation(text=odd) for odd in ("\ud83d", None, b"a")),
    generation(reason="content_filter"),
    generation(calls=(ToolCall(0, 7, "f"),)),
    Generation((), s.USAGE),
    *(PoolingOutput(s.USAGE, (struct.pack("<2f", 1, odd),)) for odd in (math.nan, -math.inf)),
    PoolingOutput(s.USAGE, (b"abc",)),
    *(PoolingOutput(s.USAGE, scores=((0, odd),)) for odd in (math.nan, None)),
    Failure(Kind.INVALID_REQUEST, "\ud83d"),
    Failure(Kind.INVALID_REQUEST, None),
]


def test_a_result_that_could_not_be_read_back_or_counted_fails_alone(store):
    key, fit = s.new_key(store), [generation(logprobs=(TokenLogprob("a", -math.inf),)), samples.OUTCOMES["vectors"]]
    batch = s.submit(store, key, len(UNFIT) + len(fit))
    claimed = sorted(store.queue.claim(s.new_worker(store), 100), key=lambda item: int(item.request.text[1:]))
    store.queue.complete(dict(zip(s.leases(claimed), UNFIT + fit, strict=True)))
    outcomes, batch = s.outcomes(store, batch), s.refresh(store, batch)
    assert ["is not valid" in outcome.message for outcome in outcomes[: len(UNFIT)]] == [True] * len(UNFIT)
    assert (outcomes[len(UNFIT) :], batch.failed, batch.succeeded) == (fit, len(UNFIT), len(fit))
    assert batch.usage == store.usage.totals(key.account)[0].usage == s.USAGE + samples.USAGE


def test_a_result_past_the_size_limit_fails(monkeypatch):
    monkeypatch.setattr(codec, "MAX_RESULT_BYTES", 1 << 20)
    assert codec.encode_outcome(generation("a" * (1 << 20)))[0].kind is Kind.TOO_LARGE


def test_a_failure_of_a_kind_from_a_newer_release_keeps_its_message():
    body = b"\x03" + msgspec.msgpack.encode({"kind": "novel", "message": "Why.", "param": None})
    assert codec.decode_outcome(body) == codec.decode_request(body) == Failure(Kind.INTERNAL, "Why.")


def test_the_ledgers_counters_stop_before_they_overflow(store):
    cost = Prices(10_000, 10_000, 10_000).nanodollars(usage := Usage(MAX_RESULT_TOKENS), Tier.SYNC)
    records = [UsageRecord(s.new_key(store), s.MODEL, Tier.SYNC, usage, nanodollars=cost)] * 500
    store.usage.add(records)
    store.usage.add(records)
    (line,) = store.usage.report([])
    assert (line.prompt_tokens, line.cost) == (1000 * MAX_RESULT_TOKENS, 2**53 / 1e9)
