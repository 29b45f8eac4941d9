"""The query parameters of a usage report, which the operator's route and an account's own route share."""

from datetime import date
from typing import Annotated

from fastapi import Query

from slackwater.protocol.common.field_errors import field_error
from slackwater.store.accounts.usage import GROUPS

By = Annotated[str, Query(description=f"Any of {', '.join(GROUPS)}, joined by commas.")]
FirstDay = Annotated[date | None, Query(alias="from", description="The first day, in UTC.")]
LastDay = Annotated[date | None, Query(alias="to", description="The last day, which is included.")]


def report_groups(by: str, first: date | None, last: date | None) -> list[str]:
    """Check the parameters of a usage report, and return what it is grouped by."""
    groups = list(dict.fromkeys(filter(None, map(str.strip, by.lower().split(",")))))
    if not set(groups) <= GROUPS.keys():
        raise field_error(("by",), f"in the URL must list only {', '.join(GROUPS)}")
    if first and last and first > last:
        raise field_error(("from",), "in the URL is after `to`; swap them")
    return groups
