"""From what a caller passes as requests to their JSON. A request that cannot be sent is named by its row."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from slackwater.core.errors import SlackwaterError

Request = Mapping[str, Any] | str
"""A Workers AI request, or just its prompt."""

_INPUT_FIELDS = {"prompt", "messages", "text", "contexts"}


def _plain(value: Any) -> Any:
    """A NumPy number, string or array as Python's own."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"JSON has no form for a value of type {type(value).__name__}")


_ENCODER = msgspec.json.Encoder(enc_hook=_plain)


def encode(body: object, subject: str = "The request") -> bytes:
    try:
        return _ENCODER.encode(body)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise SlackwaterError(f"{subject} cannot be sent: {error}.") from None


def fields_of(request: object, subject: str = "The request") -> dict[str, Any]:
    if isinstance(request, str):
        return {"prompt": request}
    if not isinstance(request, Mapping):
        missing = request is None or (isinstance(request, float) and request != request)
        found = "is empty" if missing else f"has the type {type(request).__name__}"
        raise SlackwaterError(f"{subject} {found}; it must be a prompt, or a mapping of fields.")
    fields = dict(request)
    # The server takes only text here. Ids are often integers, which pandas turns into floats in a column with gaps.
    if isinstance(reference := fields.get("external_reference"), numbers.Real):
        fields["external_reference"] = str(reference).removesuffix(".0") if reference == reference else None
    return fields


def encode_rows(requests: Any) -> list[msgspec.Raw]:
    encoded = []
    for number, request in enumerate(_rows(requests)):
        subject = f"Row {number} (counting from 0)"
        encoded.append(msgspec.Raw(encode(fields_of(request, subject), subject)))
    return encoded


def _rows(requests: Any) -> Iterable[object]:
    if isinstance(requests, str | Mapping):
        return [requests]
    if isinstance(requests, list | tuple | Iterator):
        return requests
    import narwhals.stable.v2 as nw

    from slackwater.client.frame_input import cells_of, wrap

    if (frame := wrap(requests)) is None:
        return (request for request in requests)
    if isinstance(frame, nw.Series):
        return cells_of(frame)
    names, columns = frame.columns, (cells_of(frame.get_column(name)) for name in frame.columns)
    if len(names) == 1 and names[0] not in _INPUT_FIELDS - {"prompt"}:
        return next(columns)
    if _INPUT_FIELDS.isdisjoint(names):
        raise SlackwaterError(
            "The frame has no column named prompt, messages or text, so its rows are not requests. Pass one column, "
            "or fill a template from several with slackwater.client.frames.run_frame."
        )
    return (
        {str(name): cell for name, cell in zip(names, row, strict=True) if cell is not None}
        for row in zip(*columns, strict=True)
    )
