"""Keys. A change holds at once on this gateway, and within two seconds on the others."""

import asyncio
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from slackwater.app.admin.support import Id, admin_spec, audited_response, store_of
from slackwater.app.bodies import read_json
from slackwater.app.http_io import Caller, json_response
from slackwater.protocol.admin import KeyRules, NewKey
from slackwater.protocol.common.body import validated_fields
from slackwater.store.accounts.audit import describe_change, describe_key, describe_new_key
from slackwater.store.accounts.management import KeyDetails

router = APIRouter()


class CreatedKey(Struct):
    secret: str
    """The secret is shown only this once."""
    key: KeyDetails


@router.get("/keys", openapi_extra=admin_spec(list[KeyDetails]))
def list_keys(request: Request) -> Response:
    return json_response(store_of(request).accounts.keys())


@router.post("/keys", openapi_extra=admin_spec(CreatedKey, NewKey))
async def create_key(request: Request) -> Response:
    store, rules = store_of(request), await _rules(request, NewKey)
    account = rules.pop("account")
    key, secret = await asyncio.to_thread(store.keys.create, account, **rules)
    created = CreatedKey(secret, await asyncio.to_thread(store.accounts.key, key.id))
    return await audited_response(request, describe_new_key(key.id, account, rules), created)


@router.patch("/keys/{key_id}", openapi_extra=admin_spec(KeyDetails, KeyRules))
async def change_key(key_id: Id, request: Request) -> Response:
    accounts, rules = store_of(request).accounts, await _rules(request, KeyRules)
    before = await asyncio.to_thread(accounts.key, key_id)
    after = await asyncio.to_thread(accounts.change_key, key_id, **rules)
    await Caller.of(request).gateway.keys.refresh()
    return await audited_response(request, describe_change(_described(before), asdict(before), rules), after)


@router.post("/keys/{key_id}/revoke", openapi_extra=admin_spec(KeyDetails))
async def revoke_key(key_id: Id, request: Request) -> Response:
    """Revoking cannot be undone. The key's batches still run."""
    accounts = store_of(request).accounts
    before = await asyncio.to_thread(accounts.key, key_id)
    after = await asyncio.to_thread(accounts.revoke_key, key_id)
    await Caller.of(request).gateway.keys.refresh()
    key = _described(after)
    action = f"Did not revoke {key}: it was already revoked" if before.revoked_at else f"Revoked {key}"
    return await audited_response(request, action, after)


def _described(key: KeyDetails) -> str:
    return describe_key(key.id, key.account, key.name)


async def _rules(request: Request, body: type[KeyRules]) -> dict[str, Any]:
    rules = await read_json(request, lambda value: validated_fields(body, value))
    if rules.get("models"):
        rules["models"] = sorted({(await Caller.of(request).model(name)).name for name in rules["models"]})
    return rules
