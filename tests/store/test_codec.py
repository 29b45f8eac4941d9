"""Stored bytes that are from another release, damaged, or not fit to be stored."""

import msgspec
import pytest

from slackwater.core.errors import Kind
from slackwater.protocol.internal import decode_call, encode_call
from slackwater.store import codec, tables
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
