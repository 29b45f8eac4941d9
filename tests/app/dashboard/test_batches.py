"""The list of batches, and one batch's page."""

import re

from playwright.sync_api import expect

from slackwater.core.errors import Failure, Kind
from slackwater.core.schedule import Schedule
from slackwater.store import tables
from slackwater.store.types import NewItem
from tests.store import support as s
from tests.support.dashboard import last_toast, press, refresh
from tests.support.services import wait_for

INVALID = NewItem(Failure(Kind.INVALID_REQUEST, "`messages` is missing."))


def downloaded(page, link):
    with page.expect_download() as download:
        page.get_by_role("link", name=link).click()
    return download.value.suggested_filename, len(download.value.path().read_text().splitlines())


def test_pages_go_back_by_the_button_and_by_the_browser_and_outlast_a_reload(site, visit):
    newest_first = [s.submit(site.store, site.key, 1).id[:8] for _ in range(51)][::-1]
    page = visit("batches")

    def is_on(number):
        expect(page.locator(".pager span")).to_have_text(f"Page {number}")
        expect(page.locator("tbody a.id")).to_have_text(newest_first[25 * (number - 1) : 25 * number])

    for button, number in (("Next page", 2), ("Next page", 3), ("Previous page", 2), ("Next page", 3)):
        press(page, button)
        is_on(number)
    page.reload()
    is_on(3)
    page.go_back()
    is_on(2)
    site.admin.delete(f"/admin/batches/{site.get('batches', q=newest_first.pop(24))[0]['id']}")
    refresh(page)
    is_on(1)


def test_the_other_lists_are_paged_back_too(site, visit):
    batch = s.submit(site.store, site.key, 26).id
    endpoint = site.store.endpoints.create(site.key, "http://127.0.0.1:1/hook")
    for number in range(51):
        site.store.audit.record("a test", f"Action {number}")
        site.store.delivery_log.send_test(endpoint.id)
    page = visit()
    for path in (f"batches/{batch}", "webhooks", "actions"):
        page.goto(f"{site.url}/dashboard#/{path}")
        expect(page.locator("main")).to_have_attribute("aria-busy", "false")
        rows = page.locator(".card:has(.pager) tbody tr")
        first = rows.first.get_attribute("data-key")
        press(page, "Next page")
        expect(rows.first).not_to_have_attribute("data-key", first)
        press(page, "Previous page")
        expect(rows.first).to_have_attribute("data-key", first)


def test_the_focus_stays_with_its_row_when_another_arrives(site, visit):
    batch, page = site.submit("a"), visit("batches")
    page.get_by_role("link", name=batch[:8]).focus()
    site.submit("b")
    refresh(page)
    expect(page.locator("tbody tr")).to_have_count(2)
    expect(page.locator(":focus")).to_have_text(batch[:8])


def test_a_refused_file_is_found_by_its_openai_id_and_an_expired_batch_is_not_called_cancelled(site, visit):
    client = site.openai()
    file = client.files.create(file=b"not JSON\n", purpose="batch")
    refused = client.batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h").id
    expired = s.submit(site.store, site.key, 2, schedule=Schedule(window_s=600)).id
    with site.store.database.write() as connection:
        connection.execute(tables.batches.update().where(tables.batches.c.public_id == expired).values(deadline=1))
    site.tasks()
    wait_for(lambda: not site.get("batches", status="open"))
    page = visit("batches")
    page.get_by_label("Search").fill(refused)
    expect(page.locator("tbody tr")).to_have_text([re.compile(r"refused.*Its file was refused\. Line 1: ")])
    assert "0 of 0" not in page.locator("tbody").inner_text()

    page.get_by_label("Search").clear()
    page.get_by_label("Status").select_option("Expired")
    page.get_by_role("link", name=expired[:8]).click()
    expect(page.locator("main .badge")).to_have_text(["expired"] * 3)
    expect(page.locator(".progress")).to_have_text("0 of 2 · 2 expired")


def test_an_item_opens_from_its_row_and_gains_its_output_and_a_download_says_if_it_is_partial(site, visit):
    backend = site.worker(reply=lambda prompt: f"{prompt} answered")
    batch = site.submit("quick", "!block")
    wait_for(lambda: site.get(f"batches/{batch}")["progress"]["succeeded"])
    page = visit(f"batches/{batch}")
    assert downloaded(page, "Download the 1 result so far") == (f"{batch}-partial.jsonl", 1)
    page.get_by_text("!block").click()
    expect(page.locator("dialog")).to_contain_text("It has no result yet")
    backend.release()
    expect(page.locator("dialog")).to_contain_text("Output!block answered")
    press(page, "Close")
    assert downloaded(page, "Download results") == (f"{batch}.jsonl", 2)


def test_a_cancel_that_comes_too_late_says_so(site, visit):
    batch = s.submit(site.store, site.key, 1).id
    page = visit(f"batches/{batch}")
    press(page, "Cancel batch")
    s.drain(site.store, s.new_worker(site.store))
    press(page.locator("dialog"), "Cancel batch")
    expect(last_toast(page)).to_have_text(f"Did not cancel the batch {batch[:8]}: it had already succeeded.")


def test_a_retry_names_what_it_left_out_and_links_both_ways(site, visit):
    first = site.store.ingest.submit(site.key, "m", [*s.prompts(1), INVALID]).id
    site.store.batches.cancel(site.key.account, first)
    page = visit(f"batches/{first}")
    press(page, "Retry 2 unanswered")
    expect(last_toast(page)).to_have_text(re.compile(r"Queued 1 item of the batch .* Item 1 cannot be retried"))
    second = site.get(f"batches/{first}")["retried_as"]
    expect(page.locator("h1")).to_contain_text(second[:8])
    page.locator(".stat").filter(has_text="Retry of").get_by_role("link").click()
    expect(page.locator("h1")).to_contain_text(first[:8])
    expect(page.get_by_role("button", name="Retry")).to_have_count(0)
    page.get_by_role("link", name="Go to its retry").click()
    expect(page.locator("h1")).to_contain_text(second[:8])
    site.admin.delete(f"/admin/batches/{second}")
    refresh(page)
    expect(page.locator("main")).to_contain_text("No batch has this id")
