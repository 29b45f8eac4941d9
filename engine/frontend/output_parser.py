"""Parses a model's streamed output into reasoning, text and tool calls. How the stream is chunked changes nothing.

It runs on the loop that carries live streams, and a request can make a model write anything, so its time is linear in
the output: text that is held back is kept out of the buffer, and is not searched again.
"""

import json
import re
import uuid
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import TypeVar

from slackwater.core.requests import Tools
from slackwater.core.results import Delta, ToolCall, merge_calls
from slackwater.engine.frontend.tool_formats import (
    ARGUMENTS,
    CALL_ID,
    END_CALL,
    END_THINK,
    KIMI_ARGUMENTS,
    KIMI_CALL,
    KIMI_END_CALL,
    KIMI_END_SECTION,
    THINK,
    Thinking,
    ToolFormat,
)

T = TypeVar("T")
Parsing = Generator[None, None, T]
"""A part of the parser, as a generator that yields whenever it needs more text."""

_SPACE = " \t\r\n"
_WINDOW = 256
"""The most characters that enter the buffer at once, because taking text from its start copies the rest."""
_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*')


class OutputParser:
    def __init__(self, thinking: Thinking, tools: Tools | None, form: ToolFormat, *, structured: bool = False) -> None:
        """A `structured` answer is calls or JSON, and a marker inside that JSON is text."""
        self._tools, self._form, self._structured = tools, form, structured
        self._buffer, self._ended = "", False
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._call_deltas: list[ToolCall] = []
        self._calls = 0
        self._whole = True  # no call has been left half written
        self._parsing = self._output(thinking)

    def parse(self, delta: Delta) -> Delta:
        """If the request allows one tool call, the delta that completes it gets a finish reason."""
        for start in range(0, len(delta.text) or 1, _WINDOW):
            self._buffer += delta.text[start : start + _WINDOW]
            self._ended = delta.finish_reason is not None and start + _WINDOW >= len(delta.text)
            if done := next(self._parsing, True):
                break
        reason = delta.finish_reason or ("stop" if done else None)
        if reason == "stop" and self._calls:
            reason = "tool_calls" if self._whole else "length"
        text, reasoning, calls = "".join(self._text), "".join(self._reasoning), merge_calls(self._call_deltas)
        for parts in (self._text, self._reasoning, self._call_deltas):
            parts.clear()
        return replace(delta, text=text, reasoning=reasoning, calls=calls, finish_reason=reason)

    def _output(self, thinking: Thinking) -> Parsing[None]:
        if thinking is Thinking.BEGUN or (thinking is Thinking.MAYBE and (yield from self._take(THINK))):
            yield from self._skip(_SPACE)
            # Kimi may start its calls without closing the thought, unless a grammar makes it close it.
            free = self._form is ToolFormat.KIMI and self._tools and not (self._tools.required or self._structured)
            yield from self._until(END_THINK, self._reasoning.append, self._form.opener if free else None)
            yield from self._skip(_SPACE)
        if self._tools and self._form is ToolFormat.LLAMA:
            yield from self._take(self._form.opener)
            yield from self._objects("")
        if not self._tools or (self._structured and not self._calls and not (yield from self._sees(self._form.opener))):
            yield from self._rest()
            return
        while self._wants_more() and (yield from self._until(self._form.opener, self._text.append)):
            if self._form is ToolFormat.MISTRAL_NAMED:
                yield from self._named_call()
            elif self._form is ToolFormat.KIMI:
                yield from self._section()
            else:
                yield from self._objects(self._form.opener)

    def _wants_more(self) -> bool:
        return not self._calls or bool(self._tools and self._tools.parallel)

    def _objects(self, opener: str) -> Parsing[None]:
        """Parse one JSON tool call or a list of them. If there is none, what was read is emitted as text."""
        before, passed = self._calls, opener + (yield from self._skip(_SPACE + "["))
        while self._buffer.startswith("{") and self._wants_more():
            if (other := (yield from self._object())) is not None:
                passed += other
                break
            passed = ""
            yield from self._skip(_SPACE + ",;]")
        self._text.append(passed)
        if self._calls > before and self._wants_more() and (yield from self._take(END_CALL)):
            yield from self._skip(_SPACE)

    def _object(self) -> Parsing[str | None]:
        """Parse one JSON object, returning its text if it is no tool call. Arguments after the name stream."""
        scanner, chars = _Scanner(), list[str]()
        while self._buffer or (yield from self._more()):
            if not self._buffer:
                continue
            # Only the first inner object can be the arguments that follow the name.
            first_inner = self._buffer[0] == "{" and scanner.objects == 1 and not scanner.in_string
            if first_inner and (head := _HEAD.fullmatch("".join(chars))) and self._is_tool(head[1]):
                self._begin(head[1])
                yield from self._arguments()
                # Small models leave the last brace out, so read on only if the object does go on.
                if (yield from self._sees(",")) or (yield from self._sees("}")):
                    yield from self._scan(scanner, lambda _: None)
                return None
            chars.append(self._cut(1))
            if scanner.closes(chars[-1]):
                break
        seen = "".join(chars)
        try:
            call = json.loads(seen)
            name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
            arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, allow_nan=False)
            f"{name}{arguments}".encode()  # JSON can spell half of a surrogate pair, which no response can carry.
        except (ValueError, KeyError, RecursionError):
            return seen
        if not isinstance(name, str) or not self._is_tool(name):
            return seen
        self._begin(name)
        self._add_arguments(arguments)
        return None

    def _is_tool(self, name: str) -> bool:
        """Llama's calls have no marker around them, so only the name tells one from an answer in JSON."""
        offered = self._tools.offered if self._tools else ()
        return bool(name) and (self._form is not ToolFormat.LLAMA or any(tool.name == name for tool in offered))

    def _named_call(self) -> Parsing[None]:
        parts: list[str] = []
        found = yield from self._until(ARGUMENTS, parts.append)
        if found and (name := "".join(parts).partition(CALL_ID)[0].strip()):
            self._begin(name)
            yield from self._skip(_SPACE)
            yield from self._arguments()
        else:
            self._text += [self._form.opener, *parts]

    def _section(self) -> Parsing[None]:
        """Parse Kimi's calls. Only a call's id, `functions.NAME:INDEX`, has the name of its tool."""
        passed = self._form.opener
        while self._wants_more() and (yield from self._take(KIMI_CALL)):
            parts: list[str] = []
            found = yield from self._until(KIMI_ARGUMENTS, parts.append)
            name = re.sub(r":[0-9]+$", "", "".join(parts).strip().removeprefix("functions."))
            if not (found and name):
                self._text += [passed, KIMI_CALL, *parts]
                return
            passed = ""
            self._begin(name)
            yield from self._skip(_SPACE)
            if (yield from self._sees(KIMI_END_CALL)):
                self._add_arguments("{}")
            else:
                yield from self._arguments()
            yield from self._take(KIMI_END_CALL)
        self._text.append(passed)
        if not passed and self._wants_more() and (yield from self._take(KIMI_END_SECTION)):
            yield from self._take(END_THINK)
            yield from self._skip(_SPACE)

    def _begin(self, name: str) -> None:
        self._call_deltas.append(ToolCall(self._calls, f"call_{uuid.uuid4().hex[:24]}", name))
        self._calls += 1

    def _arguments(self) -> Parsing[None]:
        self._whole = yield from self._scan(_Scanner(), self._add_arguments)

    def _add_arguments(self, text: str) -> None:
        if text:
            self._call_deltas.append(ToolCall(self._calls - 1, arguments=text))

    def _scan(self, scanner: "_Scanner", emit: Callable[[str], None]) -> Parsing[bool]:
        """Emit text up to the end of the scanner's object. Returns False if the output ends first."""
        while True:
            end = next((at + 1 for at, char in enumerate(self._buffer) if scanner.closes(char)), None)
            emit(self._cut(end or len(self._buffer)))
            if end or not (yield from self._more()):
                return bool(end)

    def _until(self, marker: str, emit: Callable[[str], None], or_before: str | None = None) -> Parsing[bool]:
        """Emit text up to the marker, less the white space before it. Returns False if the output ends first.

        `or_before` is another marker that ends the text. That one stays in the buffer.
        """
        space: list[str] = []
        markers = (marker, or_before) if or_before else (marker,)
        while True:
            found = [self._buffer.index(each) for each in markers if each in self._buffer]
            if self._ended and not found:
                emit("".join(space) + self._cut(len(self._buffer)))
                return False
            text = self._cut(min(found or [start_of_partial(self._buffer, each) for each in markers]))
            if certain := text.rstrip(_SPACE):
                emit("".join(space) + certain)
                space.clear()
            space.append(text[len(certain) :])
            if found:
                self._buffer = self._buffer.removeprefix(marker)
                return True
            yield

    def _rest(self) -> Parsing[None]:
        while True:
            self._text.append(self._cut(len(self._buffer)))
            if not (yield from self._more()):
                return

    def _take(self, marker: str) -> Parsing[bool]:
        if found := (yield from self._sees(marker)):
            self._buffer = self._buffer.lstrip(_SPACE)[len(marker) :]
        return found

    def _sees(self, marker: str) -> Parsing[bool]:
        """Whether the marker comes next, after any white space."""
        space = yield from self._skip(_SPACE)
        while len(self._buffer) < len(marker) and marker.startswith(self._buffer) and (yield from self._more()):
            pass
        found = self._buffer.startswith(marker)
        self._buffer = space + self._buffer
        return found

    def _skip(self, chars: str) -> Parsing[str]:
        skipped = []
        while True:
            skipped.append(self._cut(len(self._buffer) - len(self._buffer.lstrip(chars))))
            if self._buffer or not (yield from self._more()):
                return "".join(skipped)

    def _cut(self, count: int) -> str:
        taken, self._buffer = self._buffer[:count], self._buffer[count:]
        return taken

    def _more(self) -> Parsing[bool]:
        if self._ended:
            return False
        yield
        return True


class _Scanner:
    """Finds the end of one JSON object."""

    def __init__(self) -> None:
        self._depth, self.in_string, self._escaped = 0, False, False
        self.objects = 0
        """How many have been opened, the outermost included."""

    def closes(self, char: str) -> bool:
        if self.in_string:
            self.in_string, self._escaped = self._escaped or char != '"', not self._escaped and char == "\\"
            return False
        self.in_string = char == '"'
        self.objects += char == "{"
        self._depth += (char == "{") - (char == "}")
        return char == "}" and self._depth <= 0


def start_of_partial(text: str, marker: str) -> int:
    """Where the longest end of `text` that begins `marker` starts."""
    starts = range(max(0, len(text) - len(marker) + 1), len(text))
    return next((start for start in starts if marker.startswith(text[start:])), len(text))
