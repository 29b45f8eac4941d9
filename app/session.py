"""The dashboard's login: a cookie that stands for the admin key."""

from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from slackwater.app.threads import NO_ACCOUNT, AccountThreads, Pool
from slackwater.core.errors import Kind, RequestError
from slackwater.store import Store
from slackwater.store.accounts.sessions import SESSION_S
from slackwater.store.types import Key

COOKIE = "slackwater_session"
OWN_PAGE_HEADER = "x-slackwater-dashboard"
"""A browser lets another origin send this only after a CORS preflight, and we grant none for a request with cookies."""


class Login(NamedTuple):
    key: Key
    token: str


async def session_key(request: Request, store: Store, threads: AccountThreads) -> Login | None:
    token = request.cookies.get(COOKIE)
    if not token or not (key := await threads.run(NO_ACCOUNT, Pool.QUERY, lambda: store.sessions.admin(token))):
        return None
    # SameSite keeps other sites from sending the cookie, but not another port or subdomain of this one.
    if request.method not in ("GET", "HEAD") and OWN_PAGE_HEADER not in request.headers:
        raise RequestError(Kind.FORBIDDEN, "Only the dashboard's own pages can change things with its login.")
    return Login(key, token)


def set_cookie(request: Request, response: Response, token: str | None) -> None:
    """Set the session cookie, or clear it if `token` is None."""
    secure = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
    max_age = SESSION_S if token else 0
    response.set_cookie(COOKIE, token or "", max_age, secure=secure, httponly=True, samesite="strict")
