"""Declares tools in the TypeScript that Kimi K2.5 was trained on, quirks included, such as `True` and `None`."""

import json
from collections.abc import Iterable
from typing import Any

from slackwater.core.requests import Tool

Schema = dict[str, Any]

_INDENT = "  "
_MAX_DEPTH = 16  # Every line is indented by its depth, so a deeper schema could make a far longer prompt.
_NUMBER_BOUNDS = ("maximum", "minimum")
_BOUNDS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": _NUMBER_BOUNDS,
    "integer": _NUMBER_BOUNDS,
    "array": ("maxItems", "minItems"),
}
_TYPE_NAMES = {"integer": "number", "object": "{}", "array": "Array<any>"}


def declare_tools(tools: Iterable[Tool]) -> str | None:
    """None if a schema has no form in this TypeScript, as `oneOf` has none. The template then writes them as JSON."""
    try:
        functions = "".join(_Function(tool).declaration() for tool in tools)
    except (ValueError, TypeError, LookupError, AttributeError):
        return None
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}}}\n"


def with_sorted_keys(value: Any) -> Any:
    return json.loads(json.dumps(value, sort_keys=True))


class _Function:
    def __init__(self, tool: Tool) -> None:
        self._tool, self._parameters = tool, with_sorted_keys(tool.parameters)
        self._definitions: dict[str, Schema] = self._parameters.get("$defs") or {}
        self._is_recursive = False

    def declaration(self) -> str:
        argument = self._object(self._parameters, 0)
        interfaces = [
            f"{_comment(schema.get('description'), 0)}interface {name} {self._type(schema, 0)}\n"
            for name, schema in self._definitions.items()
        ]
        if self._is_recursive:
            fields = self._fields(self._parameters, self._parameters.get("properties", ()), 1)
            interfaces.insert(0, f"interface parameters {_braces(fields, 0)}\n")
            argument = "parameters"
        signature = f"type {self._tool.name} = (_: {argument}) => any;\n"
        return "".join([*interfaces, _comment(self._tool.description, 0), signature])

    def _type(self, schema: Any, depth: int) -> str:
        if depth > _MAX_DEPTH:
            raise ValueError("nested too deeply")
        match schema:
            case False:
                return "null"
            case {"$ref": "#"}:
                self._is_recursive = True
                return "parameters"
            case {"$ref": target}:
                if (name := str(target).removeprefix("#/$defs/")) not in self._definitions:
                    raise ValueError("a reference to something other than a definition")
                return name
            case {"anyOf": options}:
                return " | ".join(self._type(each, depth) for each in options)
            case {"enum": values}:
                return " | ".join(f'"{each}"' if isinstance(each, str) else str(each) for each in values)
            case {"type": "object"}:
                return self._object(schema, depth)
            case {"type": "array"}:
                return self._array(schema.get("items") or True, depth)
            case {"type": names}:
                return " | ".join(_TYPE_NAMES.get(each, each) for each in ([names] if type(names) is str else names))
        if schema not in (True, {}):
            raise ValueError("a schema without a type")
        return "any"

    def _object(self, schema: Schema, depth: int) -> str:
        required = set(schema.get("required", ()))
        names = sorted(schema.get("properties", ()), key=lambda name: name not in required)
        fields = self._fields(schema, names, depth + 1)
        if (others := schema.get("additionalProperties")) is not None:
            kind = "never" if others is False else self._type(others, depth + 1)
            fields.append(f"{_INDENT * (depth + 1)}[k: string]: {kind}")
        return _braces(fields, depth)

    def _fields(self, schema: Schema, names: Iterable[str], depth: int) -> list[str]:
        required, fields = set(schema.get("required", ())), []
        for name in names:
            notes = _notes(field := schema["properties"][name], depth)
            if isinstance(field, dict) and (default := field.get("default")) is not None:
                shown = default if isinstance(default, bool) else json.dumps(default, ensure_ascii=False)
                notes += _comment(f"Default: {shown}", depth)
            fields.append(f"{notes}{_INDENT * depth}{name}{'?' * (name not in required)}: {self._type(field, depth)}")
        return fields

    def _array(self, item: Schema | bool, depth: int) -> str:
        if not (notes := _notes(item, depth + 1)):
            return f"Array<{self._type(item, depth)}>"
        return f"Array<\n{notes}{_INDENT * (depth + 1)}{self._type(item, depth + 1)}\n{_INDENT * depth}>"


def _braces(fields: list[str], depth: int) -> str:
    return "{\n" + ",\n".join(fields) + f"\n{_INDENT * depth}}}" if fields else "{}"


def _notes(schema: Schema | bool, depth: int) -> str:
    """The comments above a type: its description, then its bounds."""
    if isinstance(schema, bool):
        return ""
    keys = () if schema.keys() & {"$ref", "anyOf", "enum"} else _BOUNDS.get(str(schema.get("type")), ())
    bounds = ", ".join(f"{key}: {schema[key]}" for key in keys if key in schema)
    return _comment(schema.get("description"), depth) + _comment(bounds, depth)


def _comment(text: str | None, depth: int) -> str:
    return "".join(f"{_INDENT * depth}// {line}\n" if line else "\n" for line in text.split("\n")) if text else ""
