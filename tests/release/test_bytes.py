"""The stored format and the gateway-to-worker wire, byte for byte as 73b6fa9 wrote them."""

import itertools
import json
from dataclasses import fields, is_dataclass
from enum import EnumType
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import msgspec
import pytest

from slackwater.core.activity import Snapshot
from slackwater.core.errors import Failure
from slackwater.core.models import Capabilities, Controls, Prices
from slackwater.core.requests import EncodeRequest, GenerateRequest
from slackwater.core.results import Delta, Generation, PoolingOutput
from slackwater.protocol.internal import Call, FrameReader, decode_call, encode_call, encode_frame
from slackwater.store import codec
from tests.release import samples
from tests.release.installation import DATA

RELEASED = json.loads((DATA / "bytes.json").read_text())
CODECS = {
    "request": (codec.encode_request, codec.decode_request),
    "outcome": (lambda outcome: codec.encode_outcome(outcome)[1], codec.decode_outcome),
    "call": (encode_call, lambda body: decode_call(body, "/generate" if b"sampling" in body else "/encode")),
    "frame": (encode_frame, lambda body: FrameReader().feed(body)[0]),
    "controls": (codec.encode_controls, codec.decode_controls),
    "prices": (codec.encode_prices, codec.decode_prices),
    "abilities": (codec.encode_capabilities, codec.decode_capabilities),
    "snapshot": (codec.encode_snapshot, codec.decode_snapshot),
}
SAMPLES = {
    "request": samples.REQUESTS,
    "outcome": samples.OUTCOMES,
    "call": samples.CALLS,
    "frame": samples.FRAMES,
    "controls": {"": samples.CONTROLS},
    "prices": {"": samples.PRICES},
    "abilities": {"": samples.CAPABILITIES},
    "snapshot": {"": samples.SNAPSHOT},
}


@pytest.mark.parametrize("name", RELEASED)
def test_bytes_are_written_and_read_as_the_release_did(name):
    group, _, sample = name.partition(": ")
    (encode, decode), value = CODECS[group], SAMPLES[group][sample]
    released = RELEASED[name].encode().decode("unicode_escape").encode("latin-1")
    assert encode(value) == released
    assert decode(released) == value


def filled(kind, numbers, default=None):
    """A value of the type in which no field has its default."""
    origin, arguments = get_origin(kind), get_args(kind)
    if is_dataclass(kind):
        return kind(**{field.name: filled(field.type, numbers, field.default) for field in fields(kind)})
    if hasattr(kind, "_fields"):
        return kind(*(filled(each, numbers) for each in kind.__annotations__.values()))
    if origin in (Union, UnionType):
        return filled(arguments[0], numbers, default)
    if origin is Literal or isinstance(kind, EnumType):
        return next(each for each in arguments or kind if each != default)
    if origin in (tuple, list):
        return origin(filled(each, numbers) for each in arguments if each is not ...)
    if origin is dict:
        return {filled(arguments[0], numbers): filled(arguments[1], numbers)}
    if kind is bool:
        return default is not True
    return {Any: str, bytes: lambda number: b"%d" % number}.get(kind, kind)(next(numbers))


@pytest.mark.parametrize(
    ("group", "kind"),
    [
        ("request", GenerateRequest),
        ("request", EncodeRequest),
        ("outcome", Generation),
        ("outcome", PoolingOutput),
        ("outcome", Failure),
        ("frame", Delta),
        ("controls", Controls),
        ("prices", Prices),
        ("abilities", Capabilities),
        ("snapshot", Snapshot),
    ],
)
def test_no_field_of_a_core_type_is_left_out_of_its_record(group, kind):
    (encode, decode), value = CODECS[group], filled(kind, itertools.count(1000))
    assert decode(encode(value)) == value


def test_no_field_of_a_call_is_left_off_the_wire():
    numbers, (encode, decode) = itertools.count(1000), CODECS["call"]
    _, *others = msgspec.structs.fields(Call)
    call = Call(GenerateRequest(), *(filled(field.type, numbers, field.default) for field in others))
    assert decode(encode(call)) == call


def test_fields_that_older_bytes_lack_take_their_defaults():
    assert codec.decode_controls(b"{}") == Controls()
    assert codec.decode_capabilities(None) == Capabilities()
    assert codec.decode_request(b'\x01{"text":"a","sampling":{}}') == GenerateRequest(text="a")
