"""Accounts, keys and webhook endpoints, and what the admin log says of them."""

import re

from playwright.sync_api import expect

from slackwater.core.events import BATCH_EVENTS
from tests.support.dashboard import field, last_toast, open_page, press, sent_by


def test_a_form_keeps_what_was_changed_elsewhere_and_the_log_names_only_the_change(site, visit):
    page = visit("keys")
    press(page, "Edit")
    field(page, "Name").fill("clé 🔑")
    field(page, "Expires").fill("2099-01-02T03:04")
    site.admin.patch(f"/admin/keys/{site.key.id}", json={"token_budget": 1250, "models": ["m"], "tier": "flex"})
    assert sent_by(page, "Save") == {"name": "clé 🔑", "expires_at": 4071006240}
    row = page.get_by_role("row").filter(has_text="clé 🔑")
    expect(row).to_contain_text(re.compile("always flexm0 of 1,250"))

    press(page, "Edit")
    page.get_by_label("Run every request as flex").uncheck()
    field(page, "Requests per minute").fill("0")
    press(page, "Save")
    expect(page.locator("dialog .error")).to_contain_text("“Requests per minute” must be a whole number from 1")
    field(page, "Requests per minute").fill("1250")
    assert sent_by(page, "Save") == {"requests_per_minute": 1250, "tier": None}
    expect(row).to_contain_text("1,250 requests/min")

    open_page(page, "Admin log")
    expect(page.get_by_role("row").nth(2)).to_contain_text(
        f"Changed the key {site.key.id} of alice: name from “” to “clé 🔑”; "
        "expires_at from none to 2099-01-02 03:04:00 UTC"
    )


def test_a_double_click_makes_one_key_and_leaves_its_secret_on_the_screen(site, visit):
    page = visit()
    page.get_by_role("button", name="Fill in a new key").dblclick(delay=100)
    expect(page.locator("pre")).not_to_contain_text("SLACKWATER_ADMIN_KEY")
    open_page(page, "Keys")
    page.get_by_role("button", name="Create key").dblclick()
    field(page.locator("dialog"), "Account").fill("bob")
    page.get_by_role("button", name="Create", exact=True).dblclick(delay=100)
    expect(page.locator("dialog")).to_have_text([re.compile("The new key")])
    assert [key["account"] for key in site.get("keys") if not key["admin"]] == ["admin", "alice", "bob"]


def test_long_names_leave_every_button_in_view(site, visit):
    _, key = site.new_key("A" * 100, name="W" * 100, token_budget=10**15, tokens_per_minute=10**9)
    endpoint = {"account": "A" * 100, "name": "W" * 256, "url": f"http://127.0.0.1:1/{'w' * 300}"}
    made = site.admin.post("/admin/webhooks/endpoints", json=endpoint | {"event_types": BATCH_EVENTS}).json()
    site.store.delivery_log.send_test(made["id"])
    page = visit("keys")
    for name, shows in (("Webhooks", made["id"]), ("Keys", key)):
        open_page(page, name)
        expect(page.locator("main")).to_contain_text(shows)
        for width in (1280, 900, 375):
            page.set_viewport_size({"width": width, "height": 720})
            edges = page.locator("main button").evaluate_all("all => all.map(b => b.getBoundingClientRect().right)")
            assert max(edges) <= width, (name, width)


def test_a_weight_is_saved_alone(site, visit):
    page = visit("keys")
    press(page.get_by_role("row").filter(has_text="alice"), "Edit account")
    field(page, "Weight").fill("2.5")
    assert sent_by(page, "Save") == {"weight": 2.5}
    expect(last_toast(page)).to_have_text("Saved: “Weight” is 2.5.")


def test_an_endpoint_subscribes_to_budget_events(site, visit):
    page = visit("webhooks")
    press(page, "Add endpoint")
    field(page, "Name").fill("finance")
    field(page, "URL").fill("ftp://127.0.0.1/hook")
    for label in ("queued", "succeeded", "failed"):
        page.get_by_label(label).uncheck()
    press(page, "Add")
    expect(page.locator("dialog .error")).to_have_text("“Events” must be one or more of those listed.")
    page.get_by_label("budget warning").check()
    press(page, "Add")
    expect(page.locator("dialog .error")).to_have_text("“URL” must start with http:// or https://.")
    field(page, "URL").fill("http://127.0.0.1:1/hook")
    sent_by(page, "Add")
    assert [each["event_types"] for each in site.get("webhooks/endpoints")] == [["slackwater.budget.warning"]]
