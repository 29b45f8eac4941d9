"""Request bodies as pydantic models whose field descriptions serve both `/docs` and error messages."""

import json
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from slackwater.core.errors import RequestError
from slackwater.protocol.common.field_errors import FieldPath, field_error, printable


class Body(BaseModel):
    model_config = ConfigDict(strict=True)


B = TypeVar("B", bound=Body)


def required(expected: str, **limits: Any) -> Any:
    """A required field. `expected` completes "must be …"; whatever follows a semicolon in it is only for `/docs`."""
    return Field(description=expected, **limits)


def optional(expected: str, **limits: Any) -> Any:
    return Field(default=None, description=expected, **limits)


def validate(model: type[B], value: Any, at: FieldPath = ()) -> B:
    """Raises a `RequestError` about the first field at fault. `at` is where `value` lies in the body."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise _first_error(model, error, at) from None


def validated_fields(model: type[Body], value: Any) -> dict[str, Any]:
    """Validate `value`, and return only the fields that the client sent."""
    return validate(model, value).model_dump(exclude_unset=True)


def _first_error(model: type[Body], error: ValidationError, at: FieldPath) -> RequestError:
    faults = error.errors(include_url=False, include_context=False)
    # A union reports once per member. The member that got deepest is the one the client meant.
    fault = max((each for each in faults if each["loc"][:1] == faults[0]["loc"][:1]), key=lambda each: len(each["loc"]))
    if fault["type"] == "extra_forbidden":
        return field_error((*at, *fault["loc"]), f"is not a field here; use {', '.join(model.model_fields)}")

    path, expected = at, "a JSON object"
    indexes: list[int] = []
    inside: type[Body] | None = model
    for step in fault["loc"]:
        if isinstance(step, int):
            indexes.append(step)
        elif inside and (field := inside.model_fields.get(step)):
            path, indexes = (*path, *indexes, step), []
            expected, inside = (field.description or "").partition(";")[0], _body_in(field.annotation)
    if fault["type"] == "missing":
        return field_error(path, f"is missing; send {expected}")
    subject = f"its entry {indexes[0]} {'holds' if indexes[1:] else 'is'}" if indexes else "it is"
    return field_error(path, f"must be {expected}, but {subject} {_describe_value(fault['input'])}")


def _body_in(annotation: Any) -> type[Body] | None:
    if arguments := get_args(annotation):
        return next(filter(None, map(_body_in, arguments)), None)
    return annotation if isinstance(annotation, type) and issubclass(annotation, Body) else None


def _describe_value(value: Any) -> str:
    match value:
        case str():
            return f'the string "{printable(value, 40)}"'
        case list():
            return f"a list of {len(value):,}" if value else "an empty list"
        case dict():
            return "an object"
        case _:
            return json.dumps(value)
