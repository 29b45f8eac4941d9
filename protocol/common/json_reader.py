"""An incremental JSON parser for request bodies.

It rejects what could not be stored or sent to a worker unchanged: NaN, lone surrogates, duplicate keys, integers past
64 bits and deep nesting. It builds on the standard library's parser because that is lenient, so that the error can name
the field at fault. That parser is given a window of text or one long string at a time, so no body holds the GIL for
long, and one with too many values is refused before the rest of it is built.
"""

import codecs
import json
import math
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from slackwater.core.errors import Kind, RequestError
from slackwater.core.settings import Settings
from slackwater.protocol.common.field_errors import FieldPath, field_error, printable
from slackwater.protocol.common.limits import MB

_WINDOW = 1 << 15
_MAX_FIELDS = 256
_INT64 = 1 << 63
# A literal or an escape that the window cuts short is reported at most this far before the cut.
_LONGEST_TOKEN = 16
# Each level of a value that the window cuts would parse the window again. After this many, only scalars are tried.
_MAX_CUTS = 4
_CLOSERS = {"{": "}", "[": "]", '"': '"'}
_NUMBERS = re.compile(r"[-0-9][-+.eE0-9, \t\r\n]*(?=,)")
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
    if isinstance(chunks, list) and len(chunks) == 1:
        fields = _read_at_once(chunks[0], settings)
        if fields and within not in fields and "requests" not in fields:
            return fields
    return _Reader(_decoded(chunks), settings).body(on_item, within)


def _read_at_once(data: bytes, settings: Settings) -> dict[str, Any] | None:
    """A short and valid body needs no windows. For any other this gives None, and `_Reader` names the fault."""
    if len(data) <= _WINDOW:
        with suppress(ValueError, RecursionError, RequestError):
            value, end = _parse(text := data.decode().rstrip(" \t\r\n"))
            whole = end == len(text) and type(value) is dict and len(value) <= _MAX_FIELDS
            if whole and _check(value, (), settings.max_json_depth) <= settings.max_json_values:
                return dict(value)
    return None


def read_line(line: str, settings: Settings) -> Any:
    """Parse one line of JSONL with the checks of `read_object`."""
    return _LineReader((line[at : at + _WINDOW] for at in range(0, len(line), _WINDOW)), settings).line()


def _decoded(chunks: Iterable[bytes]) -> Iterator[str]:
    """Bytes that are not UTF-8 become lone surrogates, which `_check` then finds in their field."""
    decode = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape").decode
    for chunk in chunks:
        for at in range(0, len(chunk), _WINDOW):
            yield decode(chunk[at : at + _WINDOW])
    yield decode(b"", True)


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


def _check(value: Any, path: FieldPath, max_depth: int) -> int:
    """Returns how many values count toward `max_json_values`: all but numbers, with keys."""
    kind = type(value)
    if kind is str:
        if not value.isascii() and _SURROGATE.search(value):
            raise field_error(path, _NOT_UNICODE)
    elif kind is dict or kind is list:
        if len(path) >= max_depth:
            raise _too_deep(path, max_depth)
        count = 1 + len(value) * (kind is dict)
        for key, child in value.items() if kind is dict else enumerate(value):
            if isinstance(key, str) and not key.isascii():
                _check(key, (*path, key), max_depth)
            count += 1 if type(child) is str and child.isascii() else _check(child, (*path, key), max_depth)
        return count
    elif kind is int:
        if not -_INT64 <= value < _INT64:
            raise field_error(path, _TOO_MANY_DIGITS)
        return 0
    elif kind is float:
        if not math.isfinite(value):
            raise field_error(path, "is NaN or infinite; send a finite number")
        return 0
    elif kind is _DuplicateKey:
        raise _duplicate_key(path, value.key)
    return 1


@dataclass(slots=True)
class _Allowance:
    """What one request may still take."""

    chars: int
    values: int


