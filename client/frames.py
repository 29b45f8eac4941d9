"""`slackwater run` for a pandas, Polars or Arrow frame."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from datetime import datetime
from numbers import Integral
from typing import Any

import narwhals.stable.v2 as nw

from slackwater.client.api import Client
from slackwater.client.frame_input import Frame, cells_of, wrap
from slackwater.client.frame_output import BOOLEAN, TEXT, ColumnType, with_columns
from slackwater.client.frame_progress import FrameProgress
from slackwater.client.frame_schema import AnswerFormat
from slackwater.client.jobs import EmbeddingTask, PromptTask, RowResult, Task, run_rows
from slackwater.client.jobs.cells import unique
from slackwater.client.jobs.columns import position
from slackwater.client.jobs.tasks import RowFailed
from slackwater.core.config import load_settings
from slackwater.core.errors import SlackwaterError

__all__ = ["run_frame"]

_NO_SUCH_COLUMN = " An index is no column. If those are not the header, check the frame's header row and separator."


def run_frame(
    model: str,
    frame: Any,
    prompt: str | None = None,
    *,
    schema: Any = None,
    system: str | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    embed: str | None = None,
    truncate: bool = False,
    fresh: bool = False,
    retry_failed: bool = False,
    priority: int | None = None,
    not_before: datetime | str | None = None,
    completion_window: str | None = None,
    client: Client | None = None,
    progress: bool = True,
) -> Any:
    """Queue a request for each row, wait, and return a new frame of the same kind with the answers beside the rows.

    `{name}` in `prompt` is replaced by that column's value. The answer goes in `answer`, or with a `schema` (a pydantic
    model or a JSON schema) in one typed column for each field. `embed` names a column to turn into vectors instead.
    `cut` marks the answers that `max_tokens` ended, and `error` says why a row has no answer.

    Answers are kept on this machine, so the same call resumes after an interrupt, and after an edit only the rows that
    changed run. `fresh` runs them all. `truncate` shortens a row that is past the model's context.
    """
    answer_format = AnswerFormat(schema)
    max_tokens, priority = _whole("max_tokens", max_tokens), _whole("priority", priority)
    options: dict[str, Any] = {"system": system, "max_tokens": max_tokens, "temperature": temperature}
    task = _task(prompt, embed, truncate, options | {"schema": answer_format.requested})
    table = _table(frame, task)
    names = [str(name) for name in table.columns]
    used = sorted({position(name, names, _NO_SUCH_COLUMN) for name in task.wanted})
    columns, shown = answer_format.columns(task.added), FrameProgress(len(table), progress)
    with ExitStack() as stack:
        results: Iterable[RowResult] = ()
        try:
            if len(table):
                rows = zip(*(cells_of(table.get_column(table.columns[at])) for at in used), strict=True)
                running = run_rows(
                    client or stack.enter_context(Client(retry_s=0)),  # The job itself waits for a server that is down.
                    model,
                    task,
                    [names[at] for at in used],
                    _valid_text(rows),
                    data_dir=load_settings({}, os.environ).data_dir,
                    name="a DataFrame",
                    fresh=fresh,
                    retry_failed=retry_failed,
                    priority=priority,
                    not_before=not_before,
                    completion_window=completion_window,
                    on_progress=shown.update,
                )
                results = stack.enter_context(running).outcomes()
        except KeyboardInterrupt:
            shown.interrupted()
            raise
        *_, cut, errors = cells = _cells(results, answer_format, columns)
    shown.finish(len(errors) - errors.count(None), sum(cut))
    kinds = [*columns.values(), BOOLEAN, TEXT]
    added = unique([*columns, "cut", "error"], names)
    return with_columns(table, dict(zip(added, zip(kinds, cells, strict=True), strict=True)))


def _task(prompt: str | None, embed: str | None, truncate: bool, options: dict[str, Any]) -> Task:
    if embed is not None:
        if given := [name for name, value in ({"prompt": prompt} | options).items() if value is not None]:
            raise SlackwaterError(f"`{given[0]}` does not go with `embed`; leave it out.")
        return EmbeddingTask(embed, truncate=truncate)
    if not isinstance(prompt, str):
        raise SlackwaterError("Say what to do with each row: a prompt such as 'Classify: {body}', or embed='body'.")
    if options["max_tokens"] is not None and options["max_tokens"] < 1:
        raise SlackwaterError("`max_tokens` must be above 0.")
    return PromptTask(prompt, truncate=truncate, **options)


def _whole(name: str, number: Any) -> int | None:
    """A NumPy integer as Python's own."""
    if number is not None and not isinstance(number, Integral):
        raise SlackwaterError(f"`{name}` must be a whole number.")
    return None if number is None else int(number)


def _table(frame: Any, task: Task) -> Frame:
    if (found := wrap(frame)) is None:
        raise SlackwaterError(f"Pass a pandas, Polars or Arrow frame after the model, not a {type(frame).__name__}.")
    if isinstance(found, nw.Series):
        return found.alias(found.name or task.wanted[0]).to_frame()
    if not found.columns:
        raise SlackwaterError("The frame is empty: it has no columns.")
    return found


def _valid_text(rows: Iterable[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
    """The rows unchanged, refusing one that has half of a surrogate pair, which UTF-8 cannot encode."""
    for number, row in enumerate(rows):
        try:
            "".join(cell for cell in row if isinstance(cell, str)).encode()
        except UnicodeEncodeError as error:
            raise SlackwaterError(f"Row {number} (counting from 0) is not valid text: {error.reason}.") from None
        yield tuple(row)


def _cells(results: Iterable[RowResult], answer_format: AnswerFormat, kinds: dict[str, ColumnType]) -> list[list[Any]]:
    """The answers' columns, then `cut`, then `error`."""
    columns: list[list[Any]] = [[] for _ in range(len(kinds) + 2)]
    for result in results:
        cells, error = [None] * len(kinds), result.error
        try:
            cells = cells if result.values is None else answer_format.cells(result.values, kinds)
        except RowFailed as failure:
            error = str(failure)
        for column, cell in zip(columns, [*cells, result.cut, error], strict=True):
            column.append(cell)
    return columns
