"""Why a batch is not moving, how long it has left, and whether it will meet its deadline."""

from dataclasses import replace

import pytest

from slackwater.core.activity import Activity, Snapshot
from slackwater.core.models import Controls
from slackwater.core.schedule import Schedule
from slackwater.store import tables
from slackwater.store.queue.capacity import PERIOD_S, Capacity
from slackwater.store.queue.work import work_of
from slackwater.store.reporting import outlook as outlook_module
from tests.store import support as s
from tests.store.clock import at

HOUR = 3600
ITEM_WORK = work_of(s.USAGE, 1)


@pytest.fixture(autouse=True)
def fresh_forecasts(monkeypatch):
    monkeypatch.setattr(outlook_module, "_REST_PER_READ", 0)


def outlook(store, batch):
    return store.outlook.of([s.refresh(store, batch)])[batch.id]


def report(store, worker, items_per_s=1, **snapshot):
    done = Activity(10, queued_s=10, work=10 * items_per_s * ITEM_WORK)
    store.history.record(worker, "device", Snapshot("GPU 0", **snapshot), done, [])


def test_each_cause_has_its_time_and_remedy_and_no_estimate(store, clock):
    key, worker = s.new_key(store), s.new_worker(store, lease_s=HOUR)
    batch = s.submit(store, key, 100)
    s.finish(store, store.queue.claim(worker, 1))
    store.queue.claim(worker, 1)
    report(store, worker)
    assert (outlook(store, batch).hold, outlook(store, batch).seconds_left) == (None, pytest.approx(99, abs=0.1))

    def held(change, cause, remedy, since=None):
        clock.advance(60)
        change()
        store.timekeeping.update_holds()
        since = since or clock.now
        clock.advance(5)
        seen = outlook(store, batch)
        assert (seen.hold.cause, seen.seconds_left, remedy in seen.hold.remedy) == (cause, None, True)
        assert seen.hold.since == pytest.approx(since, abs=0.01)
        (summed,) = store.outlook.holds_by_model()
        assert (summed.model, summed.hold, summed.batches, summed.items) == (s.MODEL, seen.hold, 1, 99)
        return seen.hold

    # Each cause comes before those that already hold the batch.
    held(lambda: report(store, worker, sync_share=0.97), "live_traffic", "--min-share", since=batch.created_at)
    closed = replace(worker, gate_closed=True)
    since = held(lambda: store.workers.heartbeat(closed), "gate_closed", "--gate-close 1").since
    held(lambda: (clock.advance(HOUR / 2), store.workers.heartbeat(closed)), "gate_closed", "", since)
    held(lambda: store.workers.deregister(worker), "no_worker", "slackwater worker --model m")
    hours = Controls(hours="Mon 02:00-13:30, Tue 09:00-10:00", time_zone="Europe/Berlin")
    hold = held(
        lambda: store.catalogue.set_controls(s.MODEL, hours), "outside_hours", "--no-hours", at("2027-03-01T12:30Z")
    )
    assert hold.until == at("2027-03-02T08:00Z")
    held(lambda: store.catalogue.set_controls(s.MODEL, Controls(paused=True)), "paused", "slackwater resume m")
    held(lambda: store.accounts.change("acme", monthly_budget=0), "over_budget", "slackwater accounts set acme")


def test_a_worker_that_is_silent_stalled_cut_off_or_too_old_is_no_worker(store, clock):
    worker, batch = s.new_worker(store), s.submit(store, s.new_key(store), 1)
    for fault, words in (("stuck", "stalled"), ("unreachable", "attached server")):
        report(store, worker, **{fault: True})
        assert words in outlook(store, batch).hold.message
    with store.database.write() as connection:
        connection.execute(tables.batches.update().values(request_version=99))
    assert "too old" in outlook(store, batch).hold.message
    clock.advance(worker.lease_s + 1)
    hold = outlook(store, batch).hold
    assert (hold.cause, hold.message) == ("no_worker", "No worker serves m.")


def test_a_batch_that_is_not_due_says_when_and_whether_anything_will_release_it(store, clock):
    s.new_worker(store, lease_s=9 * HOUR)
    batch = s.submit(store, s.new_key(store), 1, schedule=Schedule(not_before=clock.now + HOUR))
    hold = outlook(store, batch).hold
    assert (hold.cause, hold.until, "2027-03-01 13:00:00 UTC" in hold.message) == ("not_due", batch.not_before, True)
    clock.advance(2 * HOUR)
    assert "slackwater tasks" in outlook(store, batch).hold.remedy
    store.timekeeping.update_holds()
    assert outlook(store, batch).hold is None


