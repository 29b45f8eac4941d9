"""Files. An upload is stored in chunks. A batch's result files store nothing: they are views of its results."""

import re
import uuid
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from slackwater.core.errors import Kind, RequestError
from slackwater.store.codec import decode_text, encode_text
from slackwater.store.database import Database, Now
from slackwater.store.tables import IS_OPEN, batches, file_chunks, files
from slackwater.store.types import BatchStatus, File

CHUNK_BYTES = 1 << 20
_UPLOAD_TIMEOUT_S = 3600.0  # an upload that has written nothing for this long has died
_PURGED_CHUNKS = 8

_ID = re.compile(r"file-[0-9a-f]{32}(-output|-errors)?")
_EXPIRES_AT = sa.func.coalesce(files.c.expires_at, batches.c.ended_at + files.c.keep_s)
_LINES = sa.case((files.c.of_failures, batches.c.failed + batches.c.cancelled), else_=batches.c.succeeded)
_VISIBLE = (
    sa.select(files, _EXPIRES_AT.label("ends_at"), batches.c.public_id.label("batch_id"))
    .outerjoin_from(files, batches, files.c.batch == batches.c.id)
    .where(files.c.name.is_not(None), _EXPIRES_AT.is_(None) | (Now() < _EXPIRES_AT))
    .where(files.c.batch.is_(None) | ((_LINES > 0) & batches.c.staged_at.is_(None)))
)
_BEING_VALIDATED = sa.select(batches.c.input_file).where(
    IS_OPEN, batches.c.state == BatchStatus.VALIDATING.value, batches.c.input_file.is_not(None)
)


def result_file_id(batch_id: str, *, of_failures: bool) -> str:
    return f"file-{uuid.UUID(batch_id).hex}-{'errors' if of_failures else 'output'}"


