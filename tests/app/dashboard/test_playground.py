import re

from playwright.sync_api import expect

from slackwater.core.models import Capabilities, ModelInfo
from tests.support.dashboard import press
from tests.support.services import wait_for


def say(page, text, button="Send"):
    page.get_by_label("Message").fill(text)
    press(page, button)
    return page.locator("div.message").last


def test_a_refused_turn_is_left_out_of_the_next_and_only_models_that_generate_are_offered(site, visit):
    site.store.catalogue.register(ModelInfo("an-embedder", 512, Capabilities("embed")))
    backend = site.worker(context_length=20)
    page = visit("playground")
    expect(page.locator("option")).to_have_text(["m"])
    expect(say(page, "one")).to_contain_text("in all")
    expect(say(page, "fig " * 30).locator(".bad")).to_be_visible()
    expect(say(page, "two")).to_contain_text(re.compile("^twolive.*in all"))
    assert [message["content"] for message in backend.seen[-1][0].messages] == ["one", "one", "two"]


def test_a_double_click_does_not_stop_the_answer_and_the_chat_outlasts_a_visit_to_its_batch(site, visit):
    backend = site.worker()
    page = visit("playground")
    page.get_by_label("Message").fill("wait !block")
    page.get_by_role("button", name="Send").dblclick(delay=50)
    answers = page.locator("div.message")
    expect(answers).to_have_text([re.compile("^wait")])
    backend.release()
    expect(answers.locator("p")).to_have_text(["wait !block"])

    site.admin.patch("/admin/models/m/controls", json={"paused": True})
    wait_for(lambda: backend.controls.paused)
    press(page, "Queue the same")
    expect(answers.last).to_contain_text("An operator has paused")
    answers.last.get_by_role("link").click()
    press(page, "Resume")
    page.go_back()
    expect(answers.locator("p")).to_have_text(["wait !block"] * 2)
