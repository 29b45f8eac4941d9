"""The gateway as an ASGI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from slackwater.app import admin
from slackwater.app.gateway import Gateway, running
from slackwater.app.live_routes import LiveRoutes
from slackwater.app.middleware import CrossOrigin, Middleware, bad_parameter, no_route
from slackwater.app.openapi import document
from slackwater.app.routes import (
    ACCOUNT,
    anthropic,
    anthropic_batches,
    batches,
    dashboard,
    files,
    health,
    metrics,
    models,
    openai,
    openai_batches,
    responses,
    run,
    subscriptions,
    tokenization,
    usage,
    webhooks,
)
from slackwater.core.addresses import AddressGuard
from slackwater.core.settings import Settings
from slackwater.store import Store


def create_app(settings: Settings, store: Store) -> FastAPI:
    """The server must run the app's lifespan. The caller closes `store` afterwards."""
    guard = AddressGuard(settings.webhook_allow)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Gateway]]:
        async with running(settings, store, guard) as gateway:
            yield {"gateway": gateway}

    app = FastAPI(
        title="Slackwater",
        summary="Sync and queued inference, in Workers AI's, OpenAI's and Anthropic's formats.",
        version=version("slackwater"),
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: no_route, RequestValidationError: bad_parameter},
    )
    live = [("", openai.router), (ACCOUNT, run.router), (ACCOUNT, openai.router), ("", run.binding)]
    app.add_middleware(LiveRoutes, routers=[*live, ("", anthropic.router)])
    app.add_middleware(Middleware)
    app.add_middleware(CrossOrigin, origins=settings.cors_origin)  # The last to be added runs first.
    app.include_router(anthropic.models)  # It goes before OpenAI's routes, which have the same paths.
    app.include_router(run.router, prefix=ACCOUNT)
    app.include_router(run.binding)
    for router in (openai.router, responses.router, openai_batches.router, files.router, webhooks.router):
        app.include_router(router)
        app.include_router(router, prefix=ACCOUNT, include_in_schema=False)
    app.include_router(anthropic.router)
    app.include_router(anthropic_batches.router)
    app.include_router(tokenization.router)
    for prefix in ("/v1", f"{ACCOUNT}/v1"):  # SGLang has these routes under /v1 too.
        app.include_router(tokenization.router, prefix=prefix, include_in_schema=False)
    app.include_router(batches.router, prefix=ACCOUNT)
    app.include_router(usage.router, prefix=ACCOUNT)
    app.include_router(models.router, prefix=ACCOUNT)
    app.include_router(models.binding)
    app.include_router(subscriptions.router)
    app.include_router(admin.router)
    app.include_router(dashboard.router)
    app.include_router(health.router)
    app.include_router(metrics.router)
    app.openapi = cache(lambda: document(app))  # type: ignore[method-assign]
    return app
