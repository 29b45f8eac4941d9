"""The dashboard in headless Chromium, on the real service and model. Any console error fails a test."""

import re
import subprocess

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.dashboard import open_page, press
from tests.support.services import Reply, wait_for
from tests.support.serving import MODEL, Serve, environment

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Serve(tmp_path_factory.mktemp("serve"), "--slots", "2") as server:
        server.start()
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    with browser.new_context() as context:
        page, errors = context.new_page(), []
        page.on("console", lambda message: message.type in ("error", "warning") and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: request.url.startswith(server.url) or errors.append(request.url))
        page.goto(server.url)
        page.get_by_label("Admin key").fill(server.key)
        press(page, "Log in")
        expect(page.get_by_role("heading", name="Overview")).to_be_visible()
        yield page
        assert errors == []


def test_a_new_installation_reads_unknown_and_shows_a_command_that_works(page):
    """First, while the installation is new."""
    expect(page.get_by_role("row", name="First token")).to_have_text(re.compile("First token(unknown){3}"))
    expect(page.get_by_text("Nothing needs you now")).to_be_visible()
    for name in ("Batches", "Workers", "Models", "Webhooks", "Keys", "Usage", "Playground", "Admin log", "Overview"):
        open_page(page, name)
        expect(page.locator("h1")).to_be_visible()
        expect(page.locator("#trouble")).to_be_hidden()
        if name == "Models":
            expect(page.locator(".estimates")).to_have_text(re.compile(r"There is no estimate\D*$"))
    command = page.locator("pre").inner_text()
    assert b'"queued"' in subprocess.run(["sh", "-ec", command], env=environment(), capture_output=True).stdout
    expect(page.get_by_text("1 of 1")).to_be_visible()
    expect(page.get_by_text("Queue your first request")).to_be_hidden()


def test_a_batch_waits_while_paused_and_is_watched_to_its_end(page, server):
    press(page, "Pause")
    expect(page.get_by_text("Paused by an operator")).to_be_visible()
    page.wait_for_timeout(1000)  # for the worker's next heartbeat
    question = {"prompt": f"What is the capital of France? {MARKUP}", "temperature": 0, "max_tokens": 12}
    batch = server.submit([question | {"external_reference": MARKUP}] * 5 + [{"prompt": "fig " * 9000}])
    expect(page.get_by_text("0 of 6")).to_be_visible()
    press(page.locator("li.batch"), "Resume")
    page.get_by_role("link", name=batch[:8]).click()

    expect(page.get_by_text("6 of 6 · 1 failed")).to_be_visible()
    expect(page.get_by_role("row").nth(1)).to_contain_text(MARKUP)
    expect(page.get_by_role("row").nth(1)).to_contain_text("Paris")
    assert page.locator("main img").count() == 0
    with page.expect_download() as download:
        page.get_by_role("link", name="Download results").click()
    assert len(download.value.path().read_text().splitlines()) == 6
    press(page, "Retry 1 failed")
    expect(page.get_by_text("1 of 1 · 1 failed")).to_be_visible()

    open_page(page, "Batches")
    page.get_by_label("Search").fill(batch[:8])
    expect(page.locator("tbody tr")).to_have_count(1)


def test_a_key_is_made_shown_once_and_revoked(page, server):
    open_page(page, "Keys")
    press(page, "Create key")
    page.locator("dialog").get_by_label("Account").fill(MARKUP)
    page.get_by_label("Token budget").fill("5000")
    press(page, "Create")
    secret = page.locator("dialog pre").inner_text()
    press(page, "Close")

    def status():
        return httpx.get(
            f"{server.url}/v1/models", headers={"authorization": f"Bearer {secret}"}, trust_env=False
        ).status_code

    row = page.get_by_role("row").filter(has_text=MARKUP).first
    expect(row).to_contain_text("0 of 5,000")
    assert (status(), secret in page.content()) == (200, False)
    press(row, "Revoke")
    press(page.locator("dialog"), "Revoke")
    expect(row).to_contain_text("revoked")
    assert status() == 401
    open_page(page, "Admin log")
    expect(page.get_by_role("row").nth(1)).to_contain_text("Revoked the key")


