"""A job's folder: a copy of its input, and a SQLite file with every row's request and outcome.

A row is in one state: unsent, in a part, or ended. A part is one batch. It is written here before it is submitted,
and its key makes the submit safe to repeat. Results and the cursor past them are written in one transaction.
"""

import json
import random
import secrets
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from slackwater.cli.data_dir import try_lock
from slackwater.client import Batch
from slackwater.core.errors import SlackwaterError
from slackwater.core.settings import Settings

OWN_SERVER = "own"
"""Stored in place of a server's URL when the job starts a server of its own."""

_VERSION = 1
_TABLES = f"""
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE rows (number INTEGER PRIMARY KEY, request TEXT, part INTEGER);
CREATE INDEX rows_by_part ON rows (part);
CREATE TABLE outcomes (
    arrival INTEGER PRIMARY KEY AUTOINCREMENT, number INTEGER NOT NULL UNIQUE, error TEXT, cut INTEGER NOT NULL, answer
);
CREATE INDEX failures ON outcomes (error) WHERE error IS NOT NULL;
CREATE TABLE parts (
    id INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT NOT NULL, shared TEXT NOT NULL, batch TEXT,
    cursor INTEGER NOT NULL DEFAULT 0, open INTEGER NOT NULL DEFAULT 1,
    prompt_tokens INTEGER, cached_tokens INTEGER, completion_tokens INTEGER, cost REAL
);
PRAGMA user_version = {_VERSION};
"""
_UNSENT = "part IS NULL AND number NOT IN (SELECT number FROM outcomes)"
_PART_BYTES = 16 << 20


class RowResult(NamedTuple):
    row: int
    values: list[Any] | None = None
    error: str | None = None
    cut: bool = False

    @property
    def preview(self) -> Any:
        if self.values and isinstance(self.values[0], np.ndarray):
            return f"a vector of {len(self.values[0])}"
        return self.values[0] if self.values and len(self.values) == 1 else self.values


class JobPart(NamedTuple):
    id: int
    key: str
    shared: str
    batch: str | None
    cursor: int


class JobUsage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    cost: float | None


