"""Drives the dashboard with Playwright."""

import re
from contextlib import contextmanager

from playwright.sync_api import expect

expect.set_options(timeout=90_000)


@contextmanager
def logged_in(browser, site, path):
    """An error in a script, or a breach of the page's policy, fails the test."""
    with browser.new_context(locale="en-US", timezone_id="UTC") as context:
        context.request.post(f"{site.url}/admin/session", headers={"authorization": f"Bearer {site.admin_key}"})
        page, errors = context.new_page(), []

        def note(message):
            if message.type == "error" and not message.text.startswith("Failed to load resource"):
                errors.append(message.text)

        page.on("console", note)
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"{site.url}/dashboard#/{path}")
        expect(page.locator("main")).to_have_attribute("aria-busy", "false")
        yield page
        assert errors == []


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def open_page(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()
    expect(page).to_have_title(f"{name} · Slackwater")
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")


def refresh(page):
    """Makes the page read its data now, and not at its next turn."""
    page.evaluate("dispatchEvent(new Event('refresh'))")


def field(within, label):
    """A field's accessible name is its label, followed by its hint."""
    return within.get_by_label(re.compile(f"^{re.escape(label)}"))


def last_toast(page):
    return page.locator(".toast").last


def sent_by(page, button, within=None):
    """Presses the button, and returns the body of the change that it sends."""
    with page.expect_response(lambda response: response.request.method != "GET") as answered:
        press(within or page, button)
    return answered.value.request.post_data_json
