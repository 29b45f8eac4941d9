"""Checks a request's JSON schemas at admission, and gives an attached server ones that its grammars can take."""

from dataclasses import replace
from typing import Any

from slackwater.core.requests import GenerateRequest
from slackwater.engine.frontend.schema_check import check_schema
from slackwater.engine.frontend.schema_drafts import NormalizedSchema
from slackwater.engine.frontend.schema_rewrite import RewrittenSchema
from slackwater.engine.frontend.schemas import arguments_schema, takes_no_arguments
from slackwater.engine.frontend.tool_formats import constrained_tools
from slackwater.protocol.common.field_errors import FieldPath, field_error, printable

Json = dict[str, Any]


def with_checked_schemas(account: str, request: GenerateRequest, at: FieldPath) -> GenerateRequest:
    """It blocks the thread. The request keeps its schemas as they were written, to validate the answer by."""
    if request.echo and request.token_ids is not None and request.schema is not None:
        raise field_error(
            (*at, "echo"), "cannot repeat token ids before an answer with a schema; send the prompt as text"
        )
    fields = dict(request.forwarded.fields) if request.forwarded else {}

    def to_forward(schema: Json, *where: str | int, changed: bool = False) -> Json | None:
        """The rewritten schema, if it is to be forwarded in place of the client's."""
        problem, needs_rewrite = check_schema(schema, account)
        if problem:
            reason = printable(problem, 300)
            raise field_error((*at, *where), f"has a schema that cannot be enforced ({reason}); change that")
        if (needs_rewrite or changed) and where[0] in fields:
            return RewrittenSchema(NormalizedSchema(schema), real_dates=False).schema
        return None

    if request.schema is not None and (schema := to_forward(request.schema, "response_format")):
        given = fields["response_format"]["json_schema"]
        wrapper = (given if "schema" in given else {}) | {"schema": schema}
        fields["response_format"] = fields["response_format"] | {"json_schema": wrapper}
    constrained = {tool.name for tool in constrained_tools(request)}
    for index, tool in enumerate(request.tools.offered if request.tools else ()):
        if tool.name not in constrained:
            continue
        if schema := to_forward(arguments_schema(tool), "tools", index, changed=takes_no_arguments(tool)):
            fields["tools"] = sent = list(fields["tools"])
            sent[index] = _with_parameters(sent[index], schema)
    return replace(request, forwarded=replace(request.forwarded, fields=fields)) if request.forwarded else request


def _with_parameters(tool: Json, schema: Json) -> Json:
    if tool.get("function"):
        return tool | {"function": tool["function"] | {"parameters": schema}}
    return tool | {"parameters": schema}
