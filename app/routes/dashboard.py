"""The pages for browsers, and their assets: the dashboard, its login, and the API reference."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

from slackwater.app.middleware import DASHBOARD_PATH
from slackwater.app.session import session_key

router = APIRouter(include_in_schema=False)

_FOLDER = Path(__file__).parent.parent / "dashboard"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {file.relative_to(_FOLDER).as_posix(): file for file in _FOLDER.rglob("*") if file.suffix in _TYPES}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


@router.get("/docs")
async def api_reference() -> Response:
    """Replaces FastAPI's page, which would run an unpinned CDN script and an inline one on the admin's origin."""
    response = _file("docs.html")
    response.headers["content-security-policy"] = "script-src 'self' https://cdn.jsdelivr.net; frame-ancestors 'none'"
    return response


@router.get(DASHBOARD_PATH)
@router.get(f"{DASHBOARD_PATH}/")
async def page(request: Request) -> Response:
    gateway = request.state.gateway
    return _file("index.html" if await session_key(request, gateway.store, gateway.threads) else "login.html")


@router.get(DASHBOARD_PATH + "/{name:path}")
async def asset(name: str) -> Response:
    if name not in _FILES or name.endswith(".html"):
        raise HTTPException(404)
    return _file(name)


def _file(name: str) -> Response:
    return Response(_FILES[name].read_bytes(), headers=_HEADERS, media_type=_TYPES[_FILES[name].suffix])
