"""How the gateway routes among prefill and decode replicas, and what it shows of them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import msgspec
import pytest
from playwright.sync_api import expect

from slackwater.cli.commands import operate, status
from slackwater.core.activity import Transfers
from slackwater.core.requests import GenerateRequest, Tier
from slackwater.protocol.internal import Call, decode_call, encode_call
from tests.app.test_metrics import scrape
from tests.support.browser import chromium
from tests.support.images import image_file, image_part
from tests.support.scripted import ScriptedBackend, worker_thread
from tests.support.services import wait_for


class RoleBackend(ScriptedBackend):
    """Records the prefill replica that each call names."""

    exporter = None

    def __init__(self, **status):
        super().__init__(vision=True)
        self._status, self.named = status, []

    def status(self):
        return replace(super().status(), **self._status)

    def generate(self, request, tier, account, *, alone=False, prefill=None):
        self.named.append(prefill and prefill.url)
        return super().generate(request, tier, account, alone=alone)


def replica(site, name, stack=None, **status):
    backend = RoleBackend(**status)
    settings = replace(site.settings, data_dir=site.settings.data_dir / name, drain_s=0.1)
    (stack or site.stack).enter_context(worker_thread(settings, site.store, backend))
    backend.url = next(each.url for each in site.store.workers.live() if each.name.endswith(name))
    return backend


def test_live_requests_go_to_the_decoder_and_to_the_prefill_replica_only_without_one(site_on_each_database):
    site = site_on_each_database
    prefill = replica(site, "prefill", role="prefill")
    with ExitStack() as stack:
        decode = replica(site, "decode", stack, role="decode")
        for number in range(8):
            site.run({"prompt": f"live {number}"}).raise_for_status()
        assert (decode.named, prefill.seen) == ([prefill.url] * 8, [])
        for number in range(30):
            site.http.post("/v1/completions", json={"model": "m", "prompt": f"{number}", "service_tier": "flex"})
        site.submit(*["!block"] * 8)
        wait_for(lambda: prefill.active and decode.active)
        assert [{tier for _, tier, _ in each.seen} - {Tier.SYNC} for each in (prefill, decode)] == [
            {Tier.FLEX, Tier.BATCH}
        ] * 2
        assert set(decode.named[8:]) == {None}
    assert site.run({"prompt": "alone"}).json()["result"]["response"] == "alone"
    assert set(prefill.named) == {None}


def test_a_replica_with_no_role_is_named_no_prefill_replica(site):
    _, ordinary = replica(site, "prefill", role="prefill"), replica(site, "ordinary")
    site.run({"prompt": "word " * 400}).raise_for_status()
    assert ordinary.named == [None]


def test_a_prompt_with_an_image_is_named_no_prefill_replica(site):
    _, decode = replica(site, "prefill", role="prefill"), replica(site, "decode", role="decode")
    content = [{"type": "text", "text": "word " * 400}, image_part(image_file())]
    wait_for(lambda: site.run({"messages": [{"role": "user", "content": content}]}).is_success)
    assert decode.named == [None]


def test_a_session_keeps_its_prefill_replica_and_waiting_prompts_are_spread(site):
    urls = sorted(replica(site, name, role="prefill").url for name in ("first", "second"))
    decode = replica(site, "decode", role="decode")
    for number in range(6):
        site.run({"prompt": f"{number}" + " word" * 400}, headers={"x-session-affinity": "one"})
    assert len(set(decode.named)) == 1
    with ThreadPoolExecutor(2) as pool:
        for _ in range(2):
            pool.submit(site.run, {"prompt": "!block" + " word" * 400})
        wait_for(lambda: decode.active == 2)
        decode.release()
    assert sorted(decode.named[6:]) == urls


def test_a_worker_passes_over_a_field_of_a_call_that_it_does_not_know():
    """This is what lets a worker of an older release take a call that names a prefill replica."""
    call = Call(GenerateRequest(text="a"), Tier.SYNC, "alice", prefill_url="http://127.0.0.1:1")
    sent = msgspec.msgpack.decode(encode_call(call))
    sent["unknown"] = sent.pop("prefill_url")
    assert decode_call(msgspec.msgpack.encode(sent)) == msgspec.structs.replace(call, prefill_url=None)


@pytest.mark.usefixtures("quick_reports")
def test_ranks_roles_and_transfers_reach_the_metrics_and_the_commands(start, capsys):
    site, transfers = start(expert_parallel=True), Transfers({"ok": 3, "no_room": 1}, 960, 5 << 20, 1 << 20, 2.0)
    replica(site, "decode", role="decode", ranks=("GPU 0", "GPU 1"), transfers=transfers)
    expected = {
        ("worker_role", "m", "decode"): 1,
        ("ranks", "m"): 2,
        ("kv_transfers_total", "m", "ok"): 3,
        ("kv_transfers_total", "m", "late"): 0,
        ("kv_transfer_tokens_total", "m"): 960,
        ("kv_transfer_bytes_total", "m", "http"): 4 << 20,
        ("kv_transfer_bytes_total", "m", "nixl"): 1 << 20,
        ("kv_transfer_seconds_total", "m"): 2,
    }
    wait_for(lambda: scrape(site).items() >= expected.items())
    overview, layout = site.get("overview"), "decode, 2 expert-parallel ranks"
    assert any("has no prefill replica" in each["message"] for each in overview["concerns"])
    text = status._work(overview)
    assert f"({layout}): Idle" in text and "KV transfers: 3 ok, 1 no room; 960 tokens in 5 MB; 500 ms each" in text
    operate.list_workers(site.settings)
    assert capsys.readouterr().out.endswith(f"  {layout}; KV transfers: 3 ok, 1 no room\n")


@pytest.mark.slow
@pytest.mark.usefixtures("quick_reports")
def test_the_dashboard_shows_ranks_roles_and_transfers(site):
    transfers = Transfers({"ok": 3, "no_room": 1}, 960, 4 << 30, 1 << 30, 2.0)
    replica(site, "decode", role="decode", ranks=("GPU 0", "GPU 1"), transfers=transfers)
    replica(site, "prefill", role="prefill")
    with chromium() as browser:
        page = browser.new_page()
        page.goto(site.url)
        page.get_by_label("Admin key").fill(site.admin_key)
        page.get_by_role("button", name="Log in").click()
        page.get_by_role("navigation").get_by_role("link", name="Workers").click()
        shown = (
            "Ranks2tensor parallel, on GPU 0, GPU 1",
            "RolePrefill",
            "3 ok, 1 no room",
            "4 GB, 25% by NIXL",
            "500 ms",
        )
        for text in shown:
            expect(page.locator("main")).to_contain_text(text, timeout=60_000)
