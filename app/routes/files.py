"""OpenAI's files: uploads, and the results of batches."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Request, Response

from slackwater.app.batches.pacing import Pause
from slackwater.app.batches.results import rendered, response_meta_of
from slackwater.app.batches.uploads import store_upload
from slackwater.app.http_io import Caller, Pieces, Room, chunked_response, json_response, threaded
from slackwater.app.json_pieces import json_pieces
from slackwater.app.openapi import route_spec
from slackwater.app.threads import Pool
from slackwater.protocol.common.errors import OpenAIErrorBody
from slackwater.protocol.openai.batch_lines import result_line
from slackwater.protocol.openai.batch_objects import MAX_LINES, BatchDetails, DeletedFile, FileObject
from slackwater.protocol.openai.pagination import Page, page_of
from slackwater.store import Store
from slackwater.store.files import CHUNK_BYTES
from slackwater.store.queue.batches import UnreadPage
from slackwater.store.types import Batch, File, Result

router = APIRouter(prefix="/v1/files", tags=["OpenAI"])

_COPIES = 4
"""A stored chunk is held as it was read, and while it is joined and cut to the size that is sent."""
_FEW_FILES = 100
_TYPE = "application/octet-stream"
_FIELDS = {"file": {"type": "string", "format": "binary"}, "purpose": {"enum": ["batch"]}}
_FORM = {"multipart/form-data": {"schema": {"type": "object", "properties": _FIELDS, "required": list(_FIELDS)}}}


@router.post(
    "", openapi_extra=route_spec(FileObject, OpenAIErrorBody) | {"requestBody": {"required": True, "content": _FORM}}
)
async def upload_file(request: Request) -> Response:
    return json_response(_file_object(await store_upload(request)))


@router.get("", openapi_extra=route_spec(Page[FileObject], OpenAIErrorBody))
async def list_files(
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
    files = await caller.query(
        caller.gateway.store.files.list,
        caller.key.account,
        limit=limit + 1,
        after=after,
        newest_first=order == "desc",
        results=results,
    )
    return json_response(page_of(await _file_objects(caller, files[:limit]), len(files) > limit))


@router.get("/{file_id}", openapi_extra=route_spec(FileObject, OpenAIErrorBody))
async def get_file(file_id: str, request: Request) -> Response:
    caller = Caller.of(request)
    file = await caller.query(caller.gateway.store.files.get, caller.key.account, file_id)
    return json_response((await _file_objects(caller, [file]))[0])


@router.delete("/{file_id}", openapi_extra=route_spec(DeletedFile, OpenAIErrorBody))
@threaded
def delete_file(file_id: str, request: Request) -> Response:
    """A batch that was created from the file still runs."""
    caller = Caller.of(request)
    files = caller.gateway.store.files
    files.discard(files.get(caller.key.account, file_id).number)
    return json_response(DeletedFile(file_id))


@router.get("/{file_id}/content", response_class=Response, responses={200: {"content": {_TYPE: {}}}})
async def read_file(
    file_id: str,
    request: Request,
    offset: Annotated[int, Query(ge=0, le=MAX_LINES, description="Lines of a result file to leave out.")] = 0,
) -> Response:
    """A result file grows while its batch runs. `X-Incomplete` says so, and `X-Last-Line` is the next `offset`."""
    caller = Caller.of(request)
    store = caller.gateway.store
    file = await caller.query(store.files.get, caller.key.account, file_id)
    if file.batch is None:
        pieces = chain[bytes | Room](
            [Room(_COPIES * min(file.size or 0, CHUNK_BYTES))], store.files.chunks(file.number)
        )
        return await chunked_response(caller, pieces, _TYPE, {"content-length": str(file.size)})
    batch = await caller.query(store.batches.get, caller.key.account, file.batch)
    headers = {"x-incomplete": str(batch.ended_at is None).lower(), "x-last-line": str(_line_count(batch, file))}
    return await chunked_response(caller, _lines(store, batch, file, offset), _TYPE, headers)


def _line_count(batch: Batch, file: File) -> int:
    return batch.failed + batch.cancelled if file.of_failures else batch.succeeded


def _lines(store: Store, batch: Batch, file: File, offset: int = 0) -> Pieces:
    """A result file's lines, in the order in which they finished, up to the counts in `batch`."""
    endpoint, meta = msgspec.json.decode(batch.details or b"", type=BatchDetails).endpoint, response_meta_of(batch)
    cursor = line = min(offset, batch.failed if file.of_failures else batch.succeeded)
    # If all results are in one file, a line number is already a cursor.
    if line and batch.failed and batch.succeeded:
        cursor = store.batches.cursor_past(batch.account, batch.id, line, failures=file.of_failures)
    end = _line_count(batch, file)

    def pages(cursor: int) -> Iterator[UnreadPage]:
        while line < end and (page := store.batches.page_after(batch.account, batch.id, cursor)).rows:
            yield page
            cursor = page.cursor

    def write(result: Result) -> Iterator[bytes]:
        nonlocal line
        if result.succeeded != file.of_failures and offset < (line := line + 1) <= end:
            encode = partial(result_line, endpoint, meta, result.index, result.external_reference)
            yield from json_pieces(result.outcome, encode)

    yield from rendered(pages(cursor), write)


async def _file_objects(caller: Caller, files: list[File]) -> list[FileObject]:
    """A result file's size is computed and stored on the first request after its batch has ended."""
    store, began = caller.gateway.store, time.monotonic()

    def sized(file: File, pause: Pause) -> File:
        if file.size is None and file.batch and (batch := store.batches.get(caller.key.account, file.batch)).ended_at:
            size = 0
            for piece in _lines(store, batch, file):
                size += 0 if isinstance(piece, Room) else len(piece)
                pause()
            store.files.set_size(file.number, size)
            file = replace(file, size=size)
        pause()
        return file

    if len(files) <= _FEW_FILES and all(file.size is not None for file in files):
        return [_file_object(file) for file in files]
    return await caller.in_thread(
        Pool.DOWNLOAD, lambda pause: [_file_object(sized(each, pause)) for each in files], began
    )


def _file_object(file: File) -> FileObject:
    expires_at = int(file.expires_at) if file.expires_at else None
    return FileObject(
        file.id, file.size or 0, int(file.created_at), expires_at, file.name, "batch_output" if file.batch else "batch"
    )
