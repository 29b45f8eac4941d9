"""JSON schemas as llguidance's grammars. The gateway checks the very grammar that the engine will compile."""

import json
from typing import Any

from llguidance import LLParserLimits

from slackwater.core.requests import Tool
from slackwater.engine.frontend.schema_drafts import NormalizedSchema
from slackwater.engine.frontend.schema_rewrite import RewrittenSchema

LIMITS = LLParserLimits(max_items_in_row=50_000, step_max_items=2_000_000, verbose_errors=False)
"""The default number of items refuses 500 optional properties. Verbose errors would quote the answer so far."""

# White space stands only beside a separator, and only this much, so that a model cannot spend its tokens on it.
_OPTIONS = {"whitespace_flexible": False, "item_separator": r",( |\n {0,16})?", "key_separator": ": ?"}
_NO_PARAMETERS = {"type", "properties", "required", "title", "description", "$schema"}


def json_rule(schema: dict[str, Any]) -> str:
    """A client's schema as the right side of a Lark rule. Raises `SchemaError`."""
    return rewritten_rule(RewrittenSchema(NormalizedSchema(schema)).schema)


def rewritten_rule(rewritten: dict[str, Any]) -> str:
    return "%json " + json.dumps({**rewritten, "x-guidance": _OPTIONS})


def arguments_schema(tool: Tool) -> dict[str, Any]:
    """What a call's arguments must satisfy."""
    return {"type": "object", **tool.parameters} | ({"additionalProperties": False} if takes_no_arguments(tool) else {})


def takes_no_arguments(tool: Tool) -> bool:
    """Clients write empty `properties` for a function without parameters, though that schema allows any object."""
    given = tool.parameters
    return given.get("properties") == {} and not given.get("required") and given.keys() <= _NO_PARAMETERS


def reason_of(error: str) -> str:
    """The reason in one of llguidance's errors, without the lines that quote the grammar."""
    first, *others = error.split("\n")
    if first.endswith("regex parse error:"):
        first += next((line.removeprefix("error:") for line in others if line.startswith("error:")), "")
    return first.rpartition("failed to compile JSON schema: ")[2]
