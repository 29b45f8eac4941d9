"""Who is serving which model. One row per worker carries the expiry of all its leases."""

import uuid
from collections.abc import Collection

import sqlalchemy as sa

from slackwater.core.models import Device, ModelInfo
from slackwater.store.catalogue import decode_controls, register_model
from slackwater.store.database import Database, Now, upsert
from slackwater.store.queue import Queue
from slackwater.store.tables import items, models, workers
from slackwater.store.types import Heartbeat, Lease, Worker

# A heartbeat only reads until this share of the lease is used, so it can run often to hear of cancellations.
_RENEW_AFTER = 0.2

_STANDING = (
    sa.select(models.c.controls, workers.c.id, (workers.c.expires_at - Now()).label("left_s"))
    .select_from(models.outerjoin(workers, workers.c.name == sa.bindparam("name")))
    .where(models.c.name == sa.bindparam("model"))
)
_LEASED = sa.select(items.c.batch, items.c.position, items.c.token, (Now() - items.c.claimed_at).label("age_s")).where(
    items.c.worker == sa.bindparam("worker")
)


class Workers:
    def __init__(self, database: Database, queue: Queue) -> None:
        self._database = database
        self._queue = queue

    def register(self, name: str, model: ModelInfo, url: str, device: Device, lease_s: float) -> Worker:
        """Announce a worker and its model. A predecessor under the same name loses its leases at once."""
        worker = Worker(uuid.uuid4().hex, name, model.name, url, device, lease_s)
        with self._database.write() as connection:
            register_model(connection, model)
            _save(connection, worker, take_over=True)
        self._queue.release_dead_leases()
        return worker

    def heartbeat(self, worker: Worker, held: Collection[Lease] = ()) -> Heartbeat:
        """Renew the worker's leases, and tell it which of `held` it has lost. It is cheap enough for every second.

        `held` is every lease that the worker has not yet completed or given back. One that is left out for longer
        than `lease_s` goes back to the queue: its claim committed, but the answer never reached the worker.
        A worker whose lease ran out is registered again.
        """
        with self._database.read() as connection:
            standing = connection.execute(_STANDING, {"name": worker.name, "model": worker.model}).one()
        superseded = standing.id not in (None, worker.id)
        if not superseded and (standing.id is None or standing.left_s < worker.lease_s * (1 - _RENEW_AFTER)):
            with self._database.write() as connection:
                superseded = not _save(connection, worker, take_over=False)
        with self._database.read() as connection:
            rows = connection.execute(_LEASED, {"worker": worker.id}).all()
        age_s = {Lease(row.batch, row.position, row.token): row.age_s for row in rows}
        self._queue.give_back([lease for lease in age_s.keys() - held if age_s[lease] > worker.lease_s])
        return Heartbeat(frozenset(held).difference(age_s), decode_controls(standing.controls), superseded)

    def deregister(self, worker: Worker) -> None:
        """Leave cleanly: whatever the worker still holds goes back to the queue."""
        with self._database.write() as connection:
            connection.execute(workers.delete().where(workers.c.id == worker.id))
        self._queue.release_dead_leases()

    def live(self) -> list[Worker]:
        with self._database.read() as connection:
            rows = connection.execute(sa.select(workers).where(workers.c.expires_at > Now()).order_by(workers.c.name))
            return [
                Worker(row.id, row.name, row.model, row.url, Device(row.device_kind, row.device_uuid), row.lease_s)
                for row in rows
            ]


def _save(connection: sa.Connection, worker: Worker, *, take_over: bool) -> bool:
    values = {
        "id": worker.id,
        "model": worker.model,
        "url": worker.url,
        "device_kind": worker.device.kind,
        "device_uuid": worker.device.uuid,
        "lease_s": worker.lease_s,
        "expires_at": Now() + worker.lease_s,
    }
    statement = (
        upsert(connection, workers)
        .values(name=worker.name, **values)
        .on_conflict_do_update(
            index_elements=["name"], set_=values, where=None if take_over else workers.c.id == worker.id
        )
    )
    return connection.scalar(statement.returning(workers.c.id)) is not None
