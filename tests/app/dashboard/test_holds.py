"""Held work shows its cause wherever it appears, has no estimate, and is one click from its remedy."""

import re

import pytest
from playwright.sync_api import expect

from slackwater.core.requests import Tier
from slackwater.core.results import Usage
from slackwater.core.schedule import Schedule
from slackwater.store.types import UsageRecord
from slackwater.workers.gate import policy
from slackwater.workers.gate.policy import Reading
from tests.store import support as s
from tests.support.dashboard import field, last_toast, open_page, press, refresh, sent_by
from tests.support.scripted import ScriptedProbe
from tests.support.services import wait_for

pytestmark = pytest.mark.usefixtures("quick_reports")


def held(site, batch, cause):
    wait_for(lambda: (site.get(f"batches/{batch}")["hold"] or {}).get("cause") == cause)
    return site.get(f"batches/{batch}")["hold"]


def follow(within, name):
    within.get_by_role("link", name=name, exact=True).first.click()


def test_a_closed_gate_shows_on_every_page_and_one_click_lifts_it(site, visit, monkeypatch):
    monkeypatch.setattr(policy, "CLOSE_AFTER_S", 0)
    site.tasks()
    backend = site.worker(probe=(probe := ScriptedProbe()))
    probe.reading = Reading(0.9, 0.9)
    wait_for(lambda: backend.controls.paused)
    batch = site.submit("a", "b")
    message = held(site, batch, "gate_closed")["message"]
    site.run({"prompt": "slowed by the other program"})

    page = visit()
    expect(page.locator(".attention")).to_contain_text(re.compile(rf"2 items for m are held\. {message}Held for \d+ s"))
    expect(page.locator("li.batch")).to_contain_text(re.compile(f"gate closed.*no estimate while held.*{message}"))
    expect(page.locator(".queue .foot")).to_contain_text(
        "needs 10 more with the queue idle, and 10 more with the queue running. The gate is closed now."
    )
    expect(page.locator(".legend")).to_contain_text("Live")
    assert page.locator("main :is(.working, .active, .bar .queued)").count() == 0

    follow(page.locator(".attention"), "Gate settings")
    expect(field(page, "Gate closes above")).to_be_focused()
    expect(page.locator("main .card > header")).to_contain_text(message)
    open_page(page, "Batches")
    expect(page.locator("tbody tr")).to_contain_text(re.compile(f"gate closed.*{message}.*no estimate while held"))
    follow(page, batch[:8])
    expect(page.locator("h1")).to_contain_text("gate closed")
    assert sent_by(page, "Switch the gate off") == {"gate_close": 1}
    site.finished(batch)
    refresh(page)
    expect(page.locator("h1")).to_contain_text("succeeded")
    expect(page.locator(".attention")).to_have_count(0)


def test_a_started_batch_reads_paused_or_without_a_worker_and_not_running(site, visit):
    worker, batch = s.new_worker(site.store), s.submit(site.store, site.key, 3).id
    s.finish(site.store, site.store.queue.claim(worker, 2)[:1])
    site.admin.patch("/admin/models/m/controls", json={"paused": True})
    page = visit(f"batches/{batch}")
    expect(page.locator("main .badge")).to_have_text(["paused", "succeeded", "claimed", "waiting"])
    expect(page.locator(".stats")).to_contain_text("no estimate while held")
    s.expire(site.store, worker)
    press(page, "Resume")
    expect(last_toast(page)).to_have_text("Queued work for m is no longer paused.")
    expect(page.locator("h1")).to_contain_text("no worker")
    follow(page.locator(".attention"), "Workers")
    expect(page.locator("main")).to_contain_text("Silent")


