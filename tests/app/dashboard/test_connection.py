"""A page never passes old figures off as current, and recovers when the server answers again."""

import re

from playwright.sync_api import expect

from tests.support.dashboard import last_toast, open_page, press, refresh


def test_a_frozen_gateway_gets_the_out_of_date_notice_until_it_answers(site, visit):
    site.tasks()
    page = visit()
    expect(page.get_by_text("Nothing needs you now")).to_be_visible()
    page.clock.install()
    frozen = []
    page.route("**/admin/overview*", lambda route: frozen.append(route))
    with page.expect_request("**/admin/overview*"):
        refresh(page)
    page.clock.run_for(6000)
    expect(page.locator("#trouble")).to_contain_text("This page is out of date")
    expect(page.locator(".stale")).to_contain_text("Nothing needs you now")
    page.unroute_all()
    refresh(page)
    expect(page.locator("#trouble")).to_be_hidden()
    expect(page.locator(".stale")).to_have_count(0)


def test_every_page_that_was_opened_while_the_server_was_down_loads_when_it_is_back(site, visit):
    batch, page = site.submit("a"), visit("webhooks")
    page.clock.install()
    shows = {
        "Overview": "Is work moving?",
        "Batches": batch[:8],
        "Workers": "No worker is up",
        "Models": "Save controls",
        "Webhooks": "No endpoints",
        "Keys": "Admin key",
        "Usage": "Export CSV",
        "Playground": "Nothing asked yet",
        "Admin log": "Logged in",
    }
    for name, text in shows.items():
        page.route("**/admin/**", lambda route: route.abort())
        open_page(page, name)
        expect(page.locator("#trouble")).to_contain_text("The server does not answer")
        page.unroute_all()
        page.clock.run_for(2100)
        expect(page.locator("main")).to_contain_text(text)
        expect(page.locator("#trouble")).to_be_hidden()


def test_a_change_whose_answer_was_lost_is_not_reported_as_done_or_as_failed(visit):
    page = visit()
    page.route(re.compile("/controls$"), lambda route: route.abort())
    press(page, "Pause")
    expect(last_toast(page)).to_have_text("The server did not answer, so this may or may not have been done.")
