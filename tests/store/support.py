"""Short ways to fill and drain a store."""

import threading
from concurrent.futures import ThreadPoolExecutor

import sqlalchemy as sa

from slackwater.core.models import Device, ModelInfo
from slackwater.core.requests import GenerateRequest
from slackwater.core.results import Choice, Generation, Usage
from slackwater.store import tables
from slackwater.store.types import NewItem

MODEL = "m"
USAGE = Usage(prompt_tokens=5, cached_tokens=2, completion_tokens=3)


def new_key(store, account="acme"):
    return store.keys.create(account)[0]


def new_worker(store, name="w", lease_s=600.0, model=MODEL):
    return store.workers.register(name, ModelInfo(model, 64), "http://127.0.0.1:1", Device("cpu"), lease_s)


def prompts(texts):
    if isinstance(texts, int):
        texts = (f"p{number}" for number in range(texts))
    return (NewItem(GenerateRequest(text=text)) for text in texts)


def submit(store, key, texts, **options):
    """`texts` is the prompts, or how many to invent."""
    return store.ingest.submit(key, MODEL, prompts(texts), **options)


def answer(text):
    return Generation((Choice(text, "stop"),), USAGE)


def finish(store, claimed):
    """Answer each item with its own prompt."""
    return store.queue.complete({item.lease: answer(item.request.text) for item in claimed})


def drain(store, worker, limit=64):
    while claimed := store.queue.claim(worker, limit):
        finish(store, claimed)


def texts(claimed):
    return [item.request.text for item in claimed]


def leases(claimed):
    return [item.lease for item in claimed]


def outcomes(store, batch):
    return [result.outcome for result in store.batches.results_in_order(batch.account, batch.id)]


def refresh(store, batch):
    return store.batches.get(batch.account, batch.id)


def events(store, batch):
    """The last word of each of the batch's events."""
    query = sa.select(tables.events.c.type).join(tables.batches).where(tables.batches.c.public_id == batch.id)
    with store.database.read() as connection:
        return [kind.rpartition(".")[2] for kind in connection.scalars(query.order_by(tables.events.c.id))]


def count(store, table):
    with store.database.read() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(table))


def waits_for_a_lock(store):
    """Whether any connection to this PostgreSQL database does."""
    query = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    with store.database.read() as connection:
        return connection.exec_driver_sql(query).scalar() > 0


def expire(store, worker):
    """As if the worker had been silent for longer than its lease."""
    with store.database.write() as connection:
        connection.execute(tables.workers.update().where(tables.workers.c.id == worker.id).values(expires_at=0))


def together(*calls):
    """Start the calls at one moment, each in its own thread, and return what they return."""
    barrier = threading.Barrier(len(calls))

    def run(call):
        barrier.wait()
        return call()

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(run, calls))
