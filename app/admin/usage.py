"""Every account's usage and cost."""

from fastapi import APIRouter, Request, Response

from slackwater.app.admin.support import admin_spec, store_of
from slackwater.app.http_io import json_response
from slackwater.app.usage_report import By, FirstDay, Format, LastDay, csv_response, report_groups
from slackwater.store.accounts.usage import UsageLine

router = APIRouter()


@router.get("/usage", openapi_extra=admin_spec(list[UsageLine]))
def get_usage(
    request: Request,
    by: By = "account,key,model,tier",
    first: FirstDay = None,
    last: LastDay = None,
    format: Format = "json",
) -> Response:
    groups = report_groups(by, first, last)
    lines = store_of(request).usage.report(groups, first, last)
    return json_response(lines) if format == "json" else csv_response(lines, groups, first, last)
