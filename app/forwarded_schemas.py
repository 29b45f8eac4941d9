"""Gives an attached server schemas that its grammars can take. One that needs no rewrite goes as it was written."""

from dataclasses import replace
from typing import Any

from slackwater.core.requests import GenerateRequest
from slackwater.engine.frontend.schema_check import check_schema
from slackwater.engine.frontend.schema_drafts import NormalizedSchema
from slackwater.engine.frontend.schema_rewrite import RewrittenSchema
from slackwater.engine.frontend.schemas import arguments_schema, takes_no_arguments
from slackwater.engine.frontend.tool_formats import constrained_tools

Json = dict[str, Any]


def with_forwardable_schemas(account: str, request: GenerateRequest) -> GenerateRequest:
    """For schemas that have passed their check. The request also keeps them as written, to validate the answer by."""
    if request.forwarded is None:
        return request
    fields, changed = request.forwarded.fields, {}
    if request.schema is not None and check_schema(request.schema, account).needs_rewrite:
        given = fields["response_format"]["json_schema"]
        wrapper = (given if "schema" in given else {}) | {"schema": _rewritten(request.schema)}
        changed["response_format"] = fields["response_format"] | {"json_schema": wrapper}
    for index, tool in constrained_tools(request).items():
        schema = arguments_schema(tool)
        if takes_no_arguments(tool) or check_schema(schema, account).needs_rewrite:
            sent = changed.setdefault("tools", list(fields["tools"]))
            sent[index] = _with_parameters(sent[index], _rewritten(schema))
    return replace(request, forwarded=replace(request.forwarded, fields=fields | changed)) if changed else request


def _rewritten(schema: Json) -> Json:
    return RewrittenSchema(NormalizedSchema(schema), real_dates=False).schema


def _with_parameters(tool: Json, schema: Json) -> Json:
    if tool.get("function"):
        return tool | {"function": tool["function"] | {"parameters": schema}}
    return tool | {"parameters": schema}
