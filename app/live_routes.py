"""Calls the endpoints of live requests directly, because FastAPI's routing and injection delay each first token."""

from collections.abc import Iterable

from fastapi import APIRouter
from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send


class LiveRoutes:
    """Takes the POST routes of `routers`, each under its prefix, and passes every other request on.

    Such an endpoint must be async, take only `request` and strings from its own path, and return a `Response`.
    """

    def __init__(self, app: ASGIApp, routers: Iterable[tuple[str, APIRouter]]) -> None:
        self._app = app
        self._routes = [
            (compile_path(prefix + route.path)[0], tuple(route.param_convertors), route.endpoint)
            for prefix, router in routers
            for route in router.routes
            if isinstance(route, APIRoute) and route.methods == {"POST"}
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST":
            for pattern, names, endpoint in self._routes:
                if match := pattern.match(scope["path"]):
                    response = await endpoint(request=Request(scope, receive), **{name: match[name] for name in names})
                    await response(scope, receive, send)
                    return
        await self._app(scope, receive, send)
