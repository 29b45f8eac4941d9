"""The endless backlog that `slackwater bench` keeps in the queue."""

import asyncio

from slackwater.cli.bench.backlog import QueuedBacklog


class SlowTarget:
    """Accepts a batch at once, and says so a moment later."""

    model = "m"

    def __init__(self):
        self.accepted, self.cancelled = asyncio.Event(), []

    async def call(self, method, path, body=None):
        if body is None:
            return self.cancelled.append(path.split("/")[-2])
        self.accepted.set()
        await asyncio.sleep(0.01)
        return {"result": {"request_id": "first"}}


def test_a_backlog_that_is_stopped_during_a_submit_cancels_that_batch():
    async def stop_early():
        running = asyncio.create_task(QueuedBacklog(target := SlowTarget(), 0).run())
        await target.accepted.wait()
        running.cancel()
        await asyncio.wait([running])
        return target.cancelled

    assert asyncio.run(stop_early()) == ["first"]
