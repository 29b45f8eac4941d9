"""Gives a job the answers that other jobs have for the same requests.

There is no cache beside the jobs, so deleting a job deletes its answers. Two rows ask the same if their jobs have the
same origin, model and shared request, and the rows have the same digest. The nth of several equal rows takes the
answer of the nth, so that under sampling each has its own.
"""

import hashlib
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path

from slackwater.client.api import Client
from slackwater.client.jobs.job import Job, JobBusy
from slackwater.client.jobs.tasks import Task
from slackwater.client.transport import ApiError

KEPT_DAYS = 30
_NO_ROUTE = 7000
_REUSED, _AWAITED = 0, -1
"""In place of a row's part: it has another job's answer, or another job has its request on the server."""

_MATCHES = """
FROM other.outcomes AS answer
CROSS JOIN other.lengths AS size ON size.number = answer.number
CROSS JOIN other.digests AS theirs ON theirs.number = answer.number
CROSS JOIN main.digests AS ours ON ours.digest = theirs.digest AND {pairing}
CROSS JOIN main.rows AS unsent ON unsent.number = ours.number
WHERE answer.arrival > :after AND answer.error IS NULL AND coalesce(unsent.part, {awaited}) = {awaited}
AND NOT size.too_long AND (:truncate OR NOT size.truncated)
AND (:max_tokens IS NULL OR iif(answer.cut, size.max_tokens = :max_tokens, size.tokens <= :max_tokens))
"""


def origin_of(client: Client) -> str:
    """The server and the account. One model name can mean different weights on two servers."""
    today, account = datetime.now(UTC).date(), ""
    try:
        account = client.usage("tier", today, today).account.name
    except ApiError as error:
        if error.code != _NO_ROUTE:  # The server of release 73b6fa9 has no such route.
            raise
    return f"{client.url} {account}"


def may_be_same_origin(one: str, other: str) -> bool:
    """An origin lacks its account if the server did not name it, which changes when that server is upgraded."""
    shorter, longer = sorted((one, other), key=len)
    return shorter == longer or (shorter.endswith(" ") and longer.startswith(shorter))


def reuse_key(origin: str, model: str, task: Task) -> str:
    return hashlib.sha256(repr((origin, model, task.shared_key())).encode()).hexdigest()


def donors(job: Job) -> Iterator[Job]:
    """The other jobs whose answers this one may take, most recently used first. Each is open until the next."""
    if job["fresh"] or not (key := job["reuse_key"]):
        return
    others = Job.all(job.folder.parent.parent)
    found = [(each["used_at"], each.folder) for each in others if each["reuse_key"] == key and each.id != job.id]
    for _, folder in sorted(found, reverse=True):
        if folder.exists():
            with closing(Job(folder)) as donor:
                yield donor


def take_answers(job: Job, donor: Job, task: Task, after: int = 0) -> int:
    """Copy the answers that reached `donor` since its arrival `after`. Returns the `after` for the next call."""
    last = donor.last_arrival()
    values = {"after": after, "max_tokens": task.max_tokens, "truncate": task.truncate}
    with job.attach(donor):
        job.db.execute("CREATE TEMP TABLE IF NOT EXISTS taken (number INTEGER PRIMARY KEY, theirs INTEGER)")
        job.db.execute("DELETE FROM taken")
        for pairing in ("ours.occurrence = theirs.occurrence", "theirs.occurrence = 1")[: 1 + task.greedy]:
            matches = _MATCHES.format(pairing=pairing, awaited=_AWAITED)
            job.db.execute(f"INSERT OR IGNORE INTO taken SELECT ours.number, theirs.number {matches}", values)
        job.db.execute(
            "INSERT INTO main.outcomes SELECT NULL, taken.number, NULL, cut, answer "
            "FROM taken CROSS JOIN other.outcomes AS source ON source.number = theirs"
        )
        job.db.execute(
            "REPLACE INTO main.lengths SELECT taken.number, tokens, max_tokens, truncated, 0, 1 "
            "FROM taken CROSS JOIN other.lengths AS source ON source.number = theirs"
        )
        job.db.execute("UPDATE main.rows SET part = ? WHERE number IN (SELECT number FROM taken)", (_REUSED,))
    return last


def take_all_answers(job: Job, task: Task) -> None:
    for donor in donors(job):
        if job.counts()[0] == job["rows"]:
            return
        take_answers(job, donor, task)


def await_rows(job: Job, donor: Job, part_id: int) -> int:
    """Keep from being sent the rows whose requests a part of `donor` has on the server. Returns how many."""
    with job.attach(donor):
        return job.db.execute(
            "UPDATE main.rows SET part = ? WHERE +part IS NULL AND number IN ("
            "SELECT ours.number FROM other.rows AS sent CROSS JOIN other.digests AS theirs USING (number) "
            "CROSS JOIN main.digests AS ours USING (digest, occurrence) "
            "WHERE sent.part = ? AND sent.number NOT IN (SELECT number FROM other.outcomes))",
            (_AWAITED, part_id),
        ).rowcount


def is_awaiting(job: Job) -> bool:
    return bool(job.db.execute("SELECT 1 FROM rows WHERE part = ? LIMIT 1", (_AWAITED,)).fetchall())


def stop_awaiting(job: Job) -> None:
    with job.db:
        job.db.execute("UPDATE rows SET part = NULL WHERE part = ?", (_AWAITED,))


def prune(data_dir: Path) -> None:
    """Remove the jobs of frames that are long unused and have no rows on a server. A file's job stays until deleted."""
    for used_at, folder in [(each["used_at"], each.folder) for each in Job.all(data_dir)]:
        if used_at and time.time() - used_at > KEPT_DAYS * 86_400 and not (folder / "input").exists():
            with suppress(JobBusy, OSError), closing(Job(folder)) as job:
                if not (job.open_parts() or job.is_running()):
                    job.remove()