def test_hours_hold_a_batch_until_they_are_cleared(site, visit):
    site.worker()
    tomorrow_but_one = ("Sat", "Sun", "Mon", "Tue", "Wed", "Thu", "Fri")[int(site.store.history.now() // 86400) % 7]
    page = visit("models")
    field(page, "Hours").fill(hours := f"{tomorrow_but_one} 12:00-13:00")
    field(page, "Time zone").fill("europe/paris")
    press(page, "Save controls")
    expect(last_toast(page)).to_have_text(f"Saved: “Hours” is “{hours}”; “Time zone” is “Europe/Paris”.")
    wait_for(lambda: site.get("overview")["replicas"][0]["sentence"].startswith("Holding: outside"))
    batch = site.submit("!block")
    open_page(page, "Overview")
    expect(page.locator(".attention")).to_contain_text(re.compile(rf"{hours} \(Europe/Paris\)\.Held for .*, until "))
    follow(page.locator(".attention"), "Change the hours")
    expect(field(page, "Hours")).to_be_focused()
    field(page, "Hours").clear()
    assert sent_by(page, "Save controls") == {"hours": None}
    wait_for(lambda: site.get(f"batches/{batch}")["hold"] is None)


def test_a_spent_budget_leads_to_the_form_that_raises_it(site, visit):
    batch = site.submit("a")
    site.store.usage.add([UsageRecord(site.key, "m", Tier.SYNC, Usage(1000, 0, 250), nanodollars=8 * 10**9)])
    site.admin.patch("/admin/accounts/alice", json={"monthly_budget": 10}).raise_for_status()
    page = visit()
    warning = page.locator(".alert").filter(has_text="alice has spent 80% of its monthly budget of $10.00.")
    follow(warning, "View")
    field(page, "Monthly budget").fill("8")
    assert sent_by(page, "Save") == {"monthly_budget": 8}
    open_page(page, "Overview")
    expect(page.locator(".attention")).to_contain_text("alice has spent all of its monthly budget of $8.00.")
    expect(page.locator(".attention")).to_contain_text("1 item for m is held by a spent budget.")

    site.admin.patch(f"/admin/keys/{site.key.id}", json={"token_budget": 1250}).raise_for_status()
    for label, value in (("Token budget", "5000"), ("Monthly budget", "20")):
        page.goto(f"{site.url}/dashboard#/batches/{batch}")
        expect(page.locator("h1")).to_contain_text("over budget")
        follow(page, "Raise the budget")
        field(page, label).fill(value)
        sent_by(page, "Save")
    held(site, batch, "no_worker")
    expect(page.locator("main")).to_contain_text(re.compile(r"1,250 of 5,000.*\$8\.00 of \$20\.00"))


def test_a_batch_that_is_behind_gets_a_higher_priority_and_one_that_is_not_due_says_when(site, visit):
    worker = s.new_worker(site.store)
    s.submit(site.store, site.key, 5, schedule=Schedule(priority=3))
    behind = site.submit("a")
    later = s.submit(site.store, site.key, 1, schedule=Schedule(not_before=4_000_000_000, window_s=600)).id
    site.store.queue.claim(worker, 1)
    page = visit("batches")
    expect(page.get_by_role("row").filter(has_text=later[:8])).to_contain_text(
        re.compile("not yet due.*until Oct 2, 2096.*may miss its deadline")
    )
    row = page.get_by_role("row").filter(has_text=behind[:8])
    expect(row).to_contain_text("behind other work")
    press(row, "Change priority")
    field(page, "Priority").fill("9")
    press(page, "Save")
    expect(last_toast(page)).to_have_text("Saved: “Priority” is 9.")
    expect(row).to_contain_text("priority 9")
    assert [item.request_id for item in site.store.queue.claim(worker, 1)] == [behind]
    assert site.get("actions")[0]["action"] == f"Changed the batch {behind}: priority from 0 to 9"


def test_draining_the_only_worker_warns_plainly(site, visit):
    s.new_worker(site.store, "first"), s.new_worker(site.store, "second")
    page = visit("workers")
    for name, warns in (("first", False), ("second", True)):
        press(page.locator("section").filter(has_text=name), "Drain")
        assert ("This is the only worker of m." in page.locator("dialog").inner_text()) == warns
        press(page.locator("dialog"), "Drain")
        expect(page.locator("section").filter(has_text=name)).to_contain_text("Draining")
