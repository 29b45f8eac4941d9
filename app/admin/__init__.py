"""The admin API: all that the dashboard shows and does."""

from fastapi import APIRouter, Depends, Request

from slackwater.app.admin import accounts, batches, catalogue, keys, models, operators, overview, usage, webhooks
from slackwater.app.http_io import Caller
from slackwater.app.keys import require_admin


async def _require_admin(request: Request) -> None:
    require_admin(Caller.of(request).key)


router = APIRouter(prefix="/admin", tags=["Admin"], dependencies=[Depends(_require_admin)])
for part in (overview, batches, models, catalogue, accounts, keys, usage, webhooks, operators):
    router.include_router(part.router)
