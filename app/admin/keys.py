"""Accounts and keys. A change holds at once on this gateway, and within two seconds on the others."""

import asyncio
import json
from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from slackwater.app.admin.support import Id, admin_spec, audit_source, audited_response, store_of
from slackwater.app.bodies import read_json
from slackwater.app.http_io import Caller, json_response
from slackwater.app.keys import issue_key
from slackwater.protocol.admin import KeyRules, NewKey
from slackwater.protocol.common.body import validated_fields
from slackwater.store.accounts.management import KeyDetails

router = APIRouter()


class AccountName(Struct):
    id: str
    name: str


class CreatedKey(Struct):
    secret: str
    """The secret is shown only this once."""
    key: KeyDetails


@router.get("/accounts", openapi_extra=admin_spec(list[AccountName]))
def list_accounts(request: Request) -> Response:
    """An account is made with its first key."""
    return json_response([AccountName(*each) for each in store_of(request).accounts.names().items()])


@router.get("/keys", openapi_extra=admin_spec(list[KeyDetails]))
def list_keys(request: Request) -> Response:
    return json_response(store_of(request).accounts.keys())


@router.post("/keys", openapi_extra=admin_spec(CreatedKey, NewKey))
async def create_key(request: Request) -> Response:
    store, rules = store_of(request), await _rules(request, NewKey)
    key, secret = await asyncio.to_thread(issue_key, store, rules, audit_source(request))
    return json_response(CreatedKey(secret, await asyncio.to_thread(store.accounts.key, key.id)))


@router.patch("/keys/{key_id}", openapi_extra=admin_spec(KeyDetails, KeyRules))
async def change_key(key_id: Id, request: Request) -> Response:
    rules = await _rules(request, KeyRules)
    details = await asyncio.to_thread(store_of(request).accounts.change_key, key_id, **rules)
    await Caller.of(request).gateway.keys.refresh()
    return await audited_response(
        request, f"Changed the key {key_id} of {details.account}: {json.dumps(rules)}", details
    )


@router.post("/keys/{key_id}/revoke", openapi_extra=admin_spec(KeyDetails))
async def revoke_key(key_id: Id, request: Request) -> Response:
    """Revoking cannot be undone. The key's batches still run."""
    details = await asyncio.to_thread(store_of(request).accounts.revoke_key, key_id)
    await Caller.of(request).gateway.keys.refresh()
    return await audited_response(request, f"Revoked the key {key_id} of {details.account}", details)


async def _rules(request: Request, body: type[KeyRules]) -> dict[str, Any]:
    rules = await read_json(request, lambda value: validated_fields(body, value))
    if rules.get("models"):
        rules["models"] = sorted({(await Caller.of(request).model(name)).name for name in rules["models"]})
    return rules
