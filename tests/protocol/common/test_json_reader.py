"""Reading JSON a window at a time."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slackwater.core.errors import Kind, RequestError
from slackwater.core.settings import Settings
from slackwater.protocol.common import json_reader
from slackwater.protocol.common.json_reader import read_line, read_object
from slackwater.protocol.common.limits import MB

values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(-1e300, 1e300) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=4), inner, max_size=4),
    max_leaves=10,
)


def refused(body, **limits):
    with pytest.raises(RequestError) as caught:
        read_object([body], Settings(**limits), lambda *_: None)
    return caught.value.failure


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(values, max_size=4), values, st.integers(1, 40), st.booleans(), st.sampled_from([None, 1]))
def test_valid_json_is_read_whole_wherever_the_window_cuts_it(items, other, window, ensure_ascii, indent):
    body = json.dumps({"a": other, "requests": items, "z": other}, ensure_ascii=ensure_ascii, indent=indent).encode()
    seen = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_reader, "_WINDOW", window)
        fields = read_object([b"\xef\xbb\xbf", body], Settings(), lambda *item: seen.append(item))
    assert (fields, seen) == ({"a": other, "requests": [], "z": other}, list(enumerate(items)))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    values,
    st.integers(0, 200),
    st.integers(0, 2),
    st.sampled_from([b"", b"\xff", *(b"%c" % c for c in b'{}[]",:\\1')]),
    st.sampled_from([7, 1000]),
)
def test_damaged_json_is_refused_or_read_as_the_standard_library_reads_it(value, at, removed, inserted, window):
    body = json.dumps({"requests": [value, 1], "a": value}).encode()
    at %= len(body)
    body = body[:at] + inserted + body[at + removed :]
    items = []
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(json_reader, "_WINDOW", window)
            fields = read_object([body], Settings(), lambda _, item: items.append(item))
    except RequestError as error:
        assert error.failure.message.isprintable()
    else:
        assert (fields | {"requests": items} if items else fields) == json.loads(body)


@pytest.mark.parametrize(
    ("item", "param", "says"),
    [
        (b'{"top_p":NaN}', "requests[1].top_p", "finite"),
        (b'{"top_p":-Infinity}', "requests[1].top_p", "finite"),
        (b'{"top_p":1e999}', "requests[1].top_p", "finite"),
        (b'{"seed":9223372036854775808}', "requests[1].seed", "64 bits"),
        (b'{"seed":' + b"9" * 5000 + b"}", "requests[1]", "64 bits"),
        (b'{"messages":[{"content":"\\ud83d"}]}', "requests[1].messages[0].content", "surrogate"),
        (b'{"\\udc00":1}', "requests[1].\\udc00", "surrogate"),
        (b'{"prompt":"caf\xe9"}', "requests[1].prompt", "UTF-8"),
        (b'{"logit_bias":{"7":1,"7":2}}', "requests[1].logit_bias", "`7` twice"),
        (b'{"a":' + b"[" * 70 + b"]" * 70 + b"}", "requests[1].a", "64 levels"),
        (b"[" * 50_000, "requests[1]", "64 levels"),
        (b'{"prompt":"a",}', "requests[1]", "at character 30"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_carried_is_refused_by_item_and_field(item, param, says):
    failure = refused(b'{"requests":[{},' + item + b"]}")
    assert (failure.kind, failure.param) == (Kind.INVALID_REQUEST, param)
    assert says in failure.message


def test_limits_are_exact():
    assert read_object([b'{"a":[[1]]}'], Settings(max_json_depth=3)) == {"a": [[1]]}
    assert "2 levels" in refused(b'{"a":[[1]]}', max_json_depth=2).message
    assert read_object([b'{"requests":[1,2]}'], Settings(max_batch_requests=2), lambda *_: None) == {"requests": []}
    assert refused(b'{"requests":[1,2,3]}', max_batch_requests=2).kind is Kind.TOO_LARGE


def test_size_limit_covers_a_requests_fields_together_and_a_batchs_items_apart():
    half = b'"' + b"a" * (MB // 2) + b'"'
    assert refused(b'{"a":%b,"b":%b}' % (half, half), max_request_mb=1).kind is Kind.TOO_LARGE
    assert read_object([b'{"requests":[%b,%b,%b]}' % (half, half, half)], Settings(max_request_mb=1), lambda *_: None)


def test_reading_stops_at_the_first_fault():
    chunks = iter([b'{"requests":[{oops},', *[b"{}," * 20_000] * 100])
    with pytest.raises(RequestError):
        read_object(chunks, Settings(), lambda *_: None)
    assert len(list(chunks)) > 95


@pytest.mark.parametrize("value", [b"[]", b'{"role":"user","content":"a"}', b'"ab"', b"1,null"])
def test_too_many_values_are_refused_before_the_rest_is_read(value):
    chunks = iter([b'{"ignored":[', *[(value + b",") * 2000] * 100])
    with pytest.raises(RequestError, match="`ignored` is past the limit of 10,000 JSON values") as caught:
        read_object(chunks, Settings(max_json_values=10_000))
    assert caught.value.failure.kind is Kind.TOO_LARGE
    assert len(list(chunks)) > 80


@pytest.mark.parametrize("window", [3, 1000])
def test_value_limit_is_exact_for_each_item_and_line_and_spares_numbers(monkeypatch, window):
    monkeypatch.setattr(json_reader, "_WINDOW", window)
    item = json.dumps({"a": [None, "b", {}, *[1, 2.5] * 30], "c": True})
    body = f'{{"requests":[{item},{item}]}}'.encode()
    assert read_object([body], Settings(max_json_values=8), lambda *_: None) == {"requests": []}
    assert refused(body, max_json_values=7).param == "requests[0]"
    assert read_line(item, Settings(max_json_values=8)) == json.loads(item)
    with pytest.raises(RequestError, match="7 JSON values"):
        read_line(item, Settings(max_json_values=7))


@pytest.mark.parametrize("number", [b"1e999", b"-1e999", b"9223372036854775808", b"9" * 5000, b"01", b"1,", b"-"])
def test_bad_number_in_a_long_list_is_refused(number):
    ids = b"17," * 20_000
    assert refused(b'{"prompt":[%b%b,%b1]}' % (ids, number, ids)).kind is Kind.INVALID_REQUEST


def test_no_shape_makes_one_call_of_the_parser_long_or_all_of_them_many_times_the_body(monkeypatch):
    parse, parsed = json_reader._parse, []

    def counting(text, at=0):
        end = len(text)
        try:
            value, end = parse(text, at)
            return value, end
        finally:
            if text[at] != '"':
                parsed.append(end - at)

    monkeypatch.setattr(json_reader, "_parse", counting)
    nested = "[" * 60 + "0," * 40_000 + "0" + "]" * 60
    body = f'{{"a":["{"a" * 600_000}",[{",".join([nested] * 6)}]]}}'
    assert read_object([body.encode()], Settings()) == json.loads(body)
    assert max(parsed) <= 3 * json_reader._WINDOW
    assert sum(parsed) < 4 * len(body)
