"""A job's folder: a copy of its input, and a SQLite file with every row's request and outcome.

A row is in one state: unsent, in a part, or ended. A part is one batch. It is written here before it is submitted,
and its key makes the submit safe to repeat. Results and the cursor past them are written in one transaction.

`digests` and `lengths` are tables of their own, so that a release that does not know them can still use the file.
"""

import hashlib
import json
import math
import os
import random
import secrets
import shutil
import sqlite3
from array import array
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from slackwater.client.jobs.tasks import Task
from slackwater.client.types import Batch
from slackwater.core.errors import SlackwaterError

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
_REUSE_TABLES = """
CREATE TABLE IF NOT EXISTS digests (
    number INTEGER PRIMARY KEY, digest BLOB NOT NULL,
    occurrence INTEGER NOT NULL,  -- 1 for the first row with this digest, 2 for the second, and so on
    cell_start INTEGER NOT NULL, cell_length INTEGER NOT NULL,  -- the longest cell's place in the prompt
    cell_kept INTEGER  -- how many of its characters are sent, if not all
);
CREATE TABLE IF NOT EXISTS lengths (
    number INTEGER PRIMARY KEY, tokens INTEGER, max_tokens INTEGER,
    truncated INTEGER NOT NULL,  -- the input was cut to fit, or the server was allowed to cut it
    too_long INTEGER NOT NULL,  -- the input left no room in the context for the answer
    reused INTEGER NOT NULL
);
"""
_INDEX_DIGESTS = "CREATE INDEX IF NOT EXISTS main.rows_by_digest ON digests (digest, occurrence)"
_UNSENT = "part IS NULL AND number NOT IN (SELECT number FROM outcomes)"
_PART_BYTES = 16 << 20


class RowResult(NamedTuple):
    row: int
    values: list[Any] | None = None
    error: str | None = None
    cut: bool = False
    """The limit on tokens ended the answer. Under a schema, the row then has an error and no values."""

    @property
    def preview(self) -> Any:
        if self.values and isinstance(self.values[0], array):
            return f"a vector of {len(self.values[0])}"
        return self.values[0] if self.values and len(self.values) == 1 else self.values


class RowRequest(NamedTuple):
    text: str
    """The row's part of the request, as JSON."""
    key: str
    """What of it can change the answer."""
    longest_cell: tuple[int, int]


class Lengths(NamedTuple):
    tokens: int
    too_long: bool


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


class JobBusy(SlackwaterError):
    pass


