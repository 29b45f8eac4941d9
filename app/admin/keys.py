"""Accounts and keys. A change holds at once on this gateway, and within two seconds on the others."""

import asyncio
import json
from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from slackwater.app.admin.support import Id, answers, logged, store_of
from slackwater.app.exchange import Caller, json_response, read_json
from slackwater.protocol.admin import KeyRules, NewKey
from slackwater.protocol.schema import validate
from slackwater.store.accounts import KeyDetails

router = APIRouter()


class AccountName(Struct):
    id: str
    name: str


class CreatedKey(Struct):
    secret: str
    """It cannot be shown again."""
    key: KeyDetails


@router.get("/accounts", openapi_extra=answers(list[AccountName]))
def list_accounts(request: Request) -> Response:
    """An account is made with its first key."""
    return json_response([AccountName(*each) for each in store_of(request).accounts.names().items()])


@router.get("/keys", openapi_extra=answers(list[KeyDetails]))
def list_keys(request: Request) -> Response:
    return json_response(store_of(request).accounts.keys())


@router.post("/keys", openapi_extra=answers(CreatedKey, NewKey))
async def create_key(request: Request) -> Response:
    store, rules = store_of(request), await _rules(request, NewKey)
    account = rules.pop("account")
    key, secret = await asyncio.to_thread(store.keys.create, account, **rules)
    created = CreatedKey(secret, await asyncio.to_thread(store.accounts.key, key.id))
    return await logged(request, f"Created the key {key.id} for {account}: {json.dumps(rules)}", created)


@router.patch("/keys/{key_id}", openapi_extra=answers(KeyDetails, KeyRules))
async def change_key(key_id: Id, request: Request) -> Response:
    rules = await _rules(request, KeyRules)
    details = await asyncio.to_thread(store_of(request).accounts.change_key, key_id, **rules)
    await Caller.of(request).gateway.keys.refresh()
    return await logged(request, f"Changed the key {key_id} of {details.account}: {json.dumps(rules)}", details)


@router.post("/keys/{key_id}/revoke", openapi_extra=answers(KeyDetails))
async def revoke_key(key_id: Id, request: Request) -> Response:
    """It cannot be undone. The key's batches still run."""
    details = await asyncio.to_thread(store_of(request).accounts.revoke_key, key_id)
    await Caller.of(request).gateway.keys.refresh()
    return await logged(request, f"Revoked the key {key_id} of {details.account}", details)


async def _rules(request: Request, body: type[KeyRules]) -> dict[str, Any]:
    rules = await read_json(request, lambda value: validate(body, value).model_dump(exclude_unset=True))
    if rules.get("models"):
        rules["models"] = sorted({(await Caller.of(request).model(name)).name for name in rules["models"]})
    return rules
