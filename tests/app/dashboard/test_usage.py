from playwright.sync_api import expect

from slackwater.core.requests import Tier
from slackwater.core.results import Usage
from slackwater.store.types import UsageRecord
from tests.support.dashboard import press


def test_nothing_is_exported_for_invalid_dates_and_a_file_names_its_period(visit):
    page = visit("usage?from=2020-01-01&to=2020-01-31")
    export = page.get_by_role("link", name="Export CSV")
    with page.expect_download() as download:
        export.click()
    assert download.value.suggested_filename == "slackwater-usage-2020-01-01-to-2020-01-31.csv"
    page.get_by_label("From").fill("2020-02-01")
    expect(page.locator("main [role=alert]")).to_have_text("“From” is after “To”. Change one of them.")
    expect(export).to_have_count(0)
    page.get_by_label("To", exact=True).press("Backspace")
    expect(page.locator("main [role=alert]")).to_contain_text("“To” is not a whole date")


def test_every_line_of_a_long_report_can_be_reached(site, visit):
    site.store.usage.add(UsageRecord(site.key, f"m{number:03}", Tier.SYNC, Usage(1250)) for number in range(101))
    page = visit("usage")
    expect(page.locator(".stats")).to_contain_text("126,250")
    press(page, "Next page")
    expect(page.locator("tbody tr")).to_have_text(["alicem100live11,25000unknown"])
    press(page, "Previous page")
    expect(page.locator("tbody tr")).to_have_count(100)
