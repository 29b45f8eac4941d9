"""The `Client` class."""

import time
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from datetime import date, datetime
from typing import Any, Generic, TypeVar
from urllib.parse import quote, urlencode

import httpx
import msgspec

from slackwater.client.discovery import find_server
from slackwater.client.requests import Request, encode, encode_rows, fields_of
from slackwater.client.transport import ApiError, not_slackwater, send, unreachable
from slackwater.client.types import Answer, Batch, Model, Page, Result, UsageReport
from slackwater.core.errors import SlackwaterError

T = TypeVar("T")

PAGE_RESULTS = 1000
_AI = "/client/v4/accounts/any/ai"
USAGE_PATH = f"{_AI}/usage"
_POLL_S = 0.5


class BatchWarning(UserWarning):
    """The server has accepted a batch, but expects it to miss its deadline or to wait for its budget."""


class _Envelope(msgspec.Struct, Generic[T]):
    result: T


class _Queued(msgspec.Struct):
    request_id: str
    warning: str | None = None


class _Batches(msgspec.Struct):
    batches: list[Batch]
    has_more: bool


class _Models(msgspec.Struct):
    data: list[Model]


class Client:
    def __init__(
        self, url: str | None = None, key: str | None = None, *, timeout_s: float = 600, retry_s: float = 60
    ) -> None:
        """The defaults are SLACKWATER_URL and SLACKWATER_API_KEY, or else the server and admin key of the settings.

        A call that is safe to repeat is repeated, with up to `retry_s` of pauses in all.
        """
        url, key, may_use_proxy = find_server(url, key)
        headers = {b"authorization": f"Bearer {key}".encode(), b"content-type": b"application/json"}
        try:
            self._http = httpx.Client(
                base_url=url, headers=headers, timeout=httpx.Timeout(timeout_s, connect=10), trust_env=may_use_proxy
            )
        except httpx.InvalidURL as error:
            raise SlackwaterError(f"The server's URL is not valid ({error}); check SLACKWATER_URL.") from None
        self.url, self.retry_s = url.rstrip("/"), retry_s

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, model: str, request: Request, *, affinity: str | None = None) -> Answer:
        """Run a sync request. Requests with equal `affinity` reach the same replica, and so its prefix cache."""
        response = self._send("POST", _run_path(model), _sync_body(request, affinity, stream=False), repeatable=False)
        return self._decode(response, _Envelope[Answer]).result

    def stream(self, model: str, request: Request, *, affinity: str | None = None) -> Iterator[str]:
        """Run a sync request, and yield its text as it is generated. Closing the iterator stops the generation."""
        body = _sync_body(request, affinity, stream=True)
        with closing(self._send("POST", _run_path(model), body, repeatable=False, stream=True)) as response:
            for event in self._events(response):
                if error := event.get("error"):
                    raise ApiError(error["message"], 500)
                first: Any = next((choice for choice in event.get("choices", ()) if choice["index"] == 0), {})
                if text := event.get("response") or first.get("delta", {}).get("content"):
                    yield text

    def submit(
        self,
        model: str,
        requests: Iterable[Request] | Any,
        *,
        idempotency_key: str | None = None,
        webhook_url: str | None = None,
        webhook_secret: str | None = None,
        priority: int | None = None,
        not_before: datetime | str | None = None,
        completion_window: str | None = None,
    ) -> str:
        """Queue a batch, and return its id.

        `requests` may be a pandas, Polars or Arrow column of prompts, or a frame whose columns are request fields.
        Pass your own `idempotency_key` so that rerunning your program does not queue the batch twice.
        Among the account's batches, the highest `priority` runs first. `not_before` needs a time zone. What has not
        finished within `completion_window`, such as "30m", expires. The server's warning comes as a `BatchWarning`.
        """
        body = {"requests": encode_rows(requests), "webhook_url": webhook_url, "webhook_secret": webhook_secret}
        schedule = {"priority": priority, "not_before": not_before, "completion_window": completion_window}
        headers = {"idempotency-key": idempotency_key or str(uuid.uuid4())}
        given = {name: value for name, value in schedule.items() if value is not None}
        response = self._send("POST", f"{_run_path(model)}?queueRequest=true", body | given, headers)
        queued = self._decode(response, _Envelope[_Queued]).result
        if queued.warning:
            warnings.warn(queued.warning, BatchWarning, stacklevel=2)
        return queued.request_id

    def batch(self, batch_id: str) -> Batch:
        return self._decode(self._send("GET", _batch_path(batch_id)), _Envelope[Batch]).result

    def batches(self) -> Iterator[Batch]:
        """The account's batches, newest first."""
        after = ""
        while True:
            page = self._decode(self._send("GET", f"{_AI}/batches?limit=100{after}"), _Envelope[_Batches]).result
            yield from page.batches
            if not page.has_more:
                return
            after = f"&after={page.batches[-1].id}"

    def wait(self, batch_id: str, timeout_s: float | None = None) -> Batch:
        """Wait until the batch ends. After `timeout_s`, raise `TimeoutError` and leave the batch running."""
        began = time.monotonic()
        while (batch := self.batch(batch_id)).ended_at is None:
            if timeout_s is not None and time.monotonic() - began >= timeout_s:
                left = f"The batch {batch_id} still has {batch.progress.pending:,} items to run."
                raise TimeoutError(f"{left} {batch.hold}" if batch.hold else left)
            time.sleep(_POLL_S)
        return batch

    def results(self, batch_id: str, *, follow: bool = True) -> Iterator[Result]:
        """Yield each result once, in the order in which they finish. Without `follow`, stop at those that are ready."""
        cursor = 0
        while True:
            page = self.page(batch_id, cursor)
            yield from page.results
            if page.done or not (page.results or follow):
                return
            cursor = page.cursor
            time.sleep(0 if page.results else _POLL_S)

    def page(self, batch_id: str, cursor: int = 0) -> Page:
        """Fetch up to 1,000 results. Pass the page's `cursor` to get the next ones."""
        response = self._send("GET", f"{_batch_path(batch_id)}/results?limit={PAGE_RESULTS}&after={cursor}")
        return self._decode(response, _Envelope[Page]).result

    def set_priority(self, batch_id: str, priority: int) -> Batch:
        return self._decode(self._send("PATCH", _batch_path(batch_id), {"priority": priority}), _Envelope[Batch]).result

    def cancel(self, batch_id: str) -> Batch:
        """Cancel the batch. Finished items keep their results."""
        return self._decode(self._send("POST", f"{_batch_path(batch_id)}/cancel"), _Envelope[Batch]).result

    def delete(self, batch_id: str) -> None:
        """Cancel the batch, and remove its prompts and results."""
        self._send("DELETE", _batch_path(batch_id), repeatable=False)

    def usage(self, by: str = "key,model,tier", first: date | None = None, last: date | None = None) -> UsageReport:
        """The account's own usage and budgets. `by` has any of day, key, model and tier; the days are UTC's."""
        query = urlencode(
            {name: value for name, value in {"by": by, "from": first, "to": last}.items() if value is not None}
        )
        return self._decode(self._send("GET", f"{USAGE_PATH}?{query}"), _Envelope[UsageReport]).result

    def models(self) -> list[Model]:
        return self._decode(self._send("GET", "/v1/models"), _Models).data

    def call(self, method: str, path: str, body: object = None) -> Any:
        """Call any other route, and return its JSON, or its text if that is CSV."""
        response = self._send(method, path, body, repeatable=method == "GET")
        is_csv = response.headers.get("content-type", "").startswith("text/csv")
        return response.text if is_csv else self._decode(response, object)

    def _send(
        self,
        method: str,
        path: str,
        body: object = None,
        headers: Mapping[str, str] | None = None,
        *,
        repeatable: bool = True,
        stream: bool = False,
    ) -> httpx.Response:
        request = self._http.build_request(
            method, path, content=None if body is None else encode(body), headers=headers
        )
        return send(self._http, request, self.retry_s, repeatable=repeatable, stream=stream)

    def _decode(self, response: httpx.Response, kind: type[T]) -> T:
        try:
            return msgspec.json.Decoder(kind, float_hook=float).decode(response.content)  # A model may write 1e999.
        except msgspec.DecodeError:
            raise not_slackwater(self._http, response.status_code) from None

    def _events(self, response: httpx.Response) -> Iterator[Any]:
        """Parse server-sent events. httpx's `iter_lines` would also split at Unicode line breaks in the text."""
        rest = b""
        try:
            for data in response.iter_bytes():
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    if line == b"data: [DONE]":
                        return
                    if line.startswith(b"data: "):
                        yield msgspec.json.decode(line[6:])
        except httpx.HTTPError as error:
            raise unreachable(self._http, error) from None
        except msgspec.DecodeError:
            raise ApiError("The answer had an event that is not JSON.", response.status_code) from None
        raise ApiError("The answer was not a whole stream of text.", response.status_code)


def _sync_body(request: Request, affinity: str | None, *, stream: bool) -> dict[str, Any]:
    return fields_of(request) | {"stream": stream} | ({"prompt_cache_key": affinity} if affinity else {})


def _run_path(model: str) -> str:
    return f"{_AI}/run/{quote(model, safe='')}"


def _batch_path(batch_id: str) -> str:
    return f"{_AI}/batches/{quote(batch_id, safe='')}"
