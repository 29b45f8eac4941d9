"""The first screen's five answers."""

import pytest

from slackwater.core.activity import Activity, Snapshot, Timing
from slackwater.store import Store, tables
from slackwater.workers.gate import policy
from slackwater.workers.gate.policy import Reading
from tests.store import support as s
from tests.support.scripted import ScriptedProbe
from tests.support.services import Reply, wait_for

pytestmark = pytest.mark.usefixtures("quick_reports")


def test_each_replica_has_a_sentence_that_says_why_work_moves_or_does_not(site, monkeypatch):
    monkeypatch.setattr(policy, "CLOSE_AFTER_S", 0)
    backend = site.worker(probe=(probe := ScriptedProbe()))

    def says(sentence):
        wait_for(lambda: site.get("overview")["replicas"][0]["sentence"].startswith(sentence))

    says("Idle: the queue is empty")
    site.submit("!block", "!block")
    says("Running 2 queued items")
    probe.reading = Reading(0.8, 0.8)
    says("Holding: another process uses 80% of the CPU")
    site.admin.patch("/admin/models/m/controls", json={"paused": True})
    says("Paused by an operator")
    backend.stuck = True
    says("Stalled")


def test_alerts_name_silent_workers_missing_processes_failing_webhooks_and_low_disk(start, receiver):
    site = start(min_free_mb=2**30, webhook_allow=("127.0.0.1",))

    def concerns():
        return " ".join(concern["message"] for concern in site.get("overview")["concerns"])

    s.expire(site.store, s.new_worker(site.store, "lost"))
    site.store.endpoints.create(site.key, receiver.url)
    s.submit(site.store, site.key, 3)
    for part in (
        "lost has gone silent",
        "No worker serves m, which has 3 items",
        "No tasks process",
        "submits are refused",
    ):
        assert part in concerns()
    receiver.respond = lambda _: Reply(500)
    site.tasks()
    wait_for(lambda: "1 webhook failed" in concerns() and "No tasks process" not in concerns())


def test_sync_latency_is_told_apart_by_whether_queued_work_ran(site_on_each_database, monkeypatch):
    monkeypatch.setattr(policy, "CLOSE_AFTER_S", 0)
    monkeypatch.setattr(policy, "OPEN_AFTER_S", 0)
    site = site_on_each_database
    backend = site.worker(probe=(probe := ScriptedProbe()))
    probe.reading = Reading(0.9, 0.9)
    wait_for(lambda: backend.controls.paused)
    site.run({"prompt": "slowed by another program"})
    probe.reading = Reading(0.0, 0.0)
    wait_for(lambda: not backend.controls.paused)
    site.run({"prompt": "a"})
    site.submit("!block")
    wait_for(lambda: backend.active)
    for _ in range(2):
        site.run({"prompt": "a b"})

    def counts():
        return [
            [(row[side] or {}).get("requests") for side in ("alone", "beside_queue")]
            for row in site.get("history")["latency"]
        ]

    wait_for(lambda: counts() == [[1, 2], [None, 2]])


def test_percentiles_are_within_a_percent_and_a_p99_needs_enough_requests(store):
    timings = [Timing(False, ms / 1000, 0.02 if ms < 50 else None) for ms in range(1, 1001)]
    for part in (timings[::2], timings[1::2]):
        store.history.record(s.new_worker(store), "device", Snapshot("GPU 0"), Activity(), part)
    timed = store.history.latency(0)
    first, later = timed["m", "first_token", False], timed["m", "per_token", False]
    assert (first.requests, first.p50_ms, first.p99_ms) == pytest.approx((1000, 500, 990), rel=0.01)
    assert (later.requests, later.p99_ms) == (49, None)


def test_device_time_adds_up_over_models_outlasts_restarts_and_is_unknown_where_unmeasured(site_on_each_database):
    site = site_on_each_database
    assert [site.get("history")[name] for name in ("whole", "queued_tokens", "points")] == [None, None, []]
    with Store(site.settings.store_url) as earlier:
        for name, sync_s, queued_s in (("a", 2, 1), ("b", 0, 4)):
            done = Activity(10, sync_s, queued_s, probed_s=10, others_s=1, utilized_s=9, items=3, queued_tokens=50)
            earlier.history.record(s.new_worker(earlier, name), "GPU-1", Snapshot("GPU 0"), done, [])
        earlier.history.record(s.new_worker(earlier, "c"), "GPU-2", Snapshot("GPU 1"), Activity(10, 5), [])
        with earlier.database.write() as connection:
            connection.execute(tables.activity.update().values(at=int(earlier.history.now()) - 23 * 3600))

    past = site.get("history", minutes=1440)
    shares = [past["whole"][name] for name in ("sync", "queued", "others", "idle", "utilization")]
    assert (shares, past["items"], len(past["points"])) == (pytest.approx([0.2, 0.5, 0.2, 0.1, 0.9]), 6, 1)
    blind = site.get("history", minutes=1440, device="GPU-2")["whole"]
    assert [blind[name] for name in ("sync", "others", "idle", "utilization")] == [0.5, None, None, None]
    assert site.get("history", minutes=60)["points"] == []

    site.store.history.delete_old()
    assert s.count(site.store, tables.activity) == 3
    with site.store.database.write() as connection:
        connection.execute(tables.activity.update().values(at=0))
    site.store.history.delete_old()
    assert s.count(site.store, tables.activity) == 0


def test_load_that_the_gate_counts_as_ours_is_not_idle_time(site):
    done = Activity(10, 0, 6.9, probed_s=10, others_s=0, utilized_s=10)
    site.store.history.record(s.new_worker(site.store), "host", Snapshot("the CPU"), done, [])
    whole = site.get("history")["whole"]
    assert [whole[name] for name in ("queued", "others", "idle", "utilization")] == pytest.approx([0.69, 0.31, 0, 1])


def test_a_running_batch_has_an_estimate_and_a_paused_one_has_its_hold_instead(site):
    batch = site.submit(*["a"] * 900)
    assert site.get(f"batches/{batch}")["seconds_left"] is None
    site.worker(slots=1, token_s=0.1)
    assert wait_for(lambda: site.get(f"batches/{batch}")["seconds_left"]) > 0
    site.admin.patch("/admin/models/m/controls", json={"paused": True})
    overview = site.get("overview")
    (shown,) = overview["batches"]
    assert (shown["seconds_left"], shown["hold"]["cause"]) == (None, "paused")
    assert overview["queues"][0]["hold"]["cause"] == overview["concerns"][0]["hold"]["cause"] == "paused"
