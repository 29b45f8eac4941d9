"""Usage and cost, as JSON and as CSV."""

import csv
import io
from dataclasses import asdict, fields
from datetime import date
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from slackwater.app.admin.support import admin_spec, store_of
from slackwater.app.http_io import json_response
from slackwater.protocol.common.field_errors import field_error
from slackwater.store.accounts.usage import GROUPS, UsageLine

router = APIRouter()


@router.get("/usage", openapi_extra=admin_spec(list[UsageLine]))
def get_usage(
    request: Request,
    by: Annotated[str, Query(description=f"Any of {', '.join(GROUPS)}, joined by commas.")] = "account,key,model,tier",
    first: Annotated[date | None, Query(alias="from", description="The first day, in UTC.")] = None,
    last: Annotated[date | None, Query(alias="to", description="The last day, which is included.")] = None,
    format: Literal["json", "csv"] = "json",
) -> Response:
    groups = list(dict.fromkeys(filter(None, map(str.strip, by.lower().split(",")))))
    if not set(groups) <= GROUPS.keys():
        raise field_error(("by",), f"in the URL must list only {', '.join(GROUPS)}")
    if first and last and first > last:
        raise field_error(("from",), "in the URL is after `to`; swap them")
    lines = store_of(request).usage.report(groups, first, last)
    if format == "json":
        return json_response(lines)
    headers = {"content-disposition": 'attachment; filename="slackwater-usage.csv"'}
    return Response(_as_csv(lines, groups), headers=headers, media_type="text/csv")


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
