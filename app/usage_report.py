"""A usage report's query parameters and CSV, which the operator's route and an account's own route share."""

import csv
import io
from dataclasses import asdict, fields
from datetime import date
from typing import Annotated, Literal

from fastapi import Query, Response

from slackwater.protocol.common.field_errors import field_error
from slackwater.store.accounts.budgets import today
from slackwater.store.accounts.usage import GROUPS, UsageLine

By = Annotated[str, Query(description=f"Any of {', '.join(GROUPS)}, joined by commas.")]
FirstDay = Annotated[date | None, Query(alias="from", description="The first day, in UTC.")]
LastDay = Annotated[date | None, Query(alias="to", description="The last day, which is included.")]
Format = Literal["json", "csv"]


def report_groups(by: str, first: date | None, last: date | None) -> list[str]:
    """Check the parameters of a usage report, and return what it is grouped by."""
    groups = list(dict.fromkeys(filter(None, map(str.strip, by.lower().split(",")))))
    if not set(groups) <= GROUPS.keys():
        raise field_error(("by",), f"in the URL must list only {', '.join(GROUPS)}")
    if first and last and first > last:
        raise field_error(("from",), "in the URL is after `to`; swap them")
    return groups


def csv_response(lines: list[UsageLine], groups: list[str], first: date | None, last: date | None) -> Response:
    headers = {"content-disposition": f'attachment; filename="{_file_name(first, last)}"'}
    return Response(_as_csv(lines, groups), headers=headers, media_type="text/csv")


def _file_name(first: date | None, last: date | None) -> str:
    """Names the period. One that includes today is still growing, so its file is marked as partial."""
    end = last or max(today(), first or date.min)
    return f"slackwater-usage-{first or 'start'}-to-{end}{'-partial' if end >= today() else ''}.csv"


def _as_csv(lines: list[UsageLine], groups: list[str]) -> bytes:
    left_out = {column.name for name, columns in GROUPS.items() if name not in groups for column in columns}
    columns = [field.name for field in fields(UsageLine) if field.name not in left_out]
    writer = csv.DictWriter(text := io.StringIO(), columns, extrasaction="ignore")
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in asdict(line).items()} for line in lines)
    return text.getvalue().encode("utf-8-sig")  # Without the BOM, Excel misreads names that are not ASCII.


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.9f}"
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
