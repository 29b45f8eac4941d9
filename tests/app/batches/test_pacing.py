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


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(pacing, "time", clock := Clock())
    return clock


def seconds_for(work_s, clock, pacer, waiting_since, live_account=None, account="a"):
    began = clock.now
    with pacer.pacing(account, waiting_since) as pause:
        for _ in range(round(work_s * 2000)):
            if live_account:
                pacer.note_live(live_account)
            clock.work(0.0005)
            pause()
    return clock.now - began


@pytest.mark.parametrize(
    ("live_for_s", "waited_s", "takes_s"),
    [(0, 0, 1), (5, 0, 5.45), (60, 0, 9.5), (60, 35, 5.45)],
    ids=["no sync traffic", "sync ends half way", "sync throughout", "the client nears its timeout half way"],
)
def test_one_second_of_work_is_slowed_tenfold_while_sync_is_live(clock, live_for_s, waited_s, takes_s):
    pacer = pacing.Pacer(lambda: clock.now < 100 + live_for_s)
    assert seconds_for(1, clock, pacer, clock.now - waited_s) == pytest.approx(takes_s, rel=0.01)


@pytest.mark.parametrize(
    ("waiting_since", "live_account", "takes_s"),
    [(pacing.LIVE, "a", 1), (pacing.LIVE, "b", 4.75), (0, "b", 4.75), (pacing.UNHURRIED, "b", 9.5)],
    ids=["live beside its own", "live beside another's", "an overdue submit", "bulk work"],
)
def test_all_work_yields_to_another_accounts_live_requests(clock, waiting_since, live_account, takes_s):
    pacer = pacing.Pacer(lambda: False)
    assert seconds_for(1, clock, pacer, waiting_since, live_account) == pytest.approx(takes_s, rel=0.01)


def test_work_that_cannot_pause_is_paid_for_by_its_own_account_alone(clock):
    pacer = pacing.Pacer(lambda: True)
    with pacer.pacing("a", pacing.UNHURRIED):
        clock.work(1)
    assert seconds_for(0.04, clock, pacer, pacing.UNHURRIED, account="b") == pytest.approx(0.04, rel=0.01)
    assert seconds_for(0, clock, pacer, pacing.UNHURRIED) > 8


def test_accounts_share_one_pace_for_bulk_work(clock):
    pacer = pacing.Pacer(lambda: True)
    pacer.charge("b", pacing.UNHURRIED, 100)
    assert seconds_for(1, clock, pacer, pacing.UNHURRIED) == pytest.approx(19, rel=0.02)
