"""A model's forms send what was edited, and speak in their own labels and units."""

from playwright.sync_api import expect

from tests.support.dashboard import field, last_toast, press, refresh, sent_by

CONTROLS, PRICES = "/admin/models/m/controls", "/admin/models/m/prices"


def test_a_typed_value_is_sent_even_if_it_was_shown_already_and_the_other_fields_follow_the_server(site, visit):
    page = visit("models")
    field(page, "Slack").fill("5")
    site.admin.patch(CONTROLS, json={"slack": 0.2, "min_share": 0.07}).raise_for_status()
    refresh(page)
    expect(field(page, "Least share")).to_have_value("7")
    expect(field(page, "Slack")).to_be_focused()
    assert sent_by(page, "Save controls") == {"slack": 0.05}
    expect(last_toast(page)).to_have_text("Saved: “Slack, %” is 5.")
    assert [site.get("models")[0]["controls"][name] for name in ("slack", "min_share")] == [0.05, 0.07]
    press(page, "Save controls")
    expect(last_toast(page)).to_have_text("Nothing was edited, so nothing was saved.")


def test_one_price_is_changed_without_the_others_and_all_are_removed_together(site, visit):
    page = visit("models")
    field(page, "Input, $").fill("1")
    press(page, "Save prices")
    expect(page.locator(".error:visible")).to_have_text("“Cached input, $” is empty; enter a number from 0 to 10,000.")
    site.admin.put(PRICES, json={"input": 5, "cached_input": 2, "output": 3, "queued_discount": 0.1})
    assert sent_by(page, "Save prices") == {"input": 1}
    assert site.get("models")[0]["prices"] == {"input": 1, "cached_input": 2, "output": 3, "queued_discount": 0.1}
    expect(field(page, "Output, $")).to_have_value("3")
    for label in ("Input, $", "Cached input, $", "Output, $"):
        field(page, label).clear()
    sent_by(page, "Save prices")
    assert site.get("models")[0]["prices"] is None


def test_errors_use_the_labels_and_units_of_the_form(site, visit):
    site.admin.put(PRICES, json={"input": 1, "cached_input": 1, "output": 1})
    page = visit("models")
    for label, typed, error in (
        ("Least share", "150", "“Least share, %” must be a number from 0 to 100, but it is 150."),
        ("Slack", "", "“Slack, %” must be a number from 0 to 10,000, but it is empty."),
        ("Gate opens", "45.5", "“Gate opens below, %” (45.5) must not be above “Gate closes above, %” (30); change"),
        ("Cap on", "0", "“Cap on queued items” must be a whole number from 1 to 2,147,483,647, or empty for no cap"),
        ("Hours", "at night", "“Hours” must be days and times"),
        ("Queued discount", "101", "“Queued discount, %” must be a number from 0 to 100, but it is 101."),
    ):
        before = field(page, label).input_value()
        field(page, label).fill(typed)
        form = page.locator("form").filter(has=field(page, label))
        form.get_by_role("button").click()
        expect(form.locator(".error")).to_contain_text(error)
        expect(field(page, label)).to_be_focused()
        field(page, label).fill(before)
