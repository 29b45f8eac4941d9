"""JSON schemas as llguidance's grammars. The gateway checks the very grammar that the engine will compile."""

import json
from typing import Any

from llguidance import LLParserLimits

LIMITS = LLParserLimits(max_items_in_row=50_000, step_max_items=2_000_000, verbose_errors=False)
"""The default number of items refuses 500 optional properties. Verbose errors would quote the answer so far."""

# White space stands only beside a separator, and only this much, so that a model cannot spend its tokens on it.
_OPTIONS = {"whitespace_flexible": False, "item_separator": r",( |\n {0,16})?", "key_separator": ": ?"}
# llguidance's own pattern for a date lets in the year 0, and February 29 of any year.
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9]...|0[1-9]..|00[1-9].|000[1-9])"
_REAL_DATE = f"^({_YEAR}-(0[^2]-|1.-|02-([01]|2[0-8]))|(..{_FOURS}|{_FOURS}00)-02-29)"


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


def first_line(error: str) -> str:
    """The first line of one of llguidance's errors. The other lines quote the grammar."""
    return error.partition("\n")[0].rpartition("failed to compile JSON schema: ")[2]