class Job:
    def __init__(self, folder: Path) -> None:
        self.folder, self.id = folder, folder.name
        self.db = sqlite3.connect(folder / "job.db", timeout=60)
        self.db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
        if (version := self._one("PRAGMA user_version")) > _VERSION:
            raise SlackwaterError(f"{self.id} was made by a later Slackwater; upgrade.")
        if not version:
            self.db.executescript(f"BEGIN; {_TABLES} COMMIT;")
        self.db.executescript(_REUSE_TABLES)

    @classmethod
    def all(cls, data_dir: Path) -> Iterator["Job"]:
        """Each job is open only until the next is yielded."""
        for folder in jobs_folder(data_dir).glob("job-*"):
            if (folder / "job.db").exists():
                with closing(cls(folder)) as job:
                    yield job

    @classmethod
    def named(cls, data_dir: Path, name: str) -> "Job":
        if name not in [folder.name for folder in jobs_folder(data_dir).glob("job-*")]:
            raise SlackwaterError(f"There is no {name} here; `slackwater batches jobs` lists them.")
        return cls(jobs_folder(data_dir) / name)

    def close(self) -> None:
        self.db.close()

    def remove(self) -> None:
        """Windows cannot remove an open file, so the caller must not hold the lock."""
        self.close()
        self.folder.touch()
        # If this is interrupted, the rest is no job any more, and `staging_folder` removes it a minute later.
        shutil.rmtree(self.folder.rename(self.folder.with_name(f"new-{os.getpid()}-{secrets.token_hex(4)}")))

    @contextmanager
    def attach(self, other: "Job") -> Iterator[None]:
        """One transaction, in which the other job's tables can be read as `other.rows` and so on."""
        self.db.execute("ATTACH ? AS other", (str(other.folder / "job.db"),))
        try:
            with self.db:
                yield
        finally:
            self.db.execute("DETACH other")

    def __getitem__(self, name: str) -> Any:
        return json.loads(self._one("SELECT coalesce((SELECT value FROM facts WHERE name = ?), 'null')", name))

    def update(self, **facts: object) -> None:
        with self.db:
            self.db.executemany(
                "REPLACE INTO facts VALUES (?, ?)", [(name, json.dumps(value)) for name, value in facts.items()]
            )

    @contextmanager
    def lock(self, wait_s: float = 1) -> Iterator[None]:
        """The wait covers another command's brief look at this job."""
        lock = FileLock(self.folder / "lock")
        try:
            lock.acquire(wait_s)
        except Timeout:
            raise JobBusy(f"{self.id} is running in another terminal or program; stop it there.") from None
        try:
            yield
        finally:
            lock.release()

    def is_running(self) -> bool:
        with suppress(JobBusy), self.lock(0):
            return False
        return True

    def fill(self, requests: Iterable[RowRequest | str]) -> int:
        """Store each row's request, or the error that explains why it has none. Return the number of rows."""
        number = -1
        with self.db:
            self.db.execute("CREATE TEMP TABLE hashed (number INTEGER PRIMARY KEY, digest, start, length)")
            for number, each in enumerate(requests):
                if isinstance(each, str):
                    self.db.execute("INSERT INTO rows VALUES (?, NULL, NULL)", (number,))
                    self.db.execute("INSERT INTO outcomes VALUES (NULL, ?, ?, 0, NULL)", (number, each))
                else:
                    digest = hashlib.sha256(each.key.encode()).digest()[:16]
                    self.db.execute("INSERT INTO rows VALUES (?, ?, NULL)", (number, each.text))
                    self.db.execute("INSERT INTO hashed VALUES (?, ?, ?, ?)", (number, digest, *each.longest_cell))
            self.db.execute(
                "INSERT INTO digests SELECT number, digest, row_number() OVER (PARTITION BY digest ORDER BY number), "
                "start, length, NULL FROM hashed ORDER BY number"
            )
            self.db.execute(_INDEX_DIGESTS)
        return number + 1

    def copy_digests(self, twin: "Job") -> None:
        """Give a job of an earlier release the digests of a job with the same rows."""
        with self.attach(twin):
            self.db.execute("INSERT OR IGNORE INTO digests SELECT * FROM other.digests")
            self.db.execute(_INDEX_DIGESTS)
            # Its answers' lengths were not kept, so each is taken to be as long as it was allowed to be.
            self.db.execute(
                "INSERT OR IGNORE INTO lengths SELECT number, json_extract(shared, '$.max_tokens'), "
                "json_extract(shared, '$.max_tokens'), coalesce(json_extract(shared, '$.truncate_inputs'), 0), 0, 0 "
                "FROM outcomes JOIN rows USING (number) JOIN parts ON parts.id = part"
            )

    def sample(self, count: int) -> list[int]:
        """Pick rows from all through the file, the same ones each time, so that two prompts can be compared."""
        usable = [number for (number,) in self.db.execute("SELECT number FROM rows WHERE request IS NOT NULL")]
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
        for number, length in self.db.execute(query, (max_rows,)).fetchall():
            if (size := size + length + len(text)) > _PART_BYTES and rows:
                break
            rows.append(number)
        if not rows:
            return None
        with self.db:
            made = "INSERT INTO parts (key, shared) VALUES (?, ?)"
            part_id = self.db.execute(made, (key := secrets.token_hex(), text)).lastrowid or 0
            self.db.execute("INSERT INTO facts VALUES (?, ?)", (f"schedule {key}", json.dumps(schedule)))
            self.db.executemany("UPDATE rows SET part = ? WHERE number = ?", [(part_id, number) for number in rows])
        return JobPart(part_id, key, text, None, 0)

    def schedule_of(self, part: JobPart) -> dict[str, Any]:
        return self[f"schedule {part.key}"] or {}

    def open_parts(self) -> list[JobPart]:
        return [
            JobPart(*row)
            for row in self.db.execute("SELECT id, key, shared, batch, cursor FROM parts WHERE open ORDER BY id")
        ]

    def has_open(self, only_rows: list[int] | None) -> bool:
        """Whether a part is open: any, or one with some of these rows."""
        only = "" if only_rows is None else f"AND id IN (SELECT part FROM rows WHERE {_row_filter(only_rows)})"
        return bool(self._one(f"SELECT count(*) FROM parts WHERE open {only}"))

    def requests(self, part: JobPart) -> Iterator[tuple[int, Any]]:
        for number, text, start, length, kept in self.db.execute(
            "SELECT number, request, cell_start, cell_length, cell_kept FROM rows LEFT JOIN digests USING (number) "
            "WHERE part = ? ORDER BY number",
            (part.id,),
        ):
            request = json.loads(text)
            if kept is not None:
                message = request["messages"][-1]
                message["content"] = message["content"][: start + kept] + message["content"][start + length :]
            yield number, request

    def submitted(self, part: JobPart, batch_id: str) -> None:
        with self.db:
            self.db.execute("UPDATE parts SET batch = ? WHERE id = ?", (batch_id, part.id))

    def record(self, part: JobPart, cursor: int, results: list[tuple[RowResult, Lengths]]) -> None:
        shared = json.loads(part.shared)
        limits = shared.get("max_tokens"), shared.get("truncate_inputs", False)
        with self.db:
            self.db.executemany(
                "INSERT INTO outcomes VALUES (NULL, ?, ?, ?, ?)",
                [(each.row, each.error, each.cut, _packed(each.values)) for each, _ in results],
            )
            self.db.executemany(
                "REPLACE INTO lengths SELECT number, ?, ?, ? OR cell_kept NOTNULL, ?, 0 FROM digests WHERE number = ?",
                [(lengths.tokens, *limits, lengths.too_long, each.row) for each, lengths in results],
            )
            self.db.execute("UPDATE parts SET cursor = ? WHERE id = ?", (cursor, part.id))

    def close_part(self, part: JobPart, batch: Batch | None) -> None:
        """Record the part's usage. Its rows that have no result become unsent again."""
        usage = batch.usage if batch else None
        tokens = (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens) if usage else (0, 0, 0)
        change = "open = 0, prompt_tokens = ?, cached_tokens = ?, completion_tokens = ?, cost = ?"
        with self.db:
            self.db.execute(
                f"UPDATE parts SET {change} WHERE id = ?", (*tokens, batch.cost if batch else None, part.id)
            )
            if batch and batch.started_at and batch.ended_at:
                span = json.dumps([batch.started_at.timestamp(), batch.ended_at.timestamp()])
                self.db.execute("REPLACE INTO facts VALUES (?, ?)", (f"ran {part.key}", span))
            self.db.execute(
                "UPDATE rows SET part = NULL WHERE part = ? AND number NOT IN (SELECT number FROM outcomes)", (part.id,)
            )

    def reset(self, condition: str, *parameters: object, also: str | None = None) -> int:
        """Make unsent again the ended rows that meet the SQL `condition`, unless they have no request.

        `also` is a statement on the table `chosen` to run in the same transaction. Returns how many.
        """
        with self.db:
            self.db.execute("CREATE TEMP TABLE IF NOT EXISTS chosen (number INTEGER PRIMARY KEY)")
            self.db.execute("DELETE FROM chosen")
            count = self.db.execute(
                "INSERT INTO chosen SELECT number FROM outcomes LEFT JOIN lengths USING (number) "
                f"JOIN digests USING (number) WHERE {condition}",
                parameters,
            ).rowcount
            self.db.execute("UPDATE rows SET part = NULL WHERE number IN chosen")
            for table in ("outcomes", "lengths"):
                self.db.execute(f"DELETE FROM {table} WHERE number IN chosen")
            if also:
                self.db.execute(also)
        return count

    def reset_too_long(self, task: Task, context_length: int) -> int:
        """Prepare the rows that did not fit in the context to run again, shorter. Returns how many."""
        if "truncate_inputs" in task.shared:  # The server cuts a text to embed.
            return self.reset("too_long AND NOT truncated")
        # Only the server can count tokens, so the cell loses a quarter at each try. A token is seldom over 6 letters.
        shorter = f"min(coalesce(cell_kept, cell_length) * 3 / 4, {6 * context_length})"
        return self.reset(
            "too_long AND coalesce(cell_kept, cell_length) > 1",
            also=f"UPDATE digests SET cell_kept = {shorter} WHERE number IN chosen",
        )

    def start_over(self) -> None:
        """Forget the answers and their usage. No part may be open."""
        self.reset("true", also="UPDATE digests SET cell_kept = NULL WHERE cell_kept NOTNULL")
        with self.db:
            self.db.execute(
                "UPDATE parts SET (prompt_tokens, cached_tokens, completion_tokens, cost) = (0, 0, 0, NULL)"
            )
            self.db.execute("DELETE FROM facts WHERE name LIKE 'ran %'")

    def count(self, condition: str, *parameters: object) -> int:
        """The number of ended rows that meet the SQL `condition`."""
        query = f"SELECT count(*) FROM outcomes LEFT JOIN lengths USING (number) WHERE {condition}"
        return int(self._one(query, *parameters))

    def count_since(self, after: int, only_rows: list[int] | None) -> tuple[int, int, int, int]:
        """The last arrival, and how many rows have ended, failed and been reused since the arrival `after`."""
        last, *counts = self.db.execute(
            "SELECT max(arrival), count(*), count(error), count(nullif(reused, 0)) "
            f"FROM outcomes LEFT JOIN lengths USING (number) WHERE arrival > ? AND {_row_filter(only_rows)}",
            (after,),
        ).fetchone()
        return last or after, counts[0], counts[1], counts[2]

    def seconds_run(self) -> float:
        """For how long the server was running the parts that have ended."""
        spans = sorted(
            json.loads(span) for (span,) in self.db.execute("SELECT value FROM facts WHERE name LIKE 'ran %'")
        )
        seconds, until = 0.0, -math.inf
        for start, end in spans:
            seconds, until = seconds + max(end - max(start, until), 0), max(until, end)
        return seconds

    def counts(self, only_rows: list[int] | None = None) -> tuple[int, int]:
        """Rows that have ended, and those of them that failed."""
        count = f"SELECT count(*) FROM outcomes WHERE {_row_filter(only_rows)}"
        return self._one(count), self._one(f"{count} AND error IS NOT NULL")

    def rows_counted(self) -> int:
        """The number of rows that `usage` covers."""
        return int(self._one("SELECT count(*) FROM rows WHERE part IN (SELECT id FROM parts WHERE NOT open)"))

    def commonest_errors(self) -> list[tuple[str, int]]:
        query = "SELECT error, count(*) FROM outcomes WHERE error IS NOT NULL GROUP BY error ORDER BY 2 DESC LIMIT 3"
        return self.db.execute(query).fetchall()

    def usage(self) -> JobUsage:
        *tokens, cost = self.db.execute(
            "SELECT total(prompt_tokens), total(cached_tokens), total(completion_tokens), sum(cost) FROM parts"
        ).fetchone()
        return JobUsage(int(tokens[0]), int(tokens[1]), int(tokens[2]), cost)

    def outcomes(self, only_rows: list[int] | None = None) -> Iterator[RowResult]:
        """The results in row order."""
        not_run = "It expired before it ran." if self["expired"] else "It was cancelled before it ran."
        for row, arrival, answer, error, cut in self.db.execute(
            "SELECT number, arrival, answer, error, cut FROM rows LEFT JOIN outcomes USING (number) "
            f"WHERE {_row_filter(only_rows)} ORDER BY number"
        ):
            yield RowResult(row, _unpacked(answer), error if arrival else not_run, bool(cut))

    def last_arrival(self) -> int:
        return int(self._one("SELECT coalesce(max(arrival), 0) FROM outcomes"))

    def arrivals(self, after: int) -> Iterator[tuple[int, RowResult]]:
        for arrival, row, answer, error, cut in self.db.execute(
            "SELECT arrival, number, answer, error, cut FROM outcomes WHERE arrival > ?", (after,)
        ):
            yield arrival, RowResult(row, _unpacked(answer), error, bool(cut))

    def describe(self) -> dict[str, Any]:
        (ended, failed), usage = self.counts(), self.usage()
        left = "stopped" if self["server"] == OWN_SERVER or not self.open_parts() else "left on the server"
        state = "running" if self.is_running() else "done" if ended == self["rows"] else left
        facts = {name: self[name] for name in ("input", "model", "rows")}
        counts = {
            "succeeded": ended - failed,
            "failed": failed,
            "reused": self.count("reused"),
            "tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        return {"id": self.id, "state": state, **facts, **counts, "cost": usage.cost, "batches": self.batch_ids()}

    def batch_ids(self) -> list[str]:
        return [batch for (batch,) in self.db.execute("SELECT batch FROM parts WHERE batch IS NOT NULL")]

    def _one(self, query: str, *parameters: object) -> Any:
        return self.db.execute(query, parameters).fetchone()[0]


def jobs_folder(data_dir: Path) -> Path:
    return data_dir / "jobs"


def _row_filter(rows: list[int] | None) -> str:
    return "true" if rows is None else f"number IN ({','.join(map(str, rows))})"


def _packed(values: list[Any] | None) -> bytes | str | None:
    """A vector is little-endian float32, and anything else is JSON."""
    if values and isinstance(values[0], array):
        return values[0].tobytes()
    return None if values is None else json.dumps(values)


def _unpacked(stored: bytes | str | None) -> list[Any] | None:
    return [array("f", stored)] if isinstance(stored, bytes) else None if stored is None else json.loads(stored)
