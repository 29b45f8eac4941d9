"""Logging in and out, and the log of what operators have done."""

import asyncio

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from slackwater.app.admin.support import Before, Limit, admin_spec, audited_response, store_of
from slackwater.app.http_io import Caller, json_response
from slackwater.app.session import set_cookie
from slackwater.core.errors import Kind, RequestError
from slackwater.store.accounts.audit import AdminAction

router = APIRouter()


class SessionState(Struct):
    logged_in: bool


@router.post("/session", openapi_extra=admin_spec(SessionState))
async def log_in(request: Request) -> Response:
    """Sets the dashboard's cookie, which is good for 12 hours or until the admin key changes."""
    caller = Caller.of(request)
    if caller.session:
        raise RequestError(Kind.FORBIDDEN, "A login cannot renew itself; send the admin key.")
    token = await asyncio.to_thread(caller.gateway.store.sessions.open, caller.key)
    set_cookie(request, response := await audited_response(request, "Logged in", SessionState(True)), token)
    return response


@router.delete("/session", openapi_extra=admin_spec(SessionState))
async def log_out(request: Request) -> Response:
    if token := Caller.of(request).session:
        await asyncio.to_thread(store_of(request).sessions.close, token)
    set_cookie(request, response := await audited_response(request, "Logged out", SessionState(False)), None)
    return response


@router.get("/actions", openapi_extra=admin_spec(list[AdminAction]))
def list_actions(request: Request, limit: Limit = 50, before: Before = None) -> Response:
    """The audit log, newest first."""
    return json_response(store_of(request).audit.list(limit, before))
