"""The SQL store, which holds all durable state, and the doorbell, which tells workers of new work without delay.

Every call blocks, is safe from any thread, and raises `StoreUnavailable` while the database cannot be reached.
"""

import logging
from typing import TYPE_CHECKING

from slackwater.core.settings import Settings
from slackwater.store.accounts.audit import Audit
from slackwater.store.accounts.keys import Keys
from slackwater.store.accounts.management import Accounts
from slackwater.store.accounts.sessions import Sessions
from slackwater.store.accounts.usage import UsageLedger
from slackwater.store.catalogue import Catalogue
from slackwater.store.database import Database, StoreUnavailable
from slackwater.store.files import Files
from slackwater.store.on_demand import OnDemand
from slackwater.store.queue.batches import Batches
from slackwater.store.queue.doorbell import Doorbell
from slackwater.store.queue.ingest import Ingest
from slackwater.store.queue.items import Queue
from slackwater.store.queue.retention import Retention
from slackwater.store.queue.timekeeping import Timekeeping
from slackwater.store.queue.validation import Validation
from slackwater.store.reporting.history import History
from slackwater.store.reporting.inspection import Inspection
from slackwater.store.reporting.outlook import Outlooks
from slackwater.store.reporting.overview import Overview
from slackwater.store.tables import metadata
from slackwater.store.webhooks.delivery_log import DeliveryLog
from slackwater.store.webhooks.endpoints import Endpoints
from slackwater.store.webhooks.outbox import Outbox
from slackwater.store.webhooks.subscriptions import Subscriptions
from slackwater.store.workers import Workers

if TYPE_CHECKING:
    from slackwater.migrations import Schema

__all__ = ["Store", "StoreUnavailable"]

log = logging.getLogger(__name__)


class Store:
    def __init__(self, database_url: str, redis_url: str | None = None) -> None:
        """Connections are made when first needed. `Store.open` also checks the database and migrates it."""
        self.database = Database(database_url)
        self.doorbell = Doorbell(self.database, redis_url)
        self.keys = Keys(self.database)
        self.catalogue = Catalogue(self.database)
        self.on_demand = OnDemand(self.database)
        self.ingest = Ingest(self.database, self.doorbell)
        self.files = Files(self.database)
        self.validation = Validation(self.database, self.doorbell)
        self.subscriptions = Subscriptions(self.database)
        self.batches = Batches(self.database)
        self.queue = Queue(self.database, self.doorbell)
        self.workers = Workers(self.database, self.queue)
        self.usage = UsageLedger(self.database)
        self.endpoints = Endpoints(self.database)
        self.outbox = Outbox(self.database)
        self.timekeeping = Timekeeping(self.database, self.doorbell)
        self.outlook = Outlooks(self.database)
        self.retention = Retention(self.database)
        self.overview = Overview(self.database)
        self.accounts = Accounts(self.database)
        self.inspection = Inspection(self.database, self.ingest)
        self.delivery_log = DeliveryLog(self.database)
        self.history = History(self.database)
        self.sessions = Sessions(self.database)
        self.audit = Audit(self.database)

    @classmethod
    def open(cls, settings: Settings) -> "Store":
        """Connect and migrate, or raise `StartupError`. Any number of processes may do this at once."""
        store = cls(settings.store_url, settings.redis_url)
        store.migrate()
        return store

    def migrate(self) -> "Schema":
        """Create or upgrade the schema, or raise `StartupError`. Returns the schema as it was before."""
        # Alembic takes long to import, and a process that only uses the store does not need it.
        from slackwater.migrations import upgrade

        existed = self.database.file is not None and self.database.file.exists()
        with self.database.migrating() as connection:
            before = upgrade(connection, metadata.tables)
        if existed and before.found is None:
            log.warning("%s held no keys or batches, so a new installation begins in it.", self.database.file)
        return before

    def schema(self) -> "Schema":
        """Change nothing, but raise `StartupError` for a database that `migrate` would refuse."""
        from slackwater.migrations import inspect_schema

        self.database.refuse_emptied_file()
        with self.database.explain_errors("read"), self.database.read() as connection:
            return inspect_schema(connection, metadata.tables)

    def close(self) -> None:
        self.doorbell.close()
        self.database.close()

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
