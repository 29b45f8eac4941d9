"""Everything that the store keeps as bytes. `core.records` spells out the fields.

The first byte of a payload or a result names its format, so that a later one can live beside it.
"""

from contextlib import suppress
from typing import Any

import msgspec

from slackwater.core import records
from slackwater.core.activity import Snapshot
from slackwater.core.errors import Failure, Kind, SlackwaterError
from slackwater.core.events import BudgetState
from slackwater.core.models import Capabilities, Controls, Prices
from slackwater.core.records import REQUEST_VERSION as REQUEST_VERSION
from slackwater.core.records import request_version as request_version
from slackwater.core.requests import EncodeRequest, Request
from slackwater.core.results import Generation, PoolingOutput, RequestOutput, invalid_result, invalid_value
from slackwater.core.versions import unknown_field, without_unused_fields
from slackwater.store.salvage import repair
from slackwater.store.types import Outcome

MAX_RESULT_BYTES = 256 << 20
"""Both databases refuse a value of 1 GB, which would fail the whole flush."""

_GENERATE_REQUEST, _GENERATION, _FAILURE, _ENCODE_REQUEST, _POOLING_OUTPUT = b"\x01", b"\x02", b"\x03", b"\x04", b"\x05"

# Requests are JSON, which carries a client's integers at any size. Results are MessagePack, which carries -inf.
_requests: dict[bytes, type[Any]] = {
    _GENERATE_REQUEST: records.GenerateRequestRecord,
    _ENCODE_REQUEST: records.EncodeRequestRecord,
}
_outcomes: dict[bytes, msgspec.msgpack.Decoder[Any]] = {
    _GENERATION: msgspec.msgpack.Decoder(records.GenerationRecord),
    _POOLING_OUTPUT: msgspec.msgpack.Decoder(records.PoolingOutputRecord),
    _FAILURE: msgspec.msgpack.Decoder(records.FailureRecord),
}
_DAMAGE = (msgspec.DecodeError, RecursionError, ValueError)
_UNREADABLE_RESULT = Failure(Kind.INTERNAL, "The stored result is damaged, or from a newer release of Slackwater.")
_UNREADABLE_REQUEST = Failure(Kind.INTERNAL, "The stored request is damaged and cannot be read; submit it again.")


class _Message(msgspec.Struct):
    message: str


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
    if not tag or tag in _outcomes:
        return _UNREADABLE_REQUEST
    if (kind := _requests.get(tag)) is None:
        raise UnknownFormat(f"the format tag 0x{tag.hex()}")
    try:
        parsed = msgspec.json.decode(memoryview(body)[1:])
        if (path := unknown_field(kind, parsed)) is not None:
            raise UnknownFormat(f"the field {path[:100]!r}")
        request: Request = msgspec.convert(parsed, kind, str_keys=True).load()
    except _DAMAGE:
        return _UNREADABLE_REQUEST
    return request


def encode_outcome(outcome: Outcome) -> tuple[Outcome, bytes]:
    """The outcome as it will be read back, and its bytes.

    One that could not be read back or counted becomes its item's failure, so that it harms no other in its flush.
    """
    try:
        body = _encode_outcome(outcome)
        # The types are checked by reading the bytes back, which is quicker than a walk through them in Python.
        _outcomes[body[:1]].decode(memoryview(body)[1:])
    except (msgspec.MsgspecError, AttributeError, OverflowError, TypeError, ValueError) as error:
        return encode_outcome(invalid_result(ascii(str(error))[1:-1]))
    if len(body) > MAX_RESULT_BYTES:
        limit = f"{MAX_RESULT_BYTES >> 20} MB"
        return encode_outcome(Failure(Kind.TOO_LARGE, f"The result is past the limit of {limit}; ask for less."))
    if not isinstance(outcome, Failure) and (cause := invalid_value(outcome)):
        return encode_outcome(invalid_result(cause))
    return outcome, body


def _encode_outcome(outcome: Outcome) -> bytes:
    if isinstance(outcome, Generation):
        return _GENERATION + msgspec.msgpack.encode(without_unused_fields(records.GenerationRecord.of(outcome)))
    if isinstance(outcome, PoolingOutput):
        return _POOLING_OUTPUT + msgspec.msgpack.encode(records.PoolingOutputRecord.of(outcome))
    return _FAILURE + msgspec.msgpack.encode(records.FailureRecord.of(outcome))


def decode_outcome(body: bytes) -> Outcome:
    """It never raises: a row that cannot be read gives a failure, so that the rest of its page can be."""
    tag = body[:1]
    if tag not in (_GENERATION, _POOLING_OUTPUT):
        return decode_failure(body)
    decoder, packed = _outcomes[tag], memoryview(body)[1:]
    try:
        try:
            output: RequestOutput = decoder.decode(packed).load()
        except msgspec.ValidationError:
            output = msgspec.convert(repair(msgspec.msgpack.decode(packed)), decoder.type).load()
    except (*_DAMAGE, LookupError, TypeError):
        return _UNREADABLE_RESULT
    whole = output.choices if isinstance(output, Generation) else all(len(each) % 4 == 0 for each in output.vectors)
    return output if whole else _UNREADABLE_RESULT


def decode_failure(body: bytes) -> Failure:
    """It never raises. A kind that a newer release added is read as `Kind.INTERNAL`, with its own message."""
    if body[:1] != _FAILURE:
        return _UNREADABLE_RESULT
    with suppress(*_DAMAGE):
        failure: Failure = _outcomes[_FAILURE].decode(body[1:]).load()
        return failure
    with suppress(*_DAMAGE):
        return Failure(Kind.INTERNAL, msgspec.msgpack.decode(body[1:], type=_Message).message)
    return _UNREADABLE_RESULT


def encode_capabilities(capabilities: Capabilities) -> bytes:
    return msgspec.json.encode(without_unused_fields(records.CapabilitiesRecord.of(capabilities)))


def decode_capabilities(stored: bytes | None) -> Capabilities:
    return msgspec.json.decode(stored or b"{}", type=records.CapabilitiesRecord).load()


def encode_controls(controls: Controls) -> bytes:
    return msgspec.json.encode(without_unused_fields(records.ControlsRecord.of(controls)))


def decode_controls(stored: bytes) -> Controls:
    return msgspec.json.decode(stored, type=records.ControlsRecord).load()


def encode_prices(prices: Prices | None) -> bytes | None:
    return msgspec.json.encode(records.PricesRecord.of(prices)) if prices else None


def decode_prices(stored: bytes | None) -> Prices | None:
    return msgspec.json.decode(stored, type=records.PricesRecord).load() if stored else None


def encode_snapshot(snapshot: Snapshot) -> bytes:
    return msgspec.json.encode(without_unused_fields(records.SnapshotRecord.of(snapshot)))


def decode_snapshot(stored: bytes | None) -> Snapshot | None:
    return msgspec.json.decode(stored, type=records.SnapshotRecord).load() if stored else None


def encode_budget_state(state: BudgetState) -> bytes:
    return msgspec.json.encode(state)


def decode_budget_state(stored: bytes | None) -> BudgetState | None:
    return msgspec.json.decode(stored, type=BudgetState) if stored else None


def encode_text(text: str) -> bytes:
    """Any string at all, even one with NUL or half of a surrogate pair."""
    return text.encode(errors="surrogatepass")


def decode_text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")
