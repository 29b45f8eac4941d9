"""Holds a backend's answers to the schemas of their requests.

A grammar cannot enforce every rule, and an attached server may enforce none. So the deltas that finish an answer wait
until it has been validated, and an answer that fails ends with an error in their place.
"""

from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec

from slackwater.core.errors import RequestError
from slackwater.core.invalid_output import InvalidOutputError
from slackwater.core.requests import GenerateRequest, Request, Tools
from slackwater.core.results import Delta, ToolCall, Usage, invalid_result, invalid_value, merge_calls
from slackwater.engine.frontend.schema_check import schema_sandboxes
from slackwater.engine.frontend.schemas import arguments_schema
from slackwater.protocol.common.field_errors import printable
from slackwater.workers.schema_validator import SchemaValidator

Deltas = AsyncGenerator[Delta, None]


class OutputValidator:
    def __init__(self) -> None:
        self._validator = SchemaValidator()

    def validated(self, request: Request, account: str, deltas: Deltas) -> Deltas:
        """The backend's `deltas`, which now raise `InvalidOutputError` instead of finishing an invalid answer."""
        if isinstance(request, GenerateRequest) and (request.schema is not None or _has_rules(request.tools)):
            return self._validated(request, account, deltas)
        return deltas

    async def _validated(self, request: GenerateRequest, account: str, deltas: Deltas) -> Deltas:
        schema_sandboxes()  # The first time, their fork server starts while the model runs.
        choices: dict[int, _Choice] = defaultdict(lambda: _Choice(request, account, self._validator))
        held: list[Delta] = []
        async with aclosing(deltas):
            async for delta in deltas:
                choice = choices[delta.index]
                choice.add(delta)
                # Clients may run a call as soon as the next one begins.
                if not choice.held and any(call.name and call.index for call in delta.calls):
                    choice.held = bool(await choice.call_problem(including_last=False))
                if choice.held or delta.usage:
                    held.append(delta)
                else:
                    yield delta
        usage = next((delta.usage for delta in held if delta.usage), Usage())
        if cause := invalid_value(Delta(usage=usage)):  # The store does not check a failure's usage.
            raise RequestError.of(invalid_result(cause))
        for choice in choices.values():
            if problem := await choice.call_problem(including_last=not choice.truncated):
                raise InvalidOutputError(problem, "tools", usage)
            if problem := await choice.text_problem():
                raise InvalidOutputError(problem, "response_format", usage)
        for delta in held:
            yield delta


def _has_rules(tools: Tools | None) -> bool:
    return tools is not None and (tools.required or tools.only is not None or any(t.strict for t in tools.offered))


class _Choice:
    def __init__(self, request: GenerateRequest, account: str, validator: SchemaValidator) -> None:
        self._request, self._account, self._validator = request, account, validator
        self._text: list[str] = []
        self._fragments: dict[int, list[ToolCall]] = defaultdict(list)
        self._unchecked: set[int] = set()
        """The calls that have grown since they were last found valid."""
        self.held = False
        """Its deltas wait for the validation of the whole answer."""
        self.truncated = False

    def add(self, delta: Delta) -> None:
        self._text.append(delta.text)
        for fragment in delta.calls:
            self._fragments[fragment.index].append(fragment)
            self._unchecked.add(fragment.index)
        if delta.finish_reason:
            self.held, self.truncated = True, delta.finish_reason == "length"

    async def text_problem(self) -> str:
        if self._request.schema is None or self.truncated or self._fragments:
            return ""
        echoed = self._request.text if self._request.echo else None
        violation = await self._violation(self._request.schema, "".join(self._text).removeprefix(echoed or ""))
        return violation and f"The answer does not satisfy the schema of `response_format` ({violation}); try again."

    async def call_problem(self, *, including_last: bool) -> str:
        if (tools := self._request.tools) is None:
            return ""
        if not self._fragments:
            missing = tools.required and not self.truncated
            return "The answer has no tool call, though `tool_choice` requires one; try again." if missing else ""
        last = next(reversed(self._fragments))
        for index in sorted(self._unchecked - (set() if including_last else {last})):
            (call,) = merge_calls(self._fragments[index])
            tool, name = next((tool for tool in tools.allowed if tool.name == call.name), None), printable(call.name)
            if tool is None and (tools.required or tools.only is not None):
                return f"The answer calls `{name}`, which `tool_choice` does not allow; try again."
            schema = arguments_schema(tool) if tool and (tool.strict or tools.required) else None
            if schema and (violation := await self._violation(schema, call.arguments or "{}")):
                return f"The answer's call of `{name}` does not satisfy its `parameters` ({violation}); try again."
            self._unchecked.remove(index)
        return ""

    async def _violation(self, schema: object, answer: str) -> str:
        return printable(await self._validator.violation(self._account, msgspec.json.encode(schema), answer), 500)
