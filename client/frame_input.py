"""Reads pandas, Polars and Arrow frames through Narwhals, so that equal cells are equal whichever library held them."""

from datetime import datetime, time
from typing import Any

import narwhals.stable.v2 as nw
from narwhals.exceptions import DuplicateError

from slackwater.core.errors import SlackwaterError

Frame = nw.DataFrame[Any]
Series = nw.Series[Any]


def wrap(data: Any) -> Frame | Series | None:
    """None if `data` is no frame or series. A lazy frame is collected."""
    if type(data).__module__.startswith("pyarrow"):
        data = _whole_arrow(data)
    try:
        found = nw.from_native(data, allow_series=True, pass_through=True)
    except DuplicateError as error:
        raise SlackwaterError(f"Two columns have one name; rename one. {error}") from None
    if isinstance(found, nw.LazyFrame):
        return found.collect()
    return found if isinstance(found, nw.DataFrame | nw.Series) else None


def _whole_arrow(data: Any) -> Any:
    """Narwhals takes tables and chunked arrays, but not the batches and arrays that they are made of."""
    import pyarrow as pa

    if isinstance(data, pa.RecordBatch):
        return pa.Table.from_batches([data])
    return pa.chunked_array([data]) if isinstance(data, pa.Array) else data


def cells_of(column: Series) -> list[Any]:
    """The column's values as Python's own, with None for null, NaN, NA and NaT."""
    missing = column.is_null().to_list()
    if column.dtype == nw.Float32:  # Widened without its text, 0.1 would become 0.10000000149.
        texts = column.cast(nw.String).to_list()
        return [None if gap else _cell(float(text)) for text, gap in zip(texts, missing, strict=True)]
    return [None if gap else _cell(value) for value, gap in zip(column.to_list(), missing, strict=True)]


def _cell(value: Any) -> Any:
    match value:
        case str():
            return value
        case float() if value != value:
            return None
        case float() if value.is_integer() and abs(value) <= 2**53:  # One gap turns a pandas column's 17 into 17.0.
            return int(value)
        case datetime() if value.tzinfo is None and value.time() == time():  # pandas holds a date as its midnight.
            return value.date()
        case list():
            return [_cell(each) for each in value]
        case dict():
            return {key: _cell(each) for key, each in value.items()}
    return _cell(value.tolist()) if hasattr(value, "tolist") else value
