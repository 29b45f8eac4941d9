"""The Models page shows whether an on-demand model is loaded, and adds and removes models."""

import pytest
from playwright.sync_api import expect

from tests.support.dashboard import field, last_toast, press, refresh
from tests.support.on_demand import ScriptedHost
from tests.support.services import wait_for


@pytest.fixture
def host(site):
    with ScriptedHost(site, "weekly").running() as running:
        yield running


def card(page, name):
    return page.locator("section.card").filter(has=page.get_by_role("heading", name=name, exact=True))


def add(page, name):
    field(page.get_by_role("dialog"), "Model").fill(name)
    press(page.get_by_role("dialog"), "Add")


def test_a_model_shows_each_state_and_finishes_its_batch_after_it_is_removed(site, host, visit):
    site.worker()
    page = visit("models")
    weekly = card(page, "weekly")
    expect(weekly).to_contain_text("On demand: not loaded")
    expect(card(page, "m").get_by_role("button", name="Remove")).to_have_count(0)

    host.may_load.clear()
    batch = site.run({"requests": [{"prompt": "!block"}]}, "?queueRequest=true", "weekly").json()["result"][
        "request_id"
    ]
    wait_for(lambda: site.get("models/states")[1]["state"] == "loading")
    refresh(page)
    expect(weekly).to_contain_text("weekly is loading.")
    assert not any(alert["urgent"] for alert in site.get("overview")["concerns"] if alert["model"] == "weekly")
    host.may_load.set()
    wait_for(lambda: site.get("models/states")[1]["state"] == "loaded")
    refresh(page)
    expect(weekly).to_contain_text("On demand: loaded")

    press(weekly, "Remove")
    press(page.get_by_role("dialog"), "Remove")
    expect(last_toast(page)).to_have_text("Removed weekly. Its batches, with 1 unfinished item, still run.")
    expect(weekly).to_contain_text("Removed: it takes no new requests")
    host.backend("weekly").release()
    assert site.finished(batch)["responses"][0]["success"]
    refresh(page)
    expect(weekly).to_have_count(0)


def test_a_model_that_cannot_run_is_refused_in_the_dialog_and_another_is_added(site, host, visit):
    page = visit("models")
    press(page, "Add model")
    add(page, "missing")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_have_text("The model missing is not a folder.")
    add(page, "org/<b>new</b>")
    expect(last_toast(page)).to_have_text("Added org/<b>new</b>.")
    expect(card(page, "org/<b>new</b>")).to_contain_text("On demand: not loaded")

    host.may_download.clear()
    site.admin.post("/admin/models?wait_s=0", json={"name": "missing-later"}).raise_for_status()
    refresh(page)
    expect(card(page, "missing-later")).to_contain_text("being downloaded")
    host.may_download.set()
    wait_for(lambda: any(each["error"] for each in site.get("models/states")))
    refresh(page)
    expect(card(page, "missing-later")).to_contain_text("is not a folder")
