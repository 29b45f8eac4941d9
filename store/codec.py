"""Payloads and results as bytes. The first byte names the format, so that a later one can live beside it."""

from typing import Any

import msgspec

from slackwater.core.errors import Failure, Kind
from slackwater.core.requests import EncodeRequest, GenerateRequest, Request
from slackwater.core.results import Encoding, Generation
from slackwater.store.types import Outcome

# Requests are JSON, which carries a client's integers at any size. Results are MessagePack, which carries -inf.
_FAILURE = b"\x03"
_TAGS = {GenerateRequest: b"\x01", Generation: b"\x02", Failure: _FAILURE, EncodeRequest: b"\x04", Encoding: b"\x05"}

_requests: dict[bytes, msgspec.json.Decoder[Any]] = {
    _TAGS[kind]: msgspec.json.Decoder(kind) for kind in (GenerateRequest, EncodeRequest)
}
_answers: dict[bytes, msgspec.msgpack.Decoder[Any]] = {
    _TAGS[kind]: msgspec.msgpack.Decoder(kind) for kind in (Generation, Encoding)
}
_failure = msgspec.msgpack.Decoder(Failure)
_UNREADABLE = Failure(Kind.INTERNAL, "This version of Slackwater cannot read the stored request; submit it again.")


def encode_request(request: Request | Failure) -> bytes:
    """The prompt comes first, so requests that share a prefix share their first bytes."""
    if isinstance(request, Failure):
        return encode_outcome(request)[1]
    return _TAGS[type(request)] + msgspec.json.encode(request)


def decode_request(body: bytes) -> Request | Failure:
    """A payload that cannot be read gives its item's failure, so that it cannot block the items behind it."""
    if body[:1] == _FAILURE:
        return decode_failure(body)
    try:
        request: Request = _requests[body[:1]].decode(body[1:])
    except (KeyError, msgspec.DecodeError, UnicodeDecodeError):
        return _UNREADABLE
    return request


def encode_outcome(outcome: Outcome) -> tuple[Outcome, bytes]:
    """The outcome as it will be read back, and its bytes. One that cannot be kept must not fail a whole flush."""
    try:
        return outcome, _TAGS[type(outcome)] + msgspec.msgpack.encode(outcome)
    except UnicodeEncodeError:
        return encode_outcome(Failure(Kind.INTERNAL, "The result was not valid Unicode and could not be stored."))


def decode_outcome(body: bytes) -> Outcome:
    return decoder.decode(body[1:]) if (decoder := _answers.get(body[:1])) else decode_failure(body)


def decode_failure(body: bytes) -> Failure:
    assert body[:1] == _FAILURE, "the schema's version rules out formats that this code does not know"
    return _failure.decode(body[1:])


def encode_text(text: str) -> bytes:
    """Any string at all, even one with NUL or half of a surrogate pair."""
    return text.encode(errors="surrogatepass")


def decode_text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")
