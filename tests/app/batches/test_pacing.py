"""The duty cycle of bulk work, on a clock that only the test moves."""

import pytest

from slackwater.app.batches import pacing


class Clock:
    now = 100.0
    worked_s = 0.0

    def work(self, seconds):
        self.now += seconds
        self.worked_s += seconds

    def thread_time(self):
        return self.worked_s

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += max(seconds, 1e-9)


@pytest.mark.parametrize(
    ("live_for_s", "waited_s", "takes_s"),
    [(0, 0, 1), (5, 0, 5.5), (60, 0, 10), (60, 35, 5.5)],
    ids=["no sync traffic", "sync ends half way", "sync throughout", "the client nears its timeout half way"],
)
def test_one_second_of_work_is_slowed_tenfold_while_sync_is_live(monkeypatch, live_for_s, waited_s, takes_s):
    clock = Clock()
    monkeypatch.setattr(pacing, "time", clock)
    pause = pacing.Pacer(lambda: clock.now < 100 + live_for_s).start(clock.now - waited_s)
    for _ in range(10_000):
        clock.work(0.0001)
        pause()
    assert clock.now - 100 == pytest.approx(takes_s, rel=0.01)
