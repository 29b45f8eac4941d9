"""Reads a client's JSON a window at a time, and refuses by name whatever could not be carried whole.

The standard library's parser is used because it is lenient: it lets NaN and lone surrogates through, so that the error
can name the field that holds them. It is never given much more than one value, so a 64 MB batch holds the interpreter
lock no longer than its largest item does.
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

Path = tuple[str | int, ...]
"""Where a value lies in a body: `("requests", 1, "messages")`."""

MB = 1 << 20
_WINDOW = 1 << 15
_MAX_FIELDS = 256
# A literal or an escape that the window cuts short is reported at most this far before the cut.
_LONGEST_TOKEN = 16
_SPACE = re.compile(r"[ \t\r\n]*")
_SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_UNICODE = "holds a lone surrogate or bytes that are not UTF-8; send valid Unicode as UTF-8"
_TOO_MANY_DIGITS = "holds a whole number that does not fit in 64 bits; send a smaller one"


def printable(text: str, limit: int = 80) -> str:
    """A client's text, short and safe enough to quote in a one-line message."""
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:limit])
    return shown + "..." if len(text) > limit else shown


def _spelled(path: Path) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{printable(step, 40)}" for step in path[:8])
    return "".join(steps).removeprefix(".")


def refusal(path: Path, problem: str, kind: Kind = Kind.INVALID_REQUEST) -> RequestError:
    """One sentence whose subject is the item and the field at `path`. `problem` is the rest, with the fix."""
    match path:
        case ():
            subject = "The body"
        case ("requests", int(index)):
            subject = f"Item {index} of `requests`"
        case ("requests", int(index), *_):
            subject = f"In item {index} of `requests`, `{_spelled(path[2:])}`"
        case _:
            subject = f"`{_spelled(path)}`"
    return RequestError(kind, f"{subject} {problem}.", _spelled(path) or None)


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
    """The same for one line of JSONL, which has no white space around it."""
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
class _Repeated:
    """Stands in for an object that has `key` twice."""

    key: str


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | _Repeated:
    fields = dict(pairs)
    if len(fields) == len(pairs):
        return fields
    return _Repeated(Counter(key for key, _ in pairs).most_common(1)[0][0])


_parse = json.JSONDecoder(object_pairs_hook=_object).raw_decode


def _repeated(path: Path, key: str) -> RequestError:
    return refusal(path, f"has the key `{printable(key)}` twice; send it once")


def _too_deep(path: Path, max_depth: int) -> RequestError:
    return refusal(path[:3], f"is nested more than {max_depth} levels deep; flatten it")


def _check(value: Any, path: Path, max_depth: int) -> None:
    kind = type(value)
    if kind is str:
        if not value.isascii() and _SURROGATE.search(value):
            raise refusal(path, _NOT_UNICODE)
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
            raise refusal(path, _TOO_MANY_DIGITS)
    elif kind is float:
        if not math.isfinite(value):
            raise refusal(path, "is NaN or infinite; send a finite number")
    elif kind is _Repeated:
        raise _repeated(path, value.key)


class _Reader:
    def __init__(self, chunks: Iterable[bytes], settings: Settings) -> None:
        self._settings = settings
        self._pieces = (chunk[at : at + _WINDOW] for chunk in chunks for at in range(0, len(chunk), _WINDOW))
        # Bytes that are not UTF-8 become lone surrogates, which `_check` then finds in their field.
        self._decode = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape").decode
        self._text = ""
        self._at = 0
        self._dropped = 0
        self._ended = False
        self._room = settings.max_request_mb * MB
        """Characters left for everything outside the items of `requests`."""

    def body(self, on_item: Callable[[int, Any], None] | None, within: str | None) -> dict[str, Any]:
        fields = self._fields(on_item, within)
        if self._peek():
            raise self._malformed((), "more text after the closing brace", self._at)
        return fields

    def _fields(self, on_item: Callable[[int, Any], None] | None, within: str | None) -> dict[str, Any]:
        if not self._take("{"):
            raise refusal((), 'must be a JSON object, such as {"prompt": "Hello"}')
        fields: dict[str, Any] = {}
        more = not self._take("}")
        while more:
            if self._peek() != '"':
                raise self._malformed((), "expecting a field name in double quotes", self._at)
            key = self._field(())
            if key in fields:
                raise _repeated((), key)
            if len(fields) >= _MAX_FIELDS:
                raise refusal((), f"has more than {_MAX_FIELDS} fields; leave out those that are not needed")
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
        most = self._settings.max_batch_requests
        index = 0
        more = not self._take("]")
        while more:
            if index == most:
                problem = f"has more than {most:,} items; split it into several batches"
                raise refusal(("requests",), problem, Kind.TOO_LARGE)
            on_item(index, self._value(("requests", index), self._settings.max_request_mb * MB)[0])
            more = self._more("]", ("requests",))
            index += 1

    def _field(self, path: Path) -> Any:
        value, size = self._value(path, self._room)
        self._room -= size
        return value

    def _value(self, path: Path, room: int) -> tuple[Any, int]:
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
                raise refusal(path, _TOO_MANY_DIGITS) from None
            except RecursionError:
                raise _too_deep(path, self._settings.max_json_depth) from None
            if edge - self._at > room:
                raise self._too_large(path)
            self._widen()
        size, self._at = end - self._at, end
        if size > room:
            raise self._too_large(path)
        _check(value, path, self._settings.max_json_depth)
        return value, size

    def _widen(self) -> None:
        """Drop what has been read and at least double the rest, so that parsing again stays linear in all."""
        parts = [self._text[self._at :]]
        wanted = max(len(parts[0]), _WINDOW)
        while wanted > 0 and not self._ended:
            piece = next(self._pieces, b"")
            self._ended = not piece
            parts.append(self._decode(piece, self._ended))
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
            self._widen()

    def _take(self, char: str) -> bool:
        found = self._peek() == char
        self._at += found
        return found

    def _more(self, closer: str, path: Path) -> bool:
        if self._take(","):
            return True
        if self._take(closer):
            return False
        raise self._malformed(path, f"expecting ',' or '{closer}'", self._at)

    def _malformed(self, path: Path, what: str, at: int) -> RequestError:
        return refusal(path, f"is not valid JSON ({what} at character {self._dropped + at}); correct it there")

    def _too_large(self, path: Path) -> RequestError:
        problem = f"is past the limit of {self._settings.max_request_mb} MB for one request; shorten it"
        return refusal(path, problem, Kind.TOO_LARGE)