class Files:
    """Calls that take a file's id raise `RequestError` with `Kind.NOT_FOUND` if the account has no such file."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def begin(self, account: str) -> int:
        """Start an upload, which stays hidden until `finish`."""
        new = files.insert().values(public_id=f"file-{uuid.uuid4().hex}", account=account, created_at=Now())
        with self._database.write() as connection:
            return int(
                connection.execute(new.values(expires_at=Now() + _UPLOAD_TIMEOUT_S).returning(files.c.id)).scalar_one()
            )

    def append(self, file: int, number: int, data: bytes, reserve_bytes: int) -> None:
        self._database.require_free(reserve_bytes)
        with self._database.write() as connection:
            _update_upload(connection, file, expires_at=Now() + _UPLOAD_TIMEOUT_S)
            connection.execute(file_chunks.insert(), {"file": file, "number": number, "data": data})
        self._database.yield_write_lock()

    def finish(self, file: int, name: str, size: int, keep_s: float | None) -> File:
        with self._database.write() as connection:
            _update_upload(connection, file, name=encode_text(name), size=size, expires_at=keep_s and Now() + keep_s)
            return _to_file(connection.execute(_VISIBLE.where(files.c.id == file)).one())

    def discard(self, file: int) -> None:
        """Hide the file at once. The background tasks purge it later."""
        with self._database.write() as connection:
            connection.execute(files.update().where(files.c.id == file).values(expires_at=Now()))

    def get(self, account: str, file_id: str) -> File:
        with self._database.read() as connection:
            if file := _find(connection, account, file_id):
                return file
        raise RequestError(Kind.NOT_FOUND, "No file has this id; list the files to see theirs.")

    def list(
        self, account: str, *, limit: int, after: str | None, newest_first: bool, results: bool | None
    ) -> list[File]:
        query = _VISIBLE.where(files.c.account == account).order_by(files.c.id.desc() if newest_first else files.c.id)
        if results is not None:
            query = query.where(files.c.batch.is_not(None) if results else files.c.batch.is_(None))
        with self._database.read() as connection:
            if after is not None:  # A client that deletes files as it pages may name a deleted one.
                own = sa.select(files.c.id).where(files.c.account == account, files.c.public_id == after)
                if not _ID.fullmatch(after) or (last := connection.scalar(own)) is None:
                    raise RequestError(Kind.NOT_FOUND, "`after` is not the id of a file; start from the first page.")
                query = query.where(files.c.id < last if newest_first else files.c.id > last)
            return [_to_file(row) for row in connection.execute(query.limit(limit))]

    def chunks(self, file: int) -> Iterator[bytes]:
        """No connection is held between chunks. If the file is purged meanwhile, this raises and never truncates."""
        with self._database.read() as connection:
            left = connection.scalar(sa.select(files.c.size).where(files.c.id == file))
        number = 0
        while left != 0:
            chunk = sa.select(file_chunks.c.data).where(file_chunks.c.file == file, file_chunks.c.number == number)
            with self._database.read() as connection:
                if left is None or (data := connection.scalar(chunk)) is None:
                    raise RequestError(Kind.NOT_FOUND, "The file was deleted while it was being read.")
            yield data
            left, number = left - len(data), number + 1

    def set_size(self, file: int, size: int) -> None:
        with self._database.write() as connection:
            connection.execute(files.update().where(files.c.id == file).values(size=size))

    def purge(self) -> bool:
        """Delete some of an expired file. False when there was nothing to delete.

        The file's row stays an hour longer, without its name, so that `list` can still page from it.
        """
        gone = (files.c.expires_at <= Now()) & files.c.id.not_in(_BEING_VALIDATED)
        has_chunks = sa.exists().where(file_chunks.c.file == files.c.id)
        due = sa.select(files.c.id, has_chunks).where(
            gone, has_chunks | (files.c.expires_at <= Now() - _UPLOAD_TIMEOUT_S)
        )
        with self._database.read() as connection:
            if (found := connection.execute(due.limit(1)).first()) is None:
                return False
        own = file_chunks.c.file == found[0]
        with self._database.write() as connection:
            if found[1]:
                connection.execute(files.update().where(files.c.id == found[0]).values(name=None))
                some = sa.select(file_chunks.c.number).where(own).limit(_PURGED_CHUNKS)
                connection.execute(file_chunks.delete().where(own, file_chunks.c.number.in_(some)))
            else:
                connection.execute(files.delete().where(files.c.id == found[0]))
        self._database.yield_write_lock()
        return True


def find_upload(connection: sa.Connection, account: str, file_id: str) -> int | None:
    file = _find(connection, account, file_id)
    return file.number if file and file.batch is None else None


def add_result_files(connection: sa.Connection, batch: sa.Row[Any], keep_s: float | None) -> None:
    for of_failures in (False, True):
        public_id = result_file_id(batch.public_id, of_failures=of_failures)
        name = f"{public_id.replace('file-', 'batch_')}.jsonl".encode()
        row = {"account": batch.account, "batch": batch.id, "of_failures": of_failures, "keep_s": keep_s}
        connection.execute(files.insert().values(public_id=public_id, name=name, created_at=Now(), **row))


def _update_upload(connection: sa.Connection, file: int, **values: Any) -> None:
    if not connection.execute(
        files.update().where(files.c.id == file, files.c.expires_at > Now()).values(values)
    ).rowcount:
        raise RequestError(Kind.UNAVAILABLE, "The upload stalled for too long and was dropped; send it again.")


def _find(connection: sa.Connection, account: str, file_id: str) -> File | None:
    # The id comes from a client, and the drivers refuse some strings.
    query = _VISIBLE.where(files.c.account == account, files.c.public_id == file_id)
    row = connection.execute(query).first() if _ID.fullmatch(file_id) else None
    return _to_file(row) if row else None


def _to_file(row: sa.Row[Any]) -> File:
    times = row.created_at, row.ends_at
    return File(row.public_id, decode_text(row.name), row.size, *times, row.batch_id, bool(row.of_failures), row.id)
