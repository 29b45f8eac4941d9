"""An account's own usage and budgets, which any of its keys may read."""

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from slackwater.app.http_io import Caller, json_response, threaded
from slackwater.app.openapi import route_spec
from slackwater.app.usage_report import By, FirstDay, Format, LastDay, csv_response, report_groups
from slackwater.protocol.common.errors import ErrorEnvelope
from slackwater.protocol.workers_ai.run import Envelope
from slackwater.store.accounts.management import AccountDetails
from slackwater.store.accounts.usage import UsageLine

router = APIRouter(tags=["Usage"])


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
    request: Request, by: By = "key,model,tier", first: FirstDay = None, last: LastDay = None, format: Format = "json"
) -> Response:
    caller, groups = Caller.of(request), report_groups(by, first, last)
    store, account = caller.gateway.store, caller.key.account
    lines = store.usage.report(groups, first, last, account)
    if format == "csv":
        return csv_response(lines, groups, first, last)
    key = store.accounts.key(caller.key.id)
    budget = KeyBudget(key.id, key.token_budget, key.tokens_used)
    return json_response(Envelope(OwnUsage(store.accounts.get(account), budget, lines)))
