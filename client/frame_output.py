"""Typed columns for answers. A JSON schema decides each column's type, so it does not depend on the answers."""

import json
import math
from collections.abc import Callable
from datetime import UTC, date, datetime
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
from narwhals.dtypes import DType

from slackwater.client.frame_input import Frame, Series

Schema = dict[str, Any]


class ColumnType(NamedTuple):
    dtype: DType
    convert: Callable[[Any], Any]
    """From a JSON value that is not null. Raises `ValueError` or `TypeError` if the value does not fit."""

    def cell(self, value: Any) -> Any:
        return None if value is None else self.convert(value)


def _only(*kinds: type) -> Callable[[Any], Any]:
    def checked(value: Any) -> Any:
        if type(value) not in kinds:
            raise TypeError(f"{type(value).__name__} is not {kinds[0].__name__}")
        return value

    return checked


def _integer(value: Any) -> int:
    if not -(2**63) <= _only(int, float)(value) < 2**63 or value != int(value):
        raise ValueError("the number is no 64-bit integer")
    return int(value)


def _number(value: Any) -> float:
    if not math.isfinite(number := float(str(_only(float, int)(value)))):
        raise ValueError("the number is past the range of a float")
    return number


def _moment(value: Any) -> datetime:
    moment = datetime.fromisoformat(value)
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


TEXT = ColumnType(nw.String(), _only(str))
BOOLEAN = ColumnType(nw.Boolean(), _only(bool))
VECTOR = ColumnType(nw.List(nw.Float32()), lambda vector: list(vector))
_JSON_TEXT = ColumnType(nw.String(), lambda value: json.dumps(value, ensure_ascii=False))
_SCALARS = {
    "string": TEXT,
    "boolean": BOOLEAN,
    "integer": ColumnType(nw.Int64(), _integer),
    "number": ColumnType(nw.Float64(), _number),
}
_FORMATS = {
    "date": ColumnType(nw.Date(), date.fromisoformat),
    "date-time": ColumnType(nw.Datetime("us", "UTC"), _moment),
}
_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_PANDAS_TYPES: dict[DType, str] = {
    nw.String(): "string",
    nw.Boolean(): "boolean",
    nw.Int64(): "Int64",
    nw.Float64(): "Float64",
    nw.Date(): "datetime64[s]",
    nw.Datetime("us", "UTC"): "datetime64[us, UTC]",
}
"""The types that can hold a gap. With NumPy's, one failed row would make integers floats and booleans objects."""


def resolved(schema: Any, root: Schema) -> Any:
    """Follow one `$ref` to a definition in `root`."""
    if isinstance(schema, dict) and str(schema.get("$ref")).startswith(("#/$defs/", "#/definitions/")):
        _, section, name = schema["$ref"].split("/", 2)
        return root.get(section, {}).get(name)
    return schema


def column_type(schema: Any, root: Schema, within: tuple[int, ...] = ()) -> ColumnType:
    """What has no one type, such as a union or a tree, is JSON text. `within` identifies the enclosing schemas."""
    if not isinstance(schema := resolved(schema, root), dict) or id(schema) in within:
        return _JSON_TEXT
    within = (*within, id(schema))
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        others = [each for each in branches if not (isinstance(each, dict) and each.get("type") == "null")]
        return column_type(others[0], root, within) if len(others) == 1 else _JSON_TEXT
    listed = schema.get("enum") or ([schema["const"]] if "const" in schema else [])
    named = schema.get("type") or [_KINDS.get(type(value)) for value in listed]
    kinds = set(named if isinstance(named, list) else [named]) - {"null"}
    kind = "number" if kinds == {"integer", "number"} else kinds.pop() if len(kinds) == 1 else None
    if kind == "array" and "prefixItems" not in schema:
        item = column_type(schema.get("items"), root, within)
        return ColumnType(nw.List(item.dtype), lambda values: [item.cell(each) for each in _only(list)(values)])
    if kind == "object" and schema.get("properties"):
        fields = {name: column_type(each, root, within) for name, each in schema["properties"].items()}
        return ColumnType(
            nw.Struct({name: field.dtype for name, field in fields.items()}),
            lambda value: {name: field.cell(_only(dict)(value).get(name)) for name, field in fields.items()},
        )
    if kind == "string":
        return _FORMATS.get(schema.get("format", ""), TEXT)
    return _SCALARS.get(str(kind), _JSON_TEXT)


def with_columns(frame: Frame, columns: dict[str, tuple[ColumnType, list[Any]]]) -> Any:
    """A new frame of the caller's own kind. Cells are placed by position, whatever a pandas index holds."""
    if frame.implementation.is_pandas_like():
        pandas, native = nw.get_native_namespace(frame), frame.to_native().copy(deep=False)
        for name, (kind, cells) in columns.items():
            native[name] = pandas.Series(cells, dtype=_PANDAS_TYPES.get(kind.dtype, object)).array
        return native
    made: list[Series] = [
        nw.new_series(name, cells, kind.dtype, backend=frame.implementation) for name, (kind, cells) in columns.items()
    ]
    return frame.with_columns(made).to_native()