def test_a_webhook_that_was_given_up_is_flagged_and_redelivered(page, server, receiver):
    receiver.respond = lambda post: Reply(410, body=MARKUP.encode()) if "succeeded" in post.event["type"] else Reply()
    server.submit([{"prompt": "Hi", "max_tokens": 1}], webhook_url=receiver.url)
    page.locator(".alert").filter(has_text="could not be delivered").get_by_role("link").click()
    row = page.get_by_role("row").filter(has_text="succeeded")
    press(row, "Attempts (1)")
    expect(page.locator("dialog")).to_contain_text(re.compile(f"HTTP 410.*{re.escape(MARKUP)}"))
    press(page, "Close")
    receiver.respond = lambda _: Reply()
    press(row, "Redeliver")
    press(page.locator("dialog"), "Redeliver")
    expect(row).to_contain_text("delivered")
    assert len(receiver.of_type("succeeded")) == 2


def test_controls_and_prices_are_saved_and_the_playground_streams_queues_and_costs(page, server):
    open_page(page, "Models")
    for label, value in {"Slack, %": "7", "Input, $": "100", "Cached input, $": "10", "Output, $": "200"}.items():
        page.get_by_label(re.compile(f"^{re.escape(label)}")).fill(value)
    press(page, "Save controls")
    press(page, "Save prices")
    wait_for(
        lambda: (
            [
                (each["controls"]["slack"], bool(each["prices"]))
                for each in server.request("GET", "/admin/models").json()
            ]
            == [(0.07, True)]
        )
    )

    open_page(page, "Playground")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Message").fill("What is the capital of France?")
    press(page, "Send")
    expect(page.locator(".message").nth(1)).to_contain_text(re.compile("Paris.*first token.*per token"))
    press(page, "Queue the same")
    expect(page.locator(".message").nth(2)).to_contain_text(re.compile("Paris.*queued.*32 cached"))

    open_page(page, "Usage")
    expect(page.locator(".stat").first).to_contain_text(re.compile(r"\$0\.0\d*[1-9]"))
    with page.expect_download() as download:
        page.get_by_role("link", name="Export CSV").click()
    assert f"admin,{MODEL},batch" in download.value.path().read_text()
    press(page, "Log out")
    expect(page.get_by_label("Admin key")).to_be_visible()


def test_a_token_target_is_set_and_cleared_beside_its_estimates(page, server):
    def snapshot():
        return server.request("GET", "/admin/overview").json()["replicas"][0]["snapshot"] or {}

    def target():
        return server.request("GET", f"/admin/models/{MODEL}/controls").json()["token_target_ms"]

    server.run({"prompt": "Hi", "max_tokens": 4, "ignore_eos": True}).raise_for_status()
    wait_for(lambda: snapshot().get("target_estimates"))
    open_page(page, "Models")
    expect(page.locator(".estimates")).to_contain_text(re.compile(r"Estimates, .*\d m?s \(slack alone\).*\d m?s\d"))
    for typed, stored in (("80.5", 80.5), ("", None)):
        page.get_by_label("Token target, ms").fill(typed)
        with page.expect_response(lambda response: response.request.method == "PATCH") as saved:
            press(page, "Save controls")
        saved.value.finished()
        expect(page.get_by_text("Saved: “Token target, ms” is").last).to_be_visible()
        assert target() == stored


def test_a_worker_shows_its_figures_and_drains(page, server):
    """Last, since it leaves the service without a worker."""
    open_page(page, "Workers")
    expect(page.locator(".stats")).to_contain_text(re.compile(r"GB of .* tokens.*Cache hit rate\d+%"))
    press(page, "Drain")
    expect(page.locator("dialog")).to_contain_text(f"This is the only worker of {MODEL}")
    press(page.locator("dialog"), "Drain")
    expect(page.get_by_text("No worker is up")).to_be_visible()
    assert server.process.poll() is None