def test_a_batch_behind_other_work_says_which(store, clock):
    key, worker = s.new_key(store), s.new_worker(store)
    running = s.submit(store, key, 9, schedule=Schedule(priority=4))
    store.queue.claim(worker, 1)
    low, other = s.submit(store, key, 1), s.submit(store, s.new_key(store, "other"), 1)
    assert outlook(store, low).hold.remedy.endswith(f"slackwater batches priority {low.id} 5")
    assert outlook(store, other).hold is None
    clock.advance(11)
    assert (outlook(store, running).hold, outlook(store, other).hold.cause) == (None, "behind")
    s.submit(store, key, 1, schedule=Schedule(window_s=30))
    assert "near its deadline" in outlook(store, low).hold.message


def test_estimates_follow_turns_priorities_and_weights(store, clock):
    worker, mine, theirs = s.new_worker(store), s.new_key(store), s.new_key(store, "other")
    batches = [s.submit(store, key, count + 1) for key, count in ((mine, 10), (mine, 100), (theirs, 300))]
    claimed = store.queue.claim(worker, 6)
    first_of_each = list({item.request_id: item for item in claimed}.values())
    s.finish(store, first_of_each)
    report(store, worker)

    def seconds_left():
        return [round(outlook(store, batch).seconds_left) for batch in batches]

    assert seconds_left() == [40, 220, 410]
    store.accounts.change("other", weight=2)
    assert seconds_left() == [60, 330, 410]
    store.queue.give_back(s.leases(claimed))
    store.batches.set_priority(mine.account, batches[0].id, 1)
    assert seconds_left() == [30, 330, 410]


def test_a_deadline_is_warned_of_when_the_estimate_or_a_hold_is_past_it(store, clock):
    key, worker = s.new_key(store), s.new_worker(store)
    s.submit(store, key, 1)
    s.drain(store, worker)
    report(store, worker)

    def warning(count, **schedule):
        batch = s.submit(store, key, ["p"] * count, schedule=Schedule(**schedule))
        said = outlook(store, batch).warning
        store.batches.cancel(key.account, batch.id)
        return said or ""

    assert (warning(50, window_s=60), warning(500)) == ("", "")
    assert "about 40 s after its deadline" in warning(100, window_s=60)
    assert "about 20 s after its deadline" in warning(50, window_s=60, not_before=clock.now + 30)
    store.catalogue.set_controls(s.MODEL, Controls(hours="22:00-06:00"))
    assert ("held until after" in warning(1, window_s=HOUR), warning(1, window_s=11 * HOUR)) == (True, "")
    store.catalogue.set_controls(s.MODEL, Controls(paused=True))
    assert "paused" in warning(1, window_s=HOUR)


def test_capacity_expects_yesterdays_peak_and_nothing_outside_the_hours():
    noon = at("2027-03-01T12:00Z")
    by_period = {period: 1 if 14 <= period * PERIOD_S / HOUR < 16 else 10 for period in range(96)}
    capacity = Capacity(noon, 0, by_period, Controls(hours="13:00-17:00").open_hours)
    assert [capacity.work_until(noon + hours * HOUR) / HOUR for hours in (1, 2, 4, 5, 25, 14 * 24)] == [
        0,
        10,
        12,
        22,
        22,
        14 * 22,
    ]
    assert capacity.time_of(11 * HOUR) == noon + 3 * HOUR
    assert not Capacity(noon, 0, {}, None).is_known


def test_a_batch_that_will_go_ahead_in_time_for_its_deadline_gets_no_warning(store, clock):
    key, worker = s.new_key(store), s.new_worker(store, lease_s=HOUR)
    s.submit(store, key, 1)
    s.drain(store, worker)
    report(store, worker)
    s.submit(store, key, ["p"] * 2000, schedule=Schedule(priority=5))
    small = s.submit(store, key, ["p"] * 100, schedule=Schedule(window_s=600))
    assert (outlook(store, small).warning, round(outlook(store, small).seconds_left)) == (None, 540)
    s.submit(store, key, ["p"] * 550, schedule=Schedule(window_s=590))
    assert "after its deadline" in outlook(store, small).warning


def test_a_batch_whose_priority_was_just_lowered_does_not_wait_for_itself(store, clock, monkeypatch):
    key, worker = s.new_key(store), s.new_worker(store)
    s.submit(store, key, 1)
    s.drain(store, worker)
    report(store, worker)
    batch = s.submit(store, key, ["p"] * 100)
    monkeypatch.setattr(outlook_module, "_REST_PER_READ", 1e9)
    before = outlook(store, batch).seconds_left
    store.batches.set_priority(key.account, batch.id, -1)
    assert outlook(store, batch).seconds_left == before


def test_a_budget_that_running_items_of_another_model_reserve_is_named(store, clock):
    (key, _), elsewhere = store.keys.create("acme", token_budget=1), s.new_worker(store, "other", model="n")
    store.ingest.submit(key, "n", s.prompts(1))
    assert store.queue.claim(elsewhere, 1)
    batch = s.submit(store, key, 1)
    assert store.queue.claim(s.new_worker(store), 1) == []
    clock.advance(11)
    assert "reserve the rest" in outlook(store, batch).hold.message
