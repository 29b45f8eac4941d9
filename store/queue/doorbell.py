"""Tells workers that there is something new to claim: through Redis if it is there, and by a cheap poll if not."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing

import redis
import sqlalchemy as sa
from redis.backoff import NoBackoff
from redis.retry import Retry

from slackwater.store.database import Database
from slackwater.store.redis_url import RedisAddress
from slackwater.store.tables import ranges

log = logging.getLogger(__name__)

POLL_S = 0.05
# The poll runs even beside a healthy Redis subscription: whoever queued the work may have failed to reach Redis.
POLL_BESIDE_REDIS_S = 0.5
RECONNECT_S = 2.0
REDIS_TIMEOUTS = {"socket_timeout": 0.25, "socket_connect_timeout": 0.25}


class Doorbell:
    def __init__(self, database: Database, redis_url: str | None) -> None:
        self._database = database
        self._redis: redis.Redis | None = None
        if redis_url:
            self._redis = RedisAddress.parse(redis_url).client(retry=Retry(NoBackoff(), 1), **REDIS_TIMEOUTS)
        self._redis_failing = False
        self._skip_redis_until = 0.0

    def ring(self, model: str) -> None:
        """Wake the model's workers, after the commit. A Redis error is ignored, because the poll finds the work."""
        if self._redis is None or time.monotonic() < self._skip_redis_until:
            return
        try:
            self._redis.publish(_channel(model), b"")
            self._redis_failing = False
        except redis.RedisError as error:
            self._warn_once(error)
            self._skip_redis_until = time.monotonic() + RECONNECT_S

    def watch(self, model: str, on_ring: Callable[[], None], stop: threading.Event) -> None:
        """Call `on_ring` whenever the model may have new work, until `stop` is set. Give it a thread of its own.

        It rings once for new work, not for as long as there is work, and outlasts outages of Redis and the database.
        """
        with closing(_Poll(self._database, model)) as poll:
            while not stop.is_set():
                if self._redis is not None:
                    try:
                        with self._redis.pubsub() as subscription:
                            subscription.subscribe(_channel(model))
                            while not stop.is_set():
                                message = subscription.get_message(timeout=POLL_BESIDE_REDIS_S)
                                self._redis_failing = False
                                if poll.has_news() or (message and message["type"] == "message"):
                                    on_ring()
                    except redis.RedisError as error:
                        self._warn_once(error)
                for _ in range(round(RECONNECT_S / POLL_S)):
                    if stop.wait(POLL_S):
                        return
                    if poll.has_news():
                        on_ring()

    def close(self) -> None:
        if self._redis is not None:
            self._redis.close()

    def _warn_once(self, error: redis.RedisError) -> None:
        if not self._redis_failing:
            log.warning("Redis is unavailable, so workers find new work by polling: %s", error)
        self._redis_failing = True


class _Poll:
    """Watches the id of a model's newest range: every submit and every retry adds a range with a new id.

    An idle worker does little else, so this keeps one driver connection and skips SQLAlchemy's work per statement.
    """

    def __init__(self, database: Database, model: str) -> None:
        self._engine = database.engine
        query = sa.select(sa.func.max(ranges.c.id)).where(ranges.c.model == model)
        self._sql = str(query.compile(self._engine, compile_kwargs={"literal_binds": True}))
        self._connection: sa.PoolProxiedConnection | None = None
        self._seen: int | None = None
        self._retry_at = 0.0

    def has_news(self) -> bool:
        if time.monotonic() < self._retry_at:
            return False
        try:
            self._connection = self._connection or self._engine.raw_connection()
            with closing(self._connection.cursor()) as cursor:
                cursor.execute(self._sql, ())
                ((newest,),) = cursor.fetchall()
        except (self._engine.dialect.loaded_dbapi.Error, sa.exc.SQLAlchemyError) as error:
            log.warning("Cannot look for queued work: %s", error)
            if self._connection is not None:
                self._connection.invalidate()
            self._connection, self._seen, self._retry_at = None, None, time.monotonic() + RECONNECT_S
            return False
        seen, self._seen = self._seen, newest
        return newest is not None and newest != seen

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()


def _channel(model: str) -> str:
    return f"slackwater:work:{model}"
