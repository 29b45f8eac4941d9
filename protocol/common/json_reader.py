"""An incremental JSON parser for request bodies.

It rejects what could not be stored or sent to a worker unchanged: NaN, lone surrogates, duplicate keys, integers past
64 bits and deep nesting. It builds on the standard library's parser because that is lenient, so that the error can name
the field at fault. That parser is never given much more than one value, so a 64 MB batch holds the GIL no longer than
its largest item does.
"""

import codecs
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from slackwater.core.errors import Kind, RequestError
from slackwater.core.settings import Settings
from slackwater.protocol.common.field_errors import FieldPath, field_error, printable
from slackwater.protocol.common.limits import MB

_WINDOW = 1 << 15
_MAX_FIELDS = 256
# A literal or an escape that the window cuts short is reported at most this far before the cut.
_LONGEST_TOKEN = 16
_SPACE = re.compile(r"[ \t\r\n]*")
_SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_UNICODE = "holds a lone surrogate or bytes that are not UTF-8; send valid Unicode as UTF-8"
_TOO_MANY_DIGITS = "holds a whole number that does not fit in 64 bits; send a smaller one"


def read_object(
    chunks: Iterable[bytes],
    settings: Settings,
    on_item: Callable[[int, Any], None] | None = None,
    within: str | None = None,
) -> dict[str, Any]:
    """Parse a JSON object whose every value is finite, valid Unicode, and within the limits.

    With `on_item`, the items of a `requests` list are handed over one by one and left out of the result. The
    fields of the object named `within` are read as if they stood beside it.
    """
    return _Reader(chunks, settings).body(on_item, within)


def read_line(line: str, settings: Settings) -> Any:
    """Parse one line of JSONL with the checks of `read_object`. The line has no white space around it."""
    try:
        value, end = _parse(line)
    except json.JSONDecodeError as error:
        raise _not_json(error.msg.lower().removesuffix(" at"), error.pos) from None
    except (ValueError, RecursionError):
        raise _not_json("a number or nesting past the limits", 0) from None
    if end < len(line):
        raise _not_json("more text after the value", end)
    _check(value, (), settings.max_json_depth)
    return value


def _not_json(what: str, at: int) -> RequestError:
    return RequestError(
        Kind.INVALID_REQUEST, f"The line is not valid JSON ({what} at character {at}); put one request on each line."
    )


@dataclass(frozen=True, slots=True)
class _DuplicateKey:
    """Stands in for an object that has `key` twice."""

    key: str


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | _DuplicateKey:
    fields = dict(pairs)
    if len(fields) == len(pairs):
        return fields
    return _DuplicateKey(Counter(key for key, _ in pairs).most_common(1)[0][0])


_parse = json.JSONDecoder(object_pairs_hook=_object).raw_decode


def _duplicate_key(path: FieldPath, key: str) -> RequestError:
    return field_error(path, f"has the key `{printable(key)}` twice; send it once")


def _too_deep(path: FieldPath, max_depth: int) -> RequestError:
    return field_error(path[:3], f"is nested more than {max_depth} levels deep; flatten it")


def _check(value: Any, path: FieldPath, max_depth: int) -> None:
    kind = type(value)
    if kind is str:
        if not value.isascii() and _SURROGATE.search(value):
            raise field_error(path, _NOT_UNICODE)
    elif kind is dict or kind is list:
        if len(path) >= max_depth:
            raise _too_deep(path, max_depth)
        for key, child in value.items() if kind is dict else enumerate(value):
            if isinstance(key, str) and not key.isascii():
                _check(key, (*path, key), max_depth)
            if type(child) is not str or not child.isascii():
                _check(child, (*path, key), max_depth)
    elif kind is int:
        if not -(1 << 63) <= value < 1 << 63:
            raise field_error(path, _TOO_MANY_DIGITS)
    elif kind is float:
        if not math.isfinite(value):
            raise field_error(path, "is NaN or infinite; send a finite number")
    elif kind is _DuplicateKey:
        raise _duplicate_key(path, value.key)


