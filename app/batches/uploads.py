"""A multipart upload, stored chunk by chunk as it arrives."""

import time
from contextlib import suppress

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from slackwater.app.batches.pacing import Pause
from slackwater.app.bodies import arriving, is_compressed
from slackwater.app.http_io import Caller
from slackwater.app.threads import Pool
from slackwater.core.errors import Kind, RequestError
from slackwater.protocol.common.field_errors import field_error, printable
from slackwater.protocol.common.limits import MB
from slackwater.protocol.openai.batch_objects import EXPIRY_RANGE_S, MAX_FILE_BYTES
from slackwater.store import StoreUnavailable
from slackwater.store.files import CHUNK_BYTES
from slackwater.store.types import File

_OTHER_BYTES = 64 << 10  # of everything in the form but the file
_PARSE_BYTES = 16 << 10
_COPIES = 3
"""A chunk is held as it came, as it was parsed, and by the database's driver."""


class _Form:
    def __init__(self, boundary: bytes) -> None:
        self.fields: dict[str, bytearray] = {}
        self.filename: str | None = None
        self.unstored = bytearray()
        self.size = 0
        self.complete = False
        self._headers, self._into = bytearray(), bytearray()
        self.parser = MultipartParser(
            boundary,
            {
                "on_part_begin": self._headers.clear,
                "on_header_field": lambda data, start, end: self._headers.extend(data[start:end].lower()),
                "on_header_value": lambda data, start, end: self._headers.extend(data[start:end]),
                "on_header_end": lambda: self._headers.extend(b"\n"),
                "on_headers_finished": self._begin_part,
                "on_part_data": self._add,
                "on_end": lambda: setattr(self, "complete", True),
            },
        )

    def _begin_part(self) -> None:
        header = bytes(self._headers).partition(b"content-disposition")[2].partition(b"\n")[0]
        options = parse_options_header(header)[1]
        if (name := options.get(b"name", b"").decode(errors="replace")) != "file":
            self._into = self.fields[name] = bytearray()
        elif self.filename is None:
            self._into, self.filename = (
                self.unstored,
                options.get(b"filename", b"upload").decode(errors="replace")[:255],
            )
        else:
            raise field_error(("file",), "is there twice; upload one file at a time")

    def _add(self, data: bytes, start: int, end: int) -> None:
        self._into += data[start:end]
        self.size += (end - start) * (self._into is self.unstored)

    def text(self, name: str) -> str:
        return self.fields.get(name, b"").decode(errors="replace")


async def store_upload(request: Request) -> File:
    caller = Caller.of(request)
    gateway, files = caller.gateway, caller.gateway.store.files
    began = time.monotonic()
    if (length := int(request.headers.get("content-length", MAX_FILE_BYTES))) > MAX_FILE_BYTES + _OTHER_BYTES:
        raise _too_large()
    held = CHUNK_BYTES if is_compressed(request) else min(length, CHUNK_BYTES)
    await caller.reservation.wait_for(_COPIES * held, bulk=True)
    file = await caller.query(files.begin, caller.key.account)
    try:
        form = _Form(parse_options_header(request.headers.get("content-type"))[1].get(b"boundary") or b"-")
        unparsed = bytearray()
        parsed = stored = 0

        def store(pause: Pause) -> None:
            nonlocal parsed, stored
            for at in range(0, len(unparsed), _PARSE_BYTES):
                parsed += form.parser.write(bytes(unparsed[at : at + _PARSE_BYTES]))
                if form.size > MAX_FILE_BYTES or parsed - form.size > _OTHER_BYTES:
                    raise _too_large()
                pause()
            unparsed.clear()
            if form.unstored:
                files.append(file, stored, bytes(form.unstored), gateway.settings.min_free_mb * MB)
                form.unstored.clear()
                stored += 1

        async for data in arriving(request, began):
            unparsed += data
            if len(unparsed) >= CHUNK_BYTES:
                await caller.in_thread(Pool.UPLOAD, store, began)
        await caller.in_thread(Pool.UPLOAD, store, began)
        keep_s = _check_form(form) or gateway.settings.retention_days * 86400 or None
        return await caller.query(files.finish, file, form.filename or "", form.size, keep_s)
    except Exception as error:
        with suppress(StoreUnavailable):  # Retention then removes the unfinished upload by its age.
            await caller.query(files.discard, file)
        if isinstance(error, FormParserError):
            raise _not_a_form() from None
        raise


def _check_form(form: _Form) -> int | None:
    """Validate the form's fields, and return how many seconds the client wants the file kept."""
    if not form.complete or form.filename is None:
        raise _not_a_form()
    if (purpose := form.text("purpose")) != "batch":
        raise field_error(
            ("purpose",), f'must be "batch", the only one that is supported, but it is "{printable(purpose)}"'
        )
    if not (seconds := form.text("expires_after[seconds]")):
        return None
    if not (seconds.isascii() and seconds.isdigit() and len(seconds) < 10 and int(seconds) in EXPIRY_RANGE_S):
        raise field_error(("expires_after", "seconds"), "must be a whole number from 3,600 to 2,592,000")
    return int(seconds)


def _not_a_form() -> RequestError:
    return field_error((), "must be a whole multipart/form-data form with `file` and `purpose`, as curl's -F sends")


def _too_large() -> RequestError:
    return RequestError(
        Kind.TOO_LARGE, f"The upload is past the limit of {MAX_FILE_BYTES >> 30} GB; split the file.", "file"
    )
