"""Other queues doing no work, in the peers' environment. Prints the seconds from the first enqueue to the last job.

python queue_peers.py celery|pgqueuer URL JOBS PAYLOAD_BYTES SETTING

Each has two consumer processes, which are up and warm before the clock starts. SETTING is Celery's prefetch, or
pgqueuer's batch size. Celery stores each result in Redis; pgqueuer stores none.
"""

import asyncio
import sys
import time
from multiprocessing import get_context

import asyncpg
import redis
import uvloop
from celery import Celery
from pgqueuer import AsyncpgDriver, Queries, QueueManager

PEER, URL, JOBS, PAYLOAD, SETTING = sys.argv[1], sys.argv[2], int(sys.argv[3]), "x" * int(sys.argv[4]), int(sys.argv[5])
WARM_JOBS, POLL_S = 1000, 0.05


def consumers(consume) -> None:
    for _ in range(2):
        get_context("fork").Process(target=consume, daemon=True).start()
    time.sleep(2)


def celery_s() -> float:
    app, results = Celery(broker=URL, backend=URL), redis.Redis.from_url(URL)

    @app.task(name="echo")
    def echo(payload: str) -> str:
        return payload

    options = {"pool_cls": "solo", "prefetch_multiplier": SETTING, "without_gossip": True, "without_mingle": True}
    results.flushall()
    consumers(lambda: app.set_default() or app.Worker(quiet=True, without_heartbeat=True, **options).start())

    def run(jobs: int) -> float:
        started, wanted = time.monotonic(), results.dbsize() + jobs
        with app.producer_or_acquire() as producer:
            for _ in range(jobs):
                # Not `echo.delay`, which also subscribes to each result.
                task = app.amqp.create_task_message(f"{time.monotonic_ns()}", echo.name, (PAYLOAD,))
                app.amqp.send_task_message(producer, echo.name, task, **app.amqp.router.route({}, echo.name))
        while results.dbsize() < wanted:
            time.sleep(POLL_S)
        return time.monotonic() - started

    run(WARM_JOBS)
    time.sleep(1)
    return run(JOBS)


def pgqueuer_s() -> float:
    async def connect() -> tuple[asyncpg.Connection, Queries]:
        connection = await asyncpg.connect(URL)
        return connection, Queries(AsyncpgDriver(connection))

    async def install() -> None:
        await (await connect())[1].install()

    async def consume() -> None:
        manager = QueueManager((await connect())[1])

        @manager.entrypoint("echo")
        async def echo(_: object) -> None:
            pass

        await manager.run(batch_size=SETTING)

    async def run(jobs: int) -> float:
        (connection, queries), started = await connect(), time.monotonic()
        for _ in range(jobs // 1000):
            await queries.enqueue(["echo"] * 1000, [PAYLOAD.encode()] * 1000, [0] * 1000)
        while await connection.fetchval("SELECT max(id) FROM pgqueuer"):
            await asyncio.sleep(POLL_S)
        return time.monotonic() - started

    uvloop.run(install())
    consumers(lambda: uvloop.run(consume()))
    uvloop.run(run(WARM_JOBS))
    return uvloop.run(run(JOBS))


if __name__ == "__main__":
    print({"celery": celery_s, "pgqueuer": pgqueuer_s}[PEER](), file=sys.__stdout__, flush=True)