class _Reader:
    def __init__(self, chunks: Iterable[bytes], settings: Settings) -> None:
        self._settings = settings
        self._windows = (chunk[at : at + _WINDOW] for chunk in chunks for at in range(0, len(chunk), _WINDOW))
        # Bytes that are not UTF-8 become lone surrogates, which `_check` then finds in their field.
        self._decode = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape").decode
        self._text = ""
        self._at = 0
        self._dropped = 0
        self._ended = False
        self._chars_left = settings.max_request_mb * MB
        """Characters left for everything outside the items of `requests`."""

    def body(self, on_item: Callable[[int, Any], None] | None, within: str | None) -> dict[str, Any]:
        fields = self._fields(on_item, within)
        if self._peek():
            raise self._malformed((), "more text after the closing brace", self._at)
        return fields

    def _fields(self, on_item: Callable[[int, Any], None] | None, within: str | None) -> dict[str, Any]:
        if not self._take("{"):
            raise field_error((), 'must be a JSON object, such as {"prompt": "Hello"}')
        fields: dict[str, Any] = {}
        more = not self._take("}")
        while more:
            if self._peek() != '"':
                raise self._malformed((), "expecting a field name in double quotes", self._at)
            key = self._field(())
            if key in fields:
                raise _duplicate_key((), key)
            if len(fields) >= _MAX_FIELDS:
                raise field_error((), f"has more than {_MAX_FIELDS} fields; leave out those that are not needed")
            if not self._take(":"):
                raise self._malformed((), "expecting ':'", self._at)
            if key == within:
                fields, within = self._fields(on_item, None) | fields, None
            elif key == "requests" and on_item and self._take("["):
                self._items(on_item)
                fields[key] = []
            else:
                fields[key] = self._field((key,))
            more = self._more("}", ())
        return fields

    def _items(self, on_item: Callable[[int, Any], None]) -> None:
        limit = self._settings.max_batch_requests
        index = 0
        more = not self._take("]")
        while more:
            if index == limit:
                problem = f"has more than {limit:,} items; split it into several batches"
                raise field_error(("requests",), problem, Kind.TOO_LARGE)
            on_item(index, self._value(("requests", index), self._settings.max_request_mb * MB)[0])
            more = self._more("]", ("requests",))
            index += 1

    def _field(self, path: FieldPath) -> Any:
        value, size = self._value(path, self._chars_left)
        self._chars_left -= size
        return value

    def _value(self, path: FieldPath, max_chars: int) -> tuple[Any, int]:
        """The next value and its length in characters."""
        self._peek()
        while True:
            edge = math.inf if self._ended else len(self._text) - _LONGEST_TOKEN
            try:
                value, end = _parse(self._text, self._at)
                if end < edge:
                    break
            except json.JSONDecodeError as error:
                if self._ended or not (error.pos >= edge or error.msg.startswith("Unterminated string")):
                    raise self._malformed(path, error.msg.lower().removesuffix(" at"), error.pos) from None
            except ValueError:
                raise field_error(path, _TOO_MANY_DIGITS) from None
            except RecursionError:
                raise _too_deep(path, self._settings.max_json_depth) from None
            if edge - self._at > max_chars:
                raise self._too_large(path)
            self._read_more()
        size, self._at = end - self._at, end
        if size > max_chars:
            raise self._too_large(path)
        _check(value, path, self._settings.max_json_depth)
        return value, size

    def _read_more(self) -> None:
        """Drop what has been read and at least double the rest, so that parsing again stays linear in all."""
        parts = [self._text[self._at :]]
        wanted = max(len(parts[0]), _WINDOW)
        while wanted > 0 and not self._ended:
            window = next(self._windows, b"")
            self._ended = not window
            parts.append(self._decode(window, self._ended))
            wanted -= len(parts[-1])
        self._text, self._dropped, self._at = "".join(parts), self._dropped + self._at, 0

    def _peek(self) -> str:
        """Skip white space and return the next character, or nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space is not None, "the pattern matches the empty string"
            self._at = space.end()
            if self._at < len(self._text) or self._ended:
                return self._text[self._at : self._at + 1]
            self._read_more()

    def _take(self, char: str) -> bool:
        found = self._peek() == char
        self._at += found
        return found

    def _more(self, closer: str, path: FieldPath) -> bool:
        if self._take(","):
            return True
        if self._take(closer):
            return False
        raise self._malformed(path, f"expecting ',' or '{closer}'", self._at)

    def _malformed(self, path: FieldPath, what: str, at: int) -> RequestError:
        return field_error(path, f"is not valid JSON ({what} at character {self._dropped + at}); correct it there")

    def _too_large(self, path: FieldPath) -> RequestError:
        problem = f"is past the limit of {self._settings.max_request_mb} MB for one request; shorten it"
        return field_error(path, problem, Kind.TOO_LARGE)
