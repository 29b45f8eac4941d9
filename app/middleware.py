"""What happens around every route: a request id, the key check, errors in the caller's dialect, and a log line."""

import hmac
import logging
import re
import time
import uuid

from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from slackwater.app.bodies import BodyTimeout
from slackwater.app.budget import Reservation
from slackwater.app.gateway import Gateway
from slackwater.app.http_io import Caller, json_response
from slackwater.app.keys import require_admin
from slackwater.app.session import session_key
from slackwater.app.sync.cold_start import NotLoaded
from slackwater.core import logs
from slackwater.core.errors import Failure, Kind, RateLimited, RequestError
from slackwater.protocol.common.errors import NO_ROUTE, ErrorEnvelope, WorkersAIError, openai_error, workers_ai_error
from slackwater.protocol.common.field_errors import field_error, printable
from slackwater.store.types import Key

log = logging.getLogger(__name__)

PUBLIC_PATHS = frozenset({"/", "/docs", "/openapi.json", "/health/live", "/health/ready"})
METRICS_PATH = "/metrics"
DASHBOARD_PATH = "/dashboard"
"""Public, because the dashboard's files hold no data. They fetch it from routes that need a key or a login."""

_OPENAI_PATH = re.compile(r"(/client/v4/accounts/[^/]+/ai)?/v1/|/(de)?tokenize$")
_PRIVATE = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]
_ERROR_HEADERS = {
    Kind.UNAUTHORIZED: {"www-authenticate": "Bearer"},
    Kind.NO_CAPACITY: {"retry-after": "1"},
    Kind.UNAVAILABLE: {"retry-after": "1"},
    # Without this header, the SDKs would retry these errors twice.
    Kind.CONFLICT: {"x-should-retry": "false"},
    Kind.OVER_QUOTA: {"x-should-retry": "false"},
    Kind.STORAGE_FULL: {"x-should-retry": "false"},
}


class Middleware:
    """Plain ASGI, because every token passes through it. A path needs a key unless it is listed as public."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request_id, began = str(uuid.uuid4()), time.monotonic()
        status: int | None = None

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if status is None:
                status = message["status"]
                value = request_id.encode()
                message["headers"] = [*message["headers"], (b"x-request-id", value), (b"cf-ai-req-id", value)]
                if scope["path"].startswith("/admin/"):
                    message["headers"] += _PRIVATE
            await send(message)

        logs.request_id.set(request_id)
        try:
            if not _is_public(scope["path"]):
                await _authenticate(scope, request_id)
            await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            pass
        except Exception as error:
            if status is not None:
                raise
            if isinstance(error, RateLimited) and (caller := scope["state"].get("caller")):
                caller.gateway.keys.note_rate_limited(caller.key, error)
            response = _error_response(scope["path"], _as_request_error(error, request_id))
            _drop_frames(error)
            await response(scope, receive, send_with_id)
        finally:
            if caller := scope["state"].get("caller"):
                caller.reservation.release()
            _log_request(scope, status, time.monotonic() - began)


def _is_public(path: str) -> bool:
    return path in PUBLIC_PATHS or f"{path}/".startswith(f"{DASHBOARD_PATH}/")


async def _authenticate(scope: Scope, request_id: str) -> None:
    gateway: Gateway = scope["state"]["gateway"]
    authorization = Headers(scope=scope).get("authorization", "")
    if not authorization and (login := await session_key(Request(scope), gateway.store, gateway.threads)):
        scope["state"]["caller"] = _caller(gateway, login.key, request_id, login.token)
        return
    if scope["path"] != METRICS_PATH:
        scope["state"]["caller"] = _caller(gateway, await gateway.keys.authenticate(authorization), request_id)
        return
    metrics_key = gateway.settings.metrics_key
    if not (metrics_key and hmac.compare_digest(authorization.encode(), f"Bearer {metrics_key}".encode())):
        require_admin(await gateway.keys.authenticate(authorization))


def _caller(gateway: Gateway, key: Key, request_id: str, session: str | None = None) -> Caller:
    return Caller(gateway, key, request_id, Reservation(gateway.budget, key.account), session)


def _drop_frames(error: BaseException | None) -> None:
    """An error that has crossed a thread is in a reference cycle, and its frames would keep a body in memory."""
    while error is not None:
        error = error.with_traceback(None).__context__


def _as_request_error(error: Exception, request_id: str) -> RequestError:
    if isinstance(error, RequestError):
        return error
    log.error("The request failed.", exc_info=error)
    return RequestError(Kind.INTERNAL, f"The server failed; its log has the cause under {request_id}.")


def _error_response(path: str, error: RequestError) -> Response:
    status, body = openai_error(error.failure) if _OPENAI_PATH.match(path) else workers_ai_error(error.failure)
    if isinstance(error, RateLimited | NotLoaded):
        return json_response(body, status, {"retry-after": str(error.retry_after_s)})
    if isinstance(error, BodyTimeout):
        return json_response(body, status, {"connection": "close"})
    return json_response(body, status, _ERROR_HEADERS.get(error.failure.kind))


def _log_request(scope: Scope, status: int | None, seconds: float) -> None:
    """The query and the body are private, and are not logged. `status` is None if the client left first."""
    path = scope["path"]
    if logs.request_log.isEnabledFor(logging.INFO) and not _is_public(path) and path != METRICS_PATH:
        caller: Caller | None = scope["state"].get("caller")
        fields = {"method": scope["method"], "path": path[:200], "status": status, "ms": round(1000 * seconds, 1)}
        logs.request_log.info("request", extra={"fields": fields | {"key": caller and caller.key.id}})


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
    return _error_response(request.scope["path"], field_error(fault["loc"][1:], f"in the URL {rule}"))
