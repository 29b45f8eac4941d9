"""Everything that the store keeps as bytes. `core.records` spells out the fields.

The first byte of a payload or a result names its format, so that a later one can live beside it.
"""

from typing import Any

import msgspec

from slackwater.core import records
from slackwater.core.activity import Snapshot
from slackwater.core.errors import Failure, Kind, SlackwaterError
from slackwater.core.models import Capabilities, Controls, Prices
from slackwater.core.records import REQUEST_VERSION as REQUEST_VERSION
from slackwater.core.records import request_version as request_version
from slackwater.core.requests import EncodeRequest, Request
from slackwater.core.results import Generation, PoolingOutput
from slackwater.core.versions import unknown_field
from slackwater.store.types import Outcome

_GENERATE_REQUEST, _GENERATION, _FAILURE, _ENCODE_REQUEST, _POOLING_OUTPUT = b"\x01", b"\x02", b"\x03", b"\x04", b"\x05"

# Requests are JSON, which carries a client's integers at any size. Results are MessagePack, which carries -inf.
_requests: dict[bytes, type[Any]] = {
    _GENERATE_REQUEST: records.GenerateRequestRecord,
    _ENCODE_REQUEST: records.EncodeRequestRecord,
}
_answers: dict[bytes, msgspec.msgpack.Decoder[Any]] = {
    _GENERATION: msgspec.msgpack.Decoder(records.GenerationRecord),
    _POOLING_OUTPUT: msgspec.msgpack.Decoder(records.PoolingOutputRecord),
}
_failure = msgspec.msgpack.Decoder(records.FailureRecord)
_UNREADABLE = Failure(Kind.INTERNAL, "The stored request is damaged and cannot be read; submit it again.")


class UnknownFormat(SlackwaterError):
    """A newer release stored this request. It is not damaged, and a worker of that release can run it."""

    def __init__(self, what: str) -> None:
        super().__init__(f"The stored request has {what}, which this version of Slackwater does not know; upgrade it.")


def encode_request(request: Request | Failure) -> bytes:
    """The prompt comes first, so requests that share a prefix share their first bytes."""
    if isinstance(request, Failure):
        return encode_outcome(request)[1]
    tag = _ENCODE_REQUEST if isinstance(request, EncodeRequest) else _GENERATE_REQUEST
    return tag + msgspec.json.encode(records.request_record(request))


def decode_request(body: bytes) -> Request | Failure:
    """Raises `UnknownFormat` for a format tag or a field that this release does not know.

    A damaged payload gives its item's failure, so that it cannot block the items behind it.
    """
    tag = body[:1]
    if tag == _FAILURE:
        return decode_failure(body)
    if not tag or tag in _answers:
        return _UNREADABLE
    if (kind := _requests.get(tag)) is None:
        raise UnknownFormat(f"the format tag 0x{tag.hex()}")
    try:
        parsed = msgspec.json.decode(memoryview(body)[1:])
        if (path := unknown_field(kind, parsed)) is not None:
            raise UnknownFormat(f"the field {path[:100]!r}")
        request: Request = msgspec.convert(parsed, kind, str_keys=True).load()
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return _UNREADABLE
    return request


def encode_outcome(outcome: Outcome) -> tuple[Outcome, bytes]:
    """The outcome as it will be read back, and its bytes. One that cannot be kept must not fail a whole flush."""
    try:
        match outcome:
            case Generation():
                return outcome, _GENERATION + msgspec.msgpack.encode(records.GenerationRecord.of(outcome))
            case PoolingOutput():
                return outcome, _POOLING_OUTPUT + msgspec.msgpack.encode(records.PoolingOutputRecord.of(outcome))
            case Failure():
                return outcome, _FAILURE + msgspec.msgpack.encode(records.FailureRecord.of(outcome))
    except UnicodeEncodeError:
        return encode_outcome(Failure(Kind.INTERNAL, "The result was not valid Unicode and could not be stored."))


def decode_outcome(body: bytes) -> Outcome:
    return decoder.decode(body[1:]).load() if (decoder := _answers.get(body[:1])) else decode_failure(body)


def decode_failure(body: bytes) -> Failure:
    assert body[:1] == _FAILURE, "the schema's version rules out formats that this code does not know"
    return _failure.decode(body[1:]).load()


def encode_capabilities(capabilities: Capabilities) -> bytes:
    return msgspec.json.encode(records.CapabilitiesRecord.of(capabilities))


def decode_capabilities(stored: bytes | None) -> Capabilities:
    return msgspec.json.decode(stored or b"{}", type=records.CapabilitiesRecord).load()


def encode_controls(controls: Controls) -> bytes:
    return msgspec.json.encode(records.ControlsRecord.of(controls))


def decode_controls(stored: bytes) -> Controls:
    return msgspec.json.decode(stored, type=records.ControlsRecord).load()


def encode_prices(prices: Prices | None) -> bytes | None:
    return msgspec.json.encode(records.PricesRecord.of(prices)) if prices else None


def decode_prices(stored: bytes | None) -> Prices | None:
    return msgspec.json.decode(stored, type=records.PricesRecord).load() if stored else None


def encode_snapshot(snapshot: Snapshot) -> bytes:
    return msgspec.json.encode(records.SnapshotRecord.of(snapshot))


def decode_snapshot(stored: bytes | None) -> Snapshot | None:
    return msgspec.json.decode(stored, type=records.SnapshotRecord).load() if stored else None


def encode_text(text: str) -> bytes:
    """Any string at all, even one with NUL or half of a surrogate pair."""
    return text.encode(errors="surrogatepass")


def decode_text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")
