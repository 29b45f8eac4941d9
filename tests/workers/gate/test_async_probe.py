import asyncio
import threading
from contextlib import closing

from slackwater.workers.gate import async_probe
from slackwater.workers.gate.policy import Reading
from tests.support.services import wait_for


class HangingProbe:
    """Its calls block until `released`, as NVML's do on a GPU that has stopped answering."""

    def __init__(self):
        self.entered, self.released, self.threads = threading.Event(), threading.Event(), {}

    def sample(self):
        self.threads["sample"] = threading.current_thread()
        self.entered.set()
        self.released.wait()
        return Reading(0.5, 0.5)

    def memory(self):
        self.threads["memory"] = threading.current_thread()
        return 1, 2


def test_a_worker_streams_while_its_probe_blocks(site, quick_reports):
    probe = HangingProbe()
    site.worker(probe=probe)
    try:
        probe.entered.wait()
        assert "[DONE]" in site.run({"prompt": "one two", "stream": True}, timeout=20).text
    finally:
        probe.released.set()
    del probe.threads["sample"]
    wait_for(lambda: len(probe.threads) == 2)
    assert probe.threads["memory"] is probe.threads["sample"]


def test_a_probe_that_hangs_gives_no_figure_until_it_is_back(monkeypatch):
    monkeypatch.setattr(async_probe, "TIMEOUT_S", 0.02)
    probe = HangingProbe()

    async def read():
        with closing(async_probe.AsyncProbe(probe)) as threaded:
            while not probe.entered.is_set():
                assert await threaded.sample() is None
            assert await threaded.memory() is None
            probe.released.set()
            while not (reading := await threaded.sample()):
                await asyncio.sleep(0.005)
            return reading

    assert asyncio.run(read()) == Reading(0.5, 0.5)
