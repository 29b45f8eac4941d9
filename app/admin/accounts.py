"""Each account's weight and monthly budget. An account is made with its first key."""

import asyncio
from dataclasses import asdict

from fastapi import APIRouter, Request, Response

from slackwater.app.admin.support import Id, admin_spec, audited_response, store_of
from slackwater.app.bodies import read_json
from slackwater.app.http_io import Caller, json_response
from slackwater.protocol.admin import AccountPatch
from slackwater.protocol.common.body import validated_fields
from slackwater.store.accounts.audit import describe_change
from slackwater.store.accounts.management import AccountDetails

router = APIRouter(prefix="/accounts")


@router.get("", openapi_extra=admin_spec(list[AccountDetails]))
def list_accounts(request: Request) -> Response:
    return json_response(store_of(request).accounts.all())


@router.patch("/{name:path}", openapi_extra=admin_spec(AccountDetails, AccountPatch))
async def change_account(name: Id, request: Request) -> Response:
    """Work that waited for a higher budget goes on within a few seconds."""
    changes = await read_json(request, lambda value: validated_fields(AccountPatch, value))
    accounts = store_of(request).accounts
    before = await asyncio.to_thread(accounts.named, name)
    after = await asyncio.to_thread(accounts.change, name, **changes)
    await Caller.of(request).gateway.keys.refresh()
    return await audited_response(request, describe_change(f"the account {name}", asdict(before), changes), after)
