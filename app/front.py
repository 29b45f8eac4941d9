"""What happens around every route: a request id, the key check, and errors in the caller's dialect."""

import logging
import re
import uuid

from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from slackwater.app.exchange import Caller, json_response
from slackwater.core.errors import Failure, Kind, RequestError
from slackwater.protocol.errors import NO_ROUTE, ErrorEnvelope, WorkersAIError, openai_error, workers_ai_error
from slackwater.protocol.reading import printable, refusal

log = logging.getLogger(__name__)

PUBLIC_PATHS = frozenset({"/", "/docs", "/openapi.json", "/health/live", "/health/ready"})

_OPENAI_PATH = re.compile(r"(/client/v4/accounts/[^/]+/ai)?/v1/")
_ERROR_HEADERS = {
    Kind.UNAUTHORIZED: {"www-authenticate": "Bearer"},
    Kind.NO_CAPACITY: {"retry-after": "1"},
    Kind.UNAVAILABLE: {"retry-after": "1"},
    # The SDKs would send a conflict again, twice.
    Kind.CONFLICT: {"x-should-retry": "false"},
}


class Front:
    """Plain ASGI, because every token passes through it. A path needs a key unless it is listed as public."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request_id = str(uuid.uuid4())
        started = False

        async def send_with_id(message: Message) -> None:
            nonlocal started
            if not started:
                started = True
                value = request_id.encode()
                message["headers"] = [*message["headers"], (b"x-request-id", value), (b"cf-ai-req-id", value)]
            await send(message)

        try:
            if scope["path"] not in PUBLIC_PATHS:
                gateway = scope["state"]["gateway"]
                key = await gateway.keys.authenticate(Headers(scope=scope).get("authorization", ""))
                scope["state"]["caller"] = Caller(gateway, key, request_id)
            return await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            return
        except Exception as error:
            if started:
                raise
            if isinstance(error, RequestError):
                failure = error.failure
            else:
                log.exception("Request %s failed.", request_id)
                failure = Failure(Kind.INTERNAL, f"The server failed; its log has the cause under {request_id}.")
        await _error_response(scope["path"], failure)(scope, receive, send_with_id)


def _error_response(path: str, failure: Failure) -> Response:
    status, body = openai_error(failure) if _OPENAI_PATH.match(path) else workers_ai_error(failure)
    return json_response(body, status, _ERROR_HEADERS.get(failure.kind))


async def no_route(request: Request, error: HTTPException) -> Response:
    path = request.scope["path"]
    message = f"No route for {request.method} {printable(path, 200)}; /docs lists the routes."
    if path.startswith("/v1/"):
        return json_response(openai_error(Failure(Kind.NOT_FOUND, message))[1], error.status_code, error.headers)
    status = 400 if path.startswith("/client/v4/") and error.status_code == 404 else error.status_code
    return json_response(ErrorEnvelope(errors=[WorkersAIError(NO_ROUTE, message)]), status, error.headers)


async def bad_parameter(request: Request, error: RequestValidationError) -> Response:
    fault = error.errors()[0]
    rule = "must be given" if fault["type"] == "missing" else fault["msg"].replace("Input should", "must")
    return _error_response(request.scope["path"], refusal(fault["loc"][1:], f"in the URL {rule}").failure)
