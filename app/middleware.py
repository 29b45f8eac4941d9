"""What happens around every route: CORS, a request id, the key check, errors in the caller's dialect, a log line."""

import hmac
import logging
import re
import time
import uuid
from collections.abc import Sequence

from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from slackwater.app.bodies import BodyTimeout, UnsupportedEncoding
from slackwater.app.budget import Reservation
from slackwater.app.gateway import Gateway
from slackwater.app.http_io import Caller, json_response
from slackwater.app.keys import require_admin
from slackwater.app.session import session_key
from slackwater.app.sync.cold_start import NotLoaded
from slackwater.core import logs
from slackwater.core.errors import Failure, Kind, RateLimited, RequestError
from slackwater.protocol.anthropic.errors import anthropic_error
from slackwater.protocol.common.errors import NO_ROUTE, ErrorEnvelope, WorkersAIError, openai_error, workers_ai_error
from slackwater.protocol.common.field_errors import field_error, printable
from slackwater.store.types import Key

log = logging.getLogger(__name__)

PUBLIC_PATHS = frozenset({"/", "/docs", "/openapi.json", "/health/live", "/health/ready"})
METRICS_PATH = "/metrics"
DASHBOARD_PATH = "/dashboard"
"""Public, because the dashboard's files hold no data. They fetch it from routes that need a key or a login."""

_OPENAI_PATH = re.compile(r"(/client/v4/accounts/[^/]+/ai)?/v1/|/(de)?tokenize$")
_MESSAGES_PATH = re.compile(r"/v1/messages(/|$)")
_OPERATOR_PATH = re.compile(r"/(admin|dashboard|metrics)(/|$)")
_EXPOSED_HEADERS = (
    *("x-request-id", "cf-ai-req-id", "request-id"),
    *("retry-after", "x-should-retry", "x-incomplete", "x-last-line"),
)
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


class CrossOrigin:
    """CORS for the listed origins. It never covers the operators' routes, and never allows cookies."""

    def __init__(self, app: ASGIApp, origins: Sequence[str]) -> None:
        self._app, self._has_origins = app, bool(origins)
        self._cors = CORSMiddleware(
            app, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=_EXPOSED_HEADERS
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        applies = scope["type"] == "http" and (self._has_origins or scope["method"] == "OPTIONS")
        await (self._cors if applies and not _OPERATOR_PATH.match(scope["path"]) else self._app)(scope, receive, send)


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
                elif speaks_anthropic(scope):
                    message["headers"].append((b"request-id", value))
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
            response = _error_response(scope, _as_request_error(error, request_id))
            _drop_frames(error)
            await response(scope, receive, send_with_id)
        finally:
            if caller := scope["state"].get("caller"):
                caller.reservation.release()
            _log_request(scope, status, time.monotonic() - began)


def speaks_anthropic(scope: Scope) -> bool:
    """Anthropic's clients send `anthropic-version`, which tells them from OpenAI's on a path that both APIs have."""
    if scope["path"].startswith("/v1/models"):
        return any(name == b"anthropic-version" for name, _ in scope["headers"])
    return _MESSAGES_PATH.match(scope["path"]) is not None


def _is_public(path: str) -> bool:
    return path in PUBLIC_PATHS or f"{path}/".startswith(f"{DASHBOARD_PATH}/")


async def _authenticate(scope: Scope, request_id: str) -> None:
    gateway: Gateway = scope["state"]["gateway"]
    headers = Headers(scope=scope)
    authorization = headers.get("authorization", "")
    takes_api_key = not authorization and speaks_anthropic(scope)
    if takes_api_key and (secret := headers.get("x-api-key", "").strip()):
        scope["state"]["caller"] = _caller(gateway, await gateway.keys.key_of(secret), request_id)
        return
    if not authorization and (login := await session_key(Request(scope), gateway.store, gateway.threads)):
        scope["state"]["caller"] = _caller(gateway, login.key, request_id, login.token)
        return
    if takes_api_key:
        raise RequestError(Kind.UNAUTHORIZED, "Authentication error: send your key as `x-api-key: KEY`.")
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


def _in_dialect(scope: Scope, failure: Failure) -> tuple[int, object]:
    if speaks_anthropic(scope):
        return anthropic_error(failure, logs.request_id.get())
    return openai_error(failure) if _OPENAI_PATH.match(scope["path"]) else workers_ai_error(failure)


def _error_response(scope: Scope, error: RequestError) -> Response:
    status, body = _in_dialect(scope, error.failure)
    if isinstance(error, UnsupportedEncoding):
        return json_response(body, 415, {"accept-encoding": "gzip, deflate"})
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
        return json_response(
            _in_dialect(request.scope, Failure(Kind.NOT_FOUND, message))[1], error.status_code, error.headers
        )
    status = 400 if path.startswith("/client/v4/") and error.status_code == 404 else error.status_code
    return json_response(ErrorEnvelope(errors=[WorkersAIError(NO_ROUTE, message)]), status, error.headers)


async def bad_parameter(request: Request, error: RequestValidationError) -> Response:
    fault = error.errors()[0]
    rule = "must be given" if fault["type"] == "missing" else fault["msg"].replace("Input should", "must")
    return _error_response(request.scope, field_error(fault["loc"][1:], f"in the URL {rule}"))
