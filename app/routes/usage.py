"""An account's own usage and budgets, which any of its keys may read."""

from datetime import date
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from msgspec import Struct

from slackwater.app.http_io import Caller, json_response, threaded
from slackwater.app.openapi import route_spec
from slackwater.protocol.common.errors import ErrorEnvelope
from slackwater.protocol.common.field_errors import field_error
from slackwater.protocol.workers_ai.run import Envelope
from slackwater.store.accounts.management import AccountDetails
from slackwater.store.accounts.usage import GROUPS, UsageLine

router = APIRouter(tags=["Usage"])

By = Annotated[str, Query(description=f"Any of {', '.join(GROUPS)}, joined by commas.")]
FirstDay = Annotated[date | None, Query(alias="from", description="The first day, in UTC.")]
LastDay = Annotated[date | None, Query(alias="to", description="The last day, which is included.")]


class KeyBudget(Struct):
    id: str
    token_budget: int | None
    tokens_used: int


class OwnUsage(Struct):
    account: AccountDetails
    key: KeyBudget
    """The key that made this call."""
    usage: list[UsageLine]


@router.get("/usage", openapi_extra=route_spec(Envelope[OwnUsage], ErrorEnvelope))
@threaded
def get_own_usage(
    request: Request, by: By = "key,model,tier", first: FirstDay = None, last: LastDay = None
) -> Response:
    caller = Caller.of(request)
    store, account = caller.gateway.store, caller.key.account
    lines, key = (
        store.usage.report(report_groups(by, first, last), first, last, account),
        store.accounts.key(caller.key.id),
    )
    own = OwnUsage(store.accounts.get(account), KeyBudget(key.id, key.token_budget, key.tokens_used), lines)
    return json_response(Envelope(own))


def report_groups(by: str, first: date | None, last: date | None) -> list[str]:
    """Check the parameters of a usage report, and return what it is grouped by."""
    groups = list(dict.fromkeys(filter(None, map(str.strip, by.lower().split(",")))))
    if not set(groups) <= GROUPS.keys():
        raise field_error(("by",), f"in the URL must list only {', '.join(GROUPS)}")
    if first and last and first > last:
        raise field_error(("from",), "in the URL is after `to`; swap them")
    return groups
