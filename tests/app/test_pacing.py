"""The duty cycle of bulk work, on a clock that only the test moves."""

import pytest

from slackwater.app import pacing


class Clock:
    now = 100.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += max(seconds, 1e-9)


@pytest.mark.parametrize(("live_for_s", "takes_s"), [(0, 1), (5, 5.5), (60, 10)])
def test_one_second_of_work_runs_at_a_tenth_of_full_speed_only_while_sync_is_live(monkeypatch, live_for_s, takes_s):
    clock = Clock()
    monkeypatch.setattr(pacing, "time", clock)
    pause = pacing.Pacer(lambda: clock.now < 100 + live_for_s).start()
    for _ in range(10_000):
        clock.now += 0.0001
        pause()
    assert clock.now - 100 == pytest.approx(takes_s, rel=0.01)