class _Reader:
    def __init__(self, windows: Iterator[str], settings: Settings) -> None:
        self._settings = settings
        self._windows = windows
        self._unread: deque[str] = deque()
        self._text = ""
        self._at = 0
        self._dropped = 0
        self._ended = False
        self._cuts = 0
        self._guessed = False
        self._left = self._allowance()
        """For the item being read, or else for everything outside the items of `requests`."""
        self._field_path: FieldPath = ()
        """The item or the top-level field being read."""
        self._field_end = math.inf
        """The position in the whole text past which that item or field is too large."""

    def _allowance(self) -> _Allowance:
        return _Allowance(self._settings.max_request_mb * MB, self._settings.max_json_values)

    def body(self, on_item: Callable[[int, Any], None] | None, within: str | None) -> dict[str, Any]:
        fields = self._fields(on_item, within)
        if self._peek():
            raise self._malformed("more text after the closing brace", self._at)
        return fields

    def _fields(self, on_item: Callable[[int, Any], None] | None, within: str | None) -> dict[str, Any]:
        if not self._take("{"):
            raise field_error((), 'must be a JSON object, such as {"prompt": "Hello"}')
        fields: dict[str, Any] = {}
        more = not self._take("}")
        while more:
            self._expect_key()
            key = self._field(())
            if key in fields:
                raise _duplicate_key((), key)
            if len(fields) >= _MAX_FIELDS:
                raise field_error((), f"has more than {_MAX_FIELDS} fields; leave out those that are not needed")
            self._expect_colon()
            if key == within:
                fields, within = self._fields(on_item, None) | fields, None
            elif key == "requests" and on_item and self._take("["):
                self._items(on_item)
                fields[key] = []
            else:
                fields[key] = self._field((key,))
            self._field_path = ()
            more = self._more("}")
        return fields

    def _items(self, on_item: Callable[[int, Any], None]) -> None:
        limit, outside = self._settings.max_batch_requests, self._left
        index = 0
        more = not self._take("]")
        while more:
            if index == limit:
                problem = f"has more than {limit:,} items; split it into several batches"
                raise field_error(("requests",), problem, Kind.TOO_LARGE)
            self._left = self._allowance()
            on_item(index, self._field(("requests", index)))
            self._field_path = ("requests",)
            more = self._more("]")
            index += 1
        self._left = outside

    def _field(self, path: FieldPath) -> Any:
        """An item, or a key or a value at the top of the body."""
        self._peek()
        self._field_path, self._field_end = path, (end := self._dropped + self._at + self._left.chars)
        value = self._value(path)
        self._left.chars, self._field_end = end - self._dropped - self._at, math.inf
        if self._left.chars < 0:
            raise self._too_large()
        return value

    def _value(self, path: FieldPath) -> Any:
        opener = self._peek()
        nested = opener in ("{", "[")
        if nested and len(self._text) - self._at > 3 * _WINDOW:
            self._put_back()
        while not (nested and self._cuts >= _MAX_CUTS):
            edge = math.inf if self._ended else len(self._text) - _LONGEST_TOKEN
            try:
                value, end = _parse(self._text, self._at)
                if end < edge:
                    self._at = end
                    self._count(_check(value, path, self._settings.max_json_depth))
                    return value
            except json.JSONDecodeError as error:
                if self._ended or not (error.pos >= edge or error.msg.startswith("Unterminated string")):
                    raise self._malformed(error.msg.lower().removesuffix(" at"), error.pos) from None
            except ValueError:
                raise field_error(self._field_path, _TOO_MANY_DIGITS) from None
            except RecursionError:
                raise _too_deep(self._field_path, self._settings.max_json_depth) from None
            if nested:
                self._cuts += 1
                break
            if self._dropped + edge > self._field_end:
                raise self._too_large()
            self._read_more()
        if len(path) >= self._settings.max_json_depth:
            raise _too_deep(path, self._settings.max_json_depth)
        self._count(1)
        self._at += 1
        return self._rest_of_object(path) if opener == "{" else self._rest_of_array(path)

    def _rest_of_object(self, path: FieldPath) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        more = not self._take("}")
        while more:
            self._expect_key()
            if (key := self._value(path)) in fields:
                raise _duplicate_key(path, key)
            self._expect_colon()
            fields[key] = self._value((*path, key))
            more = self._more("}")
        return fields

    def _rest_of_array(self, path: FieldPath) -> list[Any]:
        values: list[Any] = []
        more = not self._take("]")
        while more:
            if numbers := self._numbers():
                if min(numbers) < -_INT64 or max(numbers) >= _INT64:
                    for index, number in enumerate(numbers, len(values)):
                        _check(number, (*path, index), self._settings.max_json_depth)
                values += numbers
            elif run := self._run():
                max_depth = self._settings.max_json_depth
                self._count(sum(_check(each, (*path, at), max_depth) for at, each in enumerate(run, len(values))))
                values += run
            else:
                values.append(self._value((*path, len(values))))
            more = self._more("]")
        return values

    def _numbers(self) -> list[float]:
        """The run of numbers that starts here, if there is one: token ids or an image's bytes come by the million."""
        self._peek()
        if not (run := _NUMBERS.match(self._text, self._at, self._at + _WINDOW)):
            return []
        try:
            numbers: list[float] = _parse(f"[{run[0]}]")[0]
        except json.JSONDecodeError as error:
            raise self._malformed(error.msg.lower(), self._at + error.pos - 1) from None
        except ValueError:
            raise field_error(self._field_path, _TOO_MANY_DIGITS) from None
        self._at = run.end()
        return numbers

    def _run(self) -> list[Any]:
        """Many elements in one call of the parser, by a guess at where one ends. It guesses once in each window."""
        if self._guessed or not (closer := _CLOSERS.get(self._peek())):
            return []
        self._guessed = True
        text = self._text[self._at : self._text.rfind(closer + ",", self._at, self._at + 2 * _WINDOW) + 1]
        try:
            run, end = _parse(f"[{text}]")
        except (ValueError, RecursionError):
            return []
        if end < len(text) + 2:
            return []
        self._at += len(text)
        return list(run)

    def _count(self, values: int) -> None:
        self._left.values -= values
        if self._left.values < 0:
            limit = f"{self._settings.max_json_values:,} JSON values (keys included, numbers not)"
            problem = f"is past the limit of {limit} for one request; send fewer"
            raise field_error(self._field_path, problem, Kind.TOO_LARGE)

    def _read_more(self) -> None:
        """Drop what has been read and at least double the rest, so that parsing again stays linear in all."""
        if self._dropped + self._at > self._field_end:
            raise self._too_large()
        parts = [self._text[self._at :]]
        wanted = max(len(parts[0]), _WINDOW)
        while wanted > 0 and not self._ended:
            window = self._unread.popleft() if self._unread else next(self._windows, None)
            self._ended = window is None
            parts.append(window or "")
            wanted -= len(parts[-1])
        self._text, self._dropped, self._at = "".join(parts), self._dropped + self._at, 0
        self._cuts, self._guessed = 0, False

    def _put_back(self) -> None:
        """Keep one window of the text. Reading a long string can bring in megabytes of what follows it."""
        text, cut = self._text, self._at + _WINDOW
        self._unread.extendleft(text[at : at + _WINDOW] for at in reversed(range(cut, len(text), _WINDOW)))
        self._text, self._dropped, self._at, self._ended = text[self._at : cut], self._dropped + self._at, 0, False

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

    def _expect_key(self) -> None:
        if self._peek() != '"':
            raise self._malformed("expecting a field name in double quotes", self._at)

    def _expect_colon(self) -> None:
        if not self._take(":"):
            raise self._malformed("expecting ':'", self._at)

    def _more(self, closer: str) -> bool:
        if self._take(","):
            return True
        if self._take(closer):
            return False
        raise self._malformed(f"expecting ',' or '{closer}'", self._at)

    def _malformed(self, what: str, at: int) -> RequestError:
        problem = f"is not valid JSON ({what} at character {self._dropped + at}); correct it there"
        return field_error(self._field_path, problem)

    def _too_large(self) -> RequestError:
        problem = f"is past the limit of {self._settings.max_request_mb} MB for one request; shorten it"
        return field_error(self._field_path, problem, Kind.TOO_LARGE)


class _LineReader(_Reader):
    def line(self) -> Any:
        value = self._field(())
        if self._peek():
            raise self._malformed("more text after the value", self._at)
        return value

    def _malformed(self, what: str, at: int) -> RequestError:
        where = f"{what} at character {self._dropped + at}"
        return RequestError(
            Kind.INVALID_REQUEST, f"The line is not valid JSON ({where}); put one request on each line."
        )
