"""What a frame's answers must look like: a pydantic model, a JSON schema, or plain text."""

import json
from collections.abc import Mapping
from typing import Any

from slackwater.client.frame_output import TEXT, VECTOR, ColumnType, Schema, column_type, resolved
from slackwater.client.jobs import Column
from slackwater.client.jobs.tasks import RowFailed
from slackwater.core.errors import SlackwaterError


class AnswerFormat:
    """pydantic is not imported: a caller who has a model has it already."""

    def __init__(self, schema: Any) -> None:
        self._model = schema if hasattr(schema, "model_json_schema") else None
        self.requested: Schema | None
        """The schema that the server enforces."""
        if self._model is not None:
            self.requested = _with_every_field(_inline_root(self._model.model_json_schema()))
            self._returned = _inline_root(self._model.model_json_schema(mode="serialization", by_alias=False))
        elif isinstance(schema, Mapping) and isinstance(schema.get("properties", {}), Mapping):
            self.requested = self._returned = _inline_root(dict(schema))
        elif schema is None:
            self.requested, self._returned = None, {}
        else:
            raise SlackwaterError("`schema` must be a pydantic model, or a JSON schema as a dict.")

    def columns(self, added: list[Column]) -> dict[str, ColumnType]:
        """`added` is the task's."""
        if self.requested is None:
            return {column.name: VECTOR if column.type == "vector" else TEXT for column in added}
        fields = self._returned.get("properties") or {"answer": self._returned}
        return {name: column_type(field, self._returned) for name, field in fields.items()}

    def cells(self, values: list[Any], columns: dict[str, ColumnType]) -> list[Any]:
        """From the task's values for one row. Raises `RowFailed` if they do not pass the model's own validators."""
        if self._model is not None:
            values = self._validated(self._model, values, list(columns))
        cells = []
        for (name, kind), value in zip(columns.items(), values, strict=True):
            try:
                cells.append(kind.cell(value))
            except (ValueError, TypeError, OverflowError) as error:
                raise RowFailed(f"The answer's {name} does not fit its column: {error}.") from None
        return cells

    def _validated(self, model: Any, values: list[Any], names: list[str]) -> list[Any]:
        fields = (self.requested or {}).get("properties")
        answer = dict(zip(fields, values, strict=True)) if fields else values[0]
        try:
            dumped = model.model_validate_json(json.dumps(answer)).model_dump(mode="json", by_alias=False)
        except ValueError as error:
            found: Any = error.errors() if hasattr(error, "errors") else [{"loc": (), "msg": str(error)}]
            problems = "; ".join(": ".join([*map(str, each["loc"]), each["msg"]]) for each in found)
            raise RowFailed(f"The answer is not a valid {model.__name__}: {problems}") from None
        return [dumped.get(name) for name in names] if self._returned.get("properties") else [dumped]


def _inline_root(schema: Schema) -> Schema:
    """A recursive model's schema is only a `$ref`, which would hide its fields."""
    if "$ref" in schema and isinstance(target := resolved(schema, schema), dict) and target is not schema:
        return {name: value for name, value in schema.items() if name != "$ref"} | target
    return schema


def _with_every_field(schema: Schema) -> Schema:
    """Make the language model write each field of a pydantic model, with a default or not, and no other."""

    def closed(each: Schema) -> Schema:
        if not each.get("properties"):
            return each
        return each | {"required": list(each["properties"]), "additionalProperties": False}

    definitions = {name: closed(each) for name, each in schema.get("$defs", {}).items()}
    return closed(schema) | ({"$defs": definitions} if definitions else {})
