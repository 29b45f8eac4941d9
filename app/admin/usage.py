"""Usage and cost, as JSON and as CSV."""

import csv
import io
from dataclasses import asdict, fields
from datetime import date
from typing import Literal

from fastapi import APIRouter, Request, Response

from slackwater.app.admin.support import admin_spec, store_of
from slackwater.app.http_io import json_response
from slackwater.app.usage_query import By, FirstDay, LastDay, report_groups
from slackwater.store.accounts.budgets import today
from slackwater.store.accounts.usage import GROUPS, UsageLine

router = APIRouter()


@router.get("/usage", openapi_extra=admin_spec(list[UsageLine]))
def get_usage(
    request: Request,
    by: By = "account,key,model,tier",
    first: FirstDay = None,
    last: LastDay = None,
    format: Literal["json", "csv"] = "json",
) -> Response:
    groups = report_groups(by, first, last)
    lines = store_of(request).usage.report(groups, first, last)
    if format == "json":
        return json_response(lines)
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