class Job:
    def __init__(self, folder: Path) -> None:
        self.folder, self.id = folder, folder.name
        self._db = sqlite3.connect(folder / "job.db", timeout=60)
        self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
        if (version := self._one("PRAGMA user_version")) > _VERSION:
            raise SlackwaterError(f"{self.id} was made by a later Slackwater; upgrade.")
        if not version:
            self._db.executescript(f"BEGIN; {_TABLES} COMMIT;")

    @classmethod
    def all(cls, settings: Settings) -> list["Job"]:
        return [
            cls(folder)
            for folder in sorted(jobs_folder(settings).glob("job-*"), key=lambda each: -each.stat().st_mtime)
        ]

    @classmethod
    def named(cls, settings: Settings, name: str) -> "Job":
        if name not in [folder.name for folder in jobs_folder(settings).glob("job-*")]:
            raise SlackwaterError(f"There is no {name} here; `slackwater batches jobs` lists them.")
        return cls(jobs_folder(settings) / name)

    def close(self) -> None:
        self._db.close()

    def __getitem__(self, name: str) -> Any:
        return json.loads(self._one("SELECT coalesce((SELECT value FROM facts WHERE name = ?), 'null')", name))

    def update(self, **facts: object) -> None:
        with self._db:
            self._db.executemany(
                "REPLACE INTO facts VALUES (?, ?)", [(name, json.dumps(value)) for name, value in facts.items()]
            )

    @contextmanager
    def lock(self) -> Iterator[None]:
        with (self.folder / "lock").open("a") as file:
            if not try_lock(file):
                raise SlackwaterError(f"`slackwater run` is following {self.id} in another terminal; stop it there.")
            yield

    def is_running(self) -> bool:
        with suppress(SlackwaterError), self.lock():
            return False
        return True

    def fill(self, requests: Iterable[dict[str, Any] | str]) -> int:
        """Store each row's request, or the error that explains why it has none. Return the number of rows."""
        number = -1
        with self._db:
            for number, each in enumerate(requests):
                request = None if isinstance(each, str) else json.dumps(each, ensure_ascii=False)
                self._db.execute("INSERT INTO rows VALUES (?, ?, NULL)", (number, request))
                if isinstance(each, str):
                    self._db.execute("INSERT INTO outcomes VALUES (NULL, ?, ?, 0, NULL)", (number, each))
        return number + 1

    def sample(self, count: int) -> list[int]:
        """Pick rows from all through the file, the same ones each time, so that two prompts can be compared."""
        usable = [number for (number,) in self._db.execute("SELECT number FROM rows WHERE request IS NOT NULL")]
        return sorted(random.Random(0).sample(usable, min(count, len(usable))))

    def request_of(self, row: int) -> Any:
        return json.loads(self._one("SELECT request FROM rows WHERE number = ?", row))

    def new_part(
        self, shared: dict[str, Any], max_rows: int, only_rows: list[int] | None, schedule: dict[str, Any]
    ) -> JobPart | None:
        """The part keeps its `schedule`, because a submit that is repeated must be the same."""
        text, size = json.dumps(shared), 0
        rows: list[int] = []
        wanted = f"{_UNSENT} AND {_row_filter(only_rows)}"
        query = f"SELECT number, length(CAST(request AS BLOB)) FROM rows WHERE {wanted} ORDER BY number LIMIT ?"
        for number, length in self._db.execute(query, (max_rows,)).fetchall():
            if (size := size + length + len(text)) > _PART_BYTES and rows:
                break
            rows.append(number)
        if not rows:
            return None
        with self._db:
            made = "INSERT INTO parts (key, shared) VALUES (?, ?)"
            part_id = self._db.execute(made, (key := secrets.token_hex(), text)).lastrowid or 0
            self._db.execute("INSERT INTO facts VALUES (?, ?)", (f"schedule {key}", json.dumps(schedule)))
            self._db.executemany("UPDATE rows SET part = ? WHERE number = ?", [(part_id, number) for number in rows])
        return JobPart(part_id, key, text, None, 0)

    def schedule_of(self, part: JobPart) -> dict[str, Any]:
        return self[f"schedule {part.key}"] or {}

    def open_parts(self) -> list[JobPart]:
        return [
            JobPart(*row)
            for row in self._db.execute("SELECT id, key, shared, batch, cursor FROM parts WHERE open ORDER BY id")
        ]

    def has_open(self, only_rows: list[int] | None) -> bool:
        """Whether a part is open: any, or one with some of these rows."""
        only = "" if only_rows is None else f"AND id IN (SELECT part FROM rows WHERE {_row_filter(only_rows)})"
        return bool(self._one(f"SELECT count(*) FROM parts WHERE open {only}"))

    def requests(self, part: JobPart) -> Iterator[tuple[int, Any]]:
        for number, request in self._db.execute(
            "SELECT number, request FROM rows WHERE part = ? ORDER BY number", (part.id,)
        ):
            yield number, json.loads(request)

    def submitted(self, part: JobPart, batch_id: str) -> None:
        with self._db:
            self._db.execute("UPDATE parts SET batch = ? WHERE id = ?", (batch_id, part.id))

    def record(self, part: JobPart, cursor: int, outcomes: Iterable[RowResult]) -> None:
        rows = [(each.row, each.error, each.cut, _packed(each.values)) for each in outcomes]
        with self._db:
            self._db.executemany("INSERT INTO outcomes VALUES (NULL, ?, ?, ?, ?)", rows)
            self._db.execute("UPDATE parts SET cursor = ? WHERE id = ?", (cursor, part.id))

    def close_part(self, part: JobPart, batch: Batch | None) -> None:
        """Record the part's usage. Its rows that have no result become unsent again."""
        usage = batch.usage if batch else None
        tokens = (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens) if usage else (0, 0, 0)
        change = "open = 0, prompt_tokens = ?, cached_tokens = ?, completion_tokens = ?, cost = ?"
        with self._db:
            self._db.execute(
                f"UPDATE parts SET {change} WHERE id = ?", (*tokens, batch.cost if batch else None, part.id)
            )
            self._db.execute(
                "UPDATE rows SET part = NULL WHERE part = ? AND number NOT IN (SELECT number FROM outcomes)", (part.id,)
            )

    def reset_failures(self) -> None:
        """Make the failed rows unsent again, except those for which no request could be built."""
        failed = "number IN (SELECT number FROM outcomes WHERE error IS NOT NULL)"
        with self._db:
            self._db.execute(f"UPDATE rows SET part = NULL WHERE {failed}")
            self._db.execute(
                f"DELETE FROM outcomes WHERE number IN (SELECT number FROM rows WHERE {failed} AND request NOTNULL)"
            )

    def counts(self, only_rows: list[int] | None = None) -> tuple[int, int]:
        """Rows that have ended, and those of them that failed."""
        count = f"SELECT count(*) FROM outcomes WHERE {_row_filter(only_rows)}"
        return self._one(count), self._one(f"{count} AND error IS NOT NULL")

    def rows_counted(self) -> int:
        """The number of rows that `usage` covers."""
        return int(self._one("SELECT count(*) FROM rows WHERE part IN (SELECT id FROM parts WHERE NOT open)"))

    def truncated_answers(self) -> int:
        return int(self._one("SELECT count(*) FROM outcomes WHERE cut"))

    def commonest_errors(self) -> list[tuple[str, int]]:
        query = "SELECT error, count(*) FROM outcomes WHERE error IS NOT NULL GROUP BY error ORDER BY 2 DESC LIMIT 3"
        return self._db.execute(query).fetchall()

    def usage(self) -> JobUsage:
        *tokens, cost = self._db.execute(
            "SELECT total(prompt_tokens), total(cached_tokens), total(completion_tokens), sum(cost) FROM parts"
        ).fetchone()
        return JobUsage(int(tokens[0]), int(tokens[1]), int(tokens[2]), cost)

    def outcomes(self, only_rows: list[int] | None = None) -> Iterator[RowResult]:
        """The results in row order."""
        not_run = "It expired before it ran." if self["expired"] else "It was cancelled before it ran."
        for row, arrival, answer, error in self._db.execute(
            "SELECT number, arrival, answer, error FROM rows LEFT JOIN outcomes USING (number) "
            f"WHERE {_row_filter(only_rows)} ORDER BY number"
        ):
            yield RowResult(row, _unpacked(answer), error if arrival else not_run)

    def last_arrival(self) -> int:
        return int(self._one("SELECT coalesce(max(arrival), 0) FROM outcomes"))

    def arrivals(self, after: int) -> Iterator[tuple[int, RowResult]]:
        for arrival, row, answer, error in self._db.execute(
            "SELECT arrival, number, answer, error FROM outcomes WHERE arrival > ?", (after,)
        ):
            yield arrival, RowResult(row, _unpacked(answer), error)

    def describe(self) -> dict[str, Any]:
        (ended, failed), usage = self.counts(), self.usage()
        left = "stopped" if self["server"] == OWN_SERVER or not self.open_parts() else "left on the server"
        state = "running" if self.is_running() else "done" if ended == self["rows"] else left
        facts = {name: self[name] for name in ("input", "model", "rows")}
        counts = {
            "succeeded": ended - failed,
            "failed": failed,
            "tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        return {"id": self.id, "state": state, **facts, **counts, "cost": usage.cost, "batches": self.batch_ids()}

    def batch_ids(self) -> list[str]:
        return [batch for (batch,) in self._db.execute("SELECT batch FROM parts WHERE batch IS NOT NULL")]

    def _one(self, query: str, *parameters: object) -> Any:
        return self._db.execute(query, parameters).fetchone()[0]


def jobs_folder(settings: Settings) -> Path:
    return settings.data_dir / "jobs"


def _row_filter(rows: list[int] | None) -> str:
    return "true" if rows is None else f"number IN ({','.join(map(str, rows))})"


def _packed(values: list[Any] | None) -> bytes | str | None:
    """A vector is little-endian float32, and anything else is JSON."""
    if values and isinstance(values[0], np.ndarray):
        return values[0].tobytes()
    return None if values is None else json.dumps(values)


def _unpacked(stored: bytes | str | None) -> list[Any] | None:
    return (
        [np.frombuffer(stored, "<f4")] if isinstance(stored, bytes) else None if stored is None else json.loads(stored)
    )
