"""OpenAI's files: uploads, and the results of batches."""

import time
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from slackwater.app.batches.results import in_chunks, response_meta_of
from slackwater.app.batches.uploads import store_upload
from slackwater.app.gateway import Gateway
from slackwater.app.http_io import Caller, json_response
from slackwater.app.openapi import route_spec
from slackwater.protocol.common.errors import OpenAIErrorBody
from slackwater.protocol.openai.batch_lines import result_line
from slackwater.protocol.openai.batch_objects import MAX_LINES, BatchDetails, DeletedFile, FileObject
from slackwater.protocol.openai.pagination import Page, page_of
from slackwater.store.types import Batch, File, Result

router = APIRouter(prefix="/v1/files", tags=["OpenAI"])

_PAGE_ROWS, _PAGE_BYTES = 200, 4 << 20
_TYPE = "application/octet-stream"
_FIELDS = {"file": {"type": "string", "format": "binary"}, "purpose": {"enum": ["batch"]}}
_FORM = {"multipart/form-data": {"schema": {"type": "object", "properties": _FIELDS, "required": list(_FIELDS)}}}


@router.post(
    "", openapi_extra=route_spec(FileObject, OpenAIErrorBody) | {"requestBody": {"required": True, "content": _FORM}}
)
async def upload_file(request: Request) -> Response:
    return json_response(_file_object(Caller.of(request), await store_upload(request)))


@router.get("", openapi_extra=route_spec(Page[FileObject], OpenAIErrorBody))
def list_files(
    request: Request,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    after: str | None = None,
    order: Literal["asc", "desc"] = "desc",
    purpose: str | None = None,
) -> Response:
    caller = Caller.of(request)
    if purpose not in (None, "batch", "batch_output"):
        return json_response(page_of([], False))
    results = None if purpose is None else purpose == "batch_output"
    files = caller.gateway.store.files.list(
        caller.key.account, limit=limit + 1, after=after, newest_first=order == "desc", results=results
    )
    return json_response(page_of([_file_object(caller, file) for file in files[:limit]], len(files) > limit))


@router.get("/{file_id}", openapi_extra=route_spec(FileObject, OpenAIErrorBody))
def get_file(file_id: str, request: Request) -> Response:
    caller = Caller.of(request)
    return json_response(_file_object(caller, caller.gateway.store.files.get(caller.key.account, file_id)))


@router.delete("/{file_id}", openapi_extra=route_spec(DeletedFile, OpenAIErrorBody))
def delete_file(file_id: str, request: Request) -> Response:
    """A batch that was created from the file still runs."""
    caller = Caller.of(request)
    files = caller.gateway.store.files
    files.discard(files.get(caller.key.account, file_id).number)
    return json_response(DeletedFile(file_id))


@router.get("/{file_id}/content", response_class=Response, responses={200: {"content": {_TYPE: {}}}})
def read_file(
    file_id: str,
    request: Request,
    offset: Annotated[int, Query(ge=0, le=MAX_LINES, description="Lines of a result file to leave out.")] = 0,
) -> Response:
    """A result file grows while its batch runs. `X-Incomplete` says so, and `X-Last-Line` is the next `offset`."""
    caller = Caller.of(request)
    store = caller.gateway.store
    file = store.files.get(caller.key.account, file_id)
    if file.batch is None:
        return StreamingResponse(
            store.files.chunks(file.number), media_type=_TYPE, headers={"content-length": str(file.size)}
        )
    batch = store.batches.get(caller.key.account, file.batch)
    headers = {"x-incomplete": str(batch.ended_at is None).lower(), "x-last-line": str(_line_count(batch, file))}
    return StreamingResponse(
        in_chunks(caller.gateway, batch, _lines(caller.gateway, batch, file, offset)), 200, headers, _TYPE
    )


def _line_count(batch: Batch, file: File) -> int:
    return batch.failed + batch.cancelled if file.of_failures else batch.succeeded


def _lines(gateway: Gateway, batch: Batch, file: File, offset: int = 0) -> Iterator[bytes]:
    """A result file's lines, in the order in which they finished, up to the counts in `batch`."""
    batches, pause = gateway.store.batches, gateway.pacer.start(time.monotonic())

    def results(cursor: int) -> Iterator[Result]:
        rows = 8
        while (page := batches.results(batch.account, batch.id, after=cursor, limit=rows)).results:
            yield from (result for result in page.results if result.succeeded != file.of_failures)
            size = sum(len(vector) for each in page.results for vector in getattr(each.outcome, "vectors", ()))
            cursor, rows = page.cursor, min(_PAGE_BYTES * len(page.results) // (size + 1) + 1, _PAGE_ROWS)
            pause()

    cursor = skipped = min(offset, batch.failed if file.of_failures else batch.succeeded)
    # If all results are in one file, a line number is already a cursor.
    if skipped and batch.failed and batch.succeeded:
        cursor = batches.cursor_past(batch.account, batch.id, skipped, failures=file.of_failures)
    endpoint, meta = msgspec.json.decode(batch.details or b"", type=BatchDetails).endpoint, response_meta_of(batch)
    for result in islice(results(cursor), offset - skipped, _line_count(batch, file) - skipped):
        yield result_line(endpoint, meta, result.index, result.external_reference, result.outcome)


def _file_object(caller: Caller, file: File) -> FileObject:
    """A result file's size is computed and stored on the first request after its batch has ended."""
    store, size = caller.gateway.store, file.size
    if size is None and file.batch and (batch := store.batches.get(caller.key.account, file.batch)).ended_at:
        size = sum(map(len, _lines(caller.gateway, batch, file)))
        store.files.set_size(file.number, size)
    expires_at = int(file.expires_at) if file.expires_at else None
    return FileObject(
        file.id, size or 0, int(file.created_at), expires_at, file.name, "batch_output" if file.batch else "batch"
    )
