"""JSON schemas as llguidance's grammars. The gateway checks with the same words that the engine will compile."""

import json
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits

LIMITS = LLParserLimits(verbose_errors=False)
"""Verbose errors would quote the answer so far."""

# White space stands only beside a separator, and only this much, so that a model cannot spend its tokens on it.
_OPTIONS = {"whitespace_flexible": False, "item_separator": r",( |\n {0,16})?", "key_separator": ": ?"}


def json_rule(schema: Any) -> str:
    """The right side of a Lark rule."""
    return "%json " + json.dumps({**schema, "x-guidance": _OPTIONS})


def schema_problem(schema: Any) -> str:
    """Why it cannot be enforced, or nothing."""
    return _problem(json_rule(schema))


@lru_cache(maxsize=32)
def _problem(rule: str) -> str:
    return first_line(LLMatcher.validate_grammar(f"start: {rule}", limits=LIMITS))


def first_line(error: str) -> str:
    """The rest quotes the grammar."""
    return error.partition("\n")[0].rpartition("failed to compile JSON schema: ")[2]
