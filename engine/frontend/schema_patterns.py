"""Regular expressions in JSON schemas: one spelling for the grammar and the validator, and what a grammar cannot do."""

import re
from typing import NamedTuple

_ESCAPE = r"\\(?:[pPux]\{\w[\w= ]{0,60}\}|k<|.)"
_TOKEN = re.compile(
    rf"{_ESCAPE}|\[\^\]|\[\^?\]?(?:\[:[a-z]+:\]|\\.|[^\]\\])*+\]?|\(\?<?[=!]|\{{(?:\d+(?:,\d*)?|,\d+)\}}|.", re.DOTALL
)
_IN_CLASS = re.compile(r"\[:[a-z]+:\]|\\[dwsDWS]-(?!\]$)|\\.|\[|&(?=&)|~(?=~)", re.DOTALL)
_RESPELLED = {"[^]": r"[\s\S]", r"\A": "^", r"\Z": "$", r"\z": "$", r"\0": r"\x00", "{": r"\{", "}": r"\}", "]": r"\]"}
_POSIX_CLASSES = {
    "[:alnum:]": "0-9A-Za-z",
    "[:alpha:]": "A-Za-z",
    "[:ascii:]": r"\x00-\x7F",
    "[:blank:]": r" \t",
    "[:cntrl:]": r"\x00-\x1F\x7F",
    "[:digit:]": "0-9",
    "[:graph:]": "!-~",
    "[:lower:]": "a-z",
    "[:print:]": " -~",
    "[:punct:]": r"!-/:-@\[-`{-~",
    "[:space:]": r" \t-\r",
    "[:upper:]": "A-Z",
    "[:word:]": r"\w",
    "[:xdigit:]": "0-9A-Fa-f",
}
_LOOKAROUNDS = {"(?=": "a lookahead", "(?!": "a negative lookahead", "(?<=": "a lookbehind", "(?<!": "a lookbehind"}
_BACKREFERENCE = re.compile(r"\\(?:[1-9]|k<)")


def portable(pattern: str) -> str:
    """The pattern, without the spellings of JavaScript, Python and POSIX that one of our two engines would misread."""
    return "".join(map(_respelled, _TOKEN.findall(pattern)))


def _respelled(token: str) -> str:
    if token in _RESPELLED:
        return _RESPELLED[token]
    if token.startswith("{,"):
        return "{0" + token[1:]
    return "[" + _IN_CLASS.sub(_respelled_in_class, token[1:]) if token.startswith("[") else token


def _respelled_in_class(match: re.Match[str]) -> str:
    text = match[0]
    if text.startswith("[:"):
        return _POSIX_CLASSES.get(text, text)
    return text if len(text) == 2 else f"{text[:-1]}\\{text[-1]}"


class RegularPatterns(NamedTuple):
    patterns: list[str]
    """A string must match them all."""
    left_out: str | None
    """What they fail to enforce, if anything, in words."""


def regular_patterns(pattern: str) -> RegularPatterns:
    """The pattern without lookarounds and backreferences. Each lookahead at its start becomes a pattern of its own."""
    tokens = _TOKEN.findall(pattern)
    if any(map(_BACKREFERENCE.fullmatch, tokens)):
        return RegularPatterns([], "a backreference")
    own: list[str] = []
    ahead: list[list[str]] = []
    left_out = None
    groups: list[list[str]] = [own]  # Where the tokens of each open group go.
    for token in tokens:
        if token in _LOOKAROUNDS:
            leading = token == "(?=" and len(groups) == 1 and own in ([], ["^"])
            groups.append(["^(?:"])
            if leading:
                own[:] = ["^"]
                ahead.append(groups[-1])
            else:
                left_out = left_out or _LOOKAROUNDS[token]
        elif token in (r"\b", r"\B"):
            left_out = left_out or "a word boundary"
        else:
            groups[-1].append(token)
            if token == "(":
                groups.append(groups[-1])
            elif token == ")" and len(groups) > 1:
                groups.pop()
    return RegularPatterns(["".join(each) for each in (own, *ahead)], left_out)
