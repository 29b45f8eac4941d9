"""Periodic maintenance: leases, start times, deadlines, budgets, retention, and this process's own heartbeat."""

import logging
import os
import socket
import time

from slackwater.core.settings import Settings
from slackwater.store import Store
from slackwater.store.accounts.budget_events import announce_budgets

log = logging.getLogger(__name__)

SWEEP_S = 2.0
HEARTBEAT_S = 10.0
GRACE_S = 5.0
"""After an outage of the store every lease looks dead. Workers get this long to reconnect."""
_REST_PER_REORDER, _MAX_REST_S = 50, 20.0
"""Planning for thousands of deadlines takes a while, and is then done less often."""


class Sweeper:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._keep_s = settings.retention_days * 86400 or None
        self._name = f"{socket.gethostname()}/{os.getpid()}"
        self._sweep_at = self._reorder_at = self._heartbeat_at = 0.0
        self._purging = False
        self._silent: set[str] = set()

    def tick(self) -> bool:
        """Do what is due, but purge only one chunk. True if more is waiting."""
        store, now = self._store, time.monotonic()
        if now >= self._sweep_at:
            self._release_silent_workers()
            store.timekeeping.expire()
            store.timekeeping.update_holds()
            announce_budgets(store.database)
            store.retention.expire(self._keep_s)
            self._sweep_at, self._purging = time.monotonic() + SWEEP_S, True
        if now >= self._reorder_at:
            began = time.monotonic()
            store.timekeeping.reorder()
            self._reorder_at = began + min(max(SWEEP_S, _REST_PER_REORDER * (time.monotonic() - began)), _MAX_REST_S)
        if now >= self._heartbeat_at:
            store.workers.delete_stale()
            store.history.delete_old()
            store.overview.renew_task_loop(self._name, 3 * HEARTBEAT_S)
            self._heartbeat_at = now + HEARTBEAT_S
        self._purging = self._purging and (store.retention.purge() or store.files.purge())
        return self._purging

    def _release_silent_workers(self) -> None:
        """A worker loses its items only if it is silent at two sweeps in a row.

        After the machine has slept, or a write has blocked the store, every lease has expired though no worker is dead.
        """
        before, self._silent = self._silent, self._store.workers.silent()
        if (gone := before & self._silent) and (released := self._store.queue.release_dead_leases(gone)):
            log.warning("Gave back %d items whose worker has gone silent", released)

    def store_was_down(self) -> None:
        self._sweep_at = time.monotonic() + GRACE_S
        self._silent.clear()
