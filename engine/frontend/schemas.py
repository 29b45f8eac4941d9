"""JSON schemas as llguidance's grammars. The gateway checks the very grammar that the engine will compile."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits

LIMITS = LLParserLimits(verbose_errors=False)
"""Verbose errors would quote the answer so far."""

# White space stands only beside a separator, and only this much, so that a model cannot spend its tokens on it.
_OPTIONS = {"whitespace_flexible": False, "item_separator": r",( |\n {0,16})?", "key_separator": ": ?"}
# llguidance's own pattern for a date lets in the year 0, and February 29 of any year.
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9]...|0[1-9]..|00[1-9].|000[1-9])"
_REAL_DATE = f"^({_YEAR}-(0[^2]-|1.-|02-([01]|2[0-8]))|(..{_FOURS}|{_FOURS}00)-02-29)"
_MOST_REFERENCE_DEPTH = 1200
"""llguidance follows references by recursion, and a long enough chain of them overflows the stack."""


def json_rule(schema: Any) -> str:
    """The schema as the right side of a Lark rule."""
    return "%json " + json.dumps({**_with_real_dates(schema), "x-guidance": _OPTIONS})


def _with_real_dates(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_with_real_dates(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    real = {"pattern": _REAL_DATE} if schema.get("format") in ("date", "date-time") else {}
    return real | {key: value if key in ("const", "enum") else _with_real_dates(value) for key, value in schema.items()}


def schema_problem(schema: Any) -> str:
    """Why the schema cannot be enforced, or an empty string if it can."""
    deepest = {target: depth for depth, target in sorted(_references(schema))}
    if sum(deepest.values()) > _MOST_REFERENCE_DEPTH:  # No chain passes through one target twice.
        return f"its {len(deepest):,} different `$ref`s could nest past the limit of {_MOST_REFERENCE_DEPTH:,} levels"
    return _problem(json_rule(schema))


def _references(schema: Any, depth: int = 0) -> Iterator[tuple[int, str]]:
    if isinstance(schema, dict) and isinstance(schema.get("$ref"), str):
        yield depth, schema["$ref"]
    for each in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from _references(each, depth + 1)


@lru_cache(maxsize=32)
def _problem(rule: str) -> str:
    return first_line(LLMatcher.validate_grammar(f"start: {rule}", limits=LIMITS))


def first_line(error: str) -> str:
    """The first line of one of llguidance's errors. The other lines quote the grammar."""
    return error.partition("\n")[0].rpartition("failed to compile JSON schema: ")[2]
