"""One HTTP call, repeated for as long as that is safe."""

import random
import time

import httpx

from slackwater.core.errors import SlackwaterError

_OVER_QUOTA = 3036
_LONGEST_PAUSE_S = 5.0


class ApiError(SlackwaterError):
    """The server refused the call, or failed in it."""

    def __init__(self, message: str, status: int, code: int | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    @property
    def temporary(self) -> bool:
        return self.status in (502, 503, 504) or (self.status == 429 and self.code != _OVER_QUOTA)


class Unreachable(SlackwaterError):
    """No answer came. The server may or may not have acted."""


def send(
    http: httpx.Client, request: httpx.Request, retry_s: float, *, repeatable: bool, stream: bool = False
) -> httpx.Response:
    """A call that is not `repeatable` is sent again only if the server is known not to have begun on it."""
    waited_s, pause_s = 0.0, 0.25  # Only pauses count towards `retry_s`, or one long timeout would use it up.
    while True:
        retry_after_s, failure = 0.0, SlackwaterError()
        try:
            response = http.send(request, stream=stream)
            if response.is_success:
                return response
            response.read()
        except httpx.LocalProtocolError:
            raise SlackwaterError("A key or a header must be one line of text; check SLACKWATER_API_KEY.") from None
        except httpx.UnsupportedProtocol:
            raise SlackwaterError("The URL must start with http:// or https://; check SLACKWATER_URL.") from None
        except httpx.HTTPError as error:
            failure = unreachable(http, error)
            may_retry = repeatable or isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
        else:
            failure = api_error = _api_error(http, response)
            may_retry = api_error.temporary and (repeatable or api_error.code is not None)
            retry_after_s = int(after) if (after := response.headers.get("retry-after", "")).isdecimal() else 0
        wait_s = max(retry_after_s, pause_s * random.uniform(0.5, 1))
        if not may_retry or (waited_s := waited_s + wait_s) > retry_s:
            raise failure
        time.sleep(wait_s)
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


def unreachable(http: httpx.Client, error: httpx.HTTPError) -> Unreachable:
    return Unreachable(f"Cannot reach Slackwater at {_redacted_url(http)} ({error}); start it, or set SLACKWATER_URL.")


def not_slackwater(http: httpx.Client, status: int) -> ApiError:
    return ApiError(
        f"{_redacted_url(http)} did not answer as Slackwater does (HTTP {status}); check SLACKWATER_URL.", status
    )


def _api_error(http: httpx.Client, response: httpx.Response) -> ApiError:
    try:
        error = response.json()["errors"][0]
        return ApiError(error["message"], response.status_code, error["code"])
    except (ValueError, LookupError, TypeError):
        pass
    try:
        return ApiError(response.json()["error"]["message"], response.status_code)
    except (ValueError, LookupError, TypeError):
        return not_slackwater(http, response.status_code)


def _redacted_url(http: httpx.Client) -> str:
    return str(http.base_url.copy_with(userinfo=b"")).rstrip("/")
