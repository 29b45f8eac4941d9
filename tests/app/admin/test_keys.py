"""Each rule that a key can have."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from slackwater.core.models import ModelInfo
from slackwater.core.requests import Tier
from slackwater.workers.gate import policy
from slackwater.workers.gate.policy import Reading
from tests.store.support import together
from tests.support.scripted import ScriptedProbe
from tests.support.services import wait_for


def run(site, client, body, model="m"):
    return client.post(f"{site.ai}/run/{model}", json=body)


def submit(site, client, count):
    return run(site, client, {"requests": [{"prompt": "a"}] * count, "queueRequest": True})


def test_a_secret_is_shown_once_and_a_revoked_key_stops_on_every_gateway(site_on_each_database):
    site = site_on_each_database
    made = site.admin.post("/admin/keys", json={"account": "bob", "name": "nightly"}).json()
    here, there = site.client(made["secret"]), site.another_gateway(made["secret"])
    assert (here.get("/v1/models").status_code, there.get("/v1/models").status_code) == (200, 200)
    assert made["key"] in site.get("keys")
    assert made["secret"][:-4] not in f"{site.get('keys')} {site.get('actions')}"

    assert site.admin.post(f"/admin/keys/{made['key']['id']}/revoke").json()["revoked_at"]
    assert here.get("/v1/models").status_code == 401
    wait_for(lambda: there.get("/v1/models").status_code == 401)
    assert site.admin.post("/admin/keys/key_admin/revoke").status_code == 400


def test_a_key_stops_when_it_expires_and_works_again_when_that_is_lifted(site):
    client, key_id = site.new_key(expires_at=time.time() - 1)
    assert "expired" in client.get("/v1/models").json()["error"]["message"]
    site.admin.patch(f"/admin/keys/{key_id}", json={"expires_at": None}).raise_for_status()
    assert client.get("/v1/models").status_code == 200


def test_a_key_neither_uses_nor_learns_of_models_that_it_is_not_allowed(site):
    site.store.catalogue.register(ModelInfo("secret-model", 64))
    site.worker()
    client, _ = site.new_key(models=[site.alias])
    assert [run(site, client, {"prompt": "a"}, model).status_code for model in ("m", site.alias)] == [200, 200]
    for body in ({"prompt": "a"}, {"prompt": "a", "queueRequest": True}):
        real, invented = (run(site, client, body, model) for model in ("secret-model", "no-such"))
        assert (real.status_code, real.text) == (403, invented.text.replace("no-such", "secret-model"))
    assert "secret-model" not in client.get("/v1/models").text + client.get(f"{site.ai}/models/search").text


def test_a_spent_budget_stops_new_work_but_not_polls_until_it_is_raised(site_on_each_database):
    site = site_on_each_database
    site.worker()
    client, key_id = site.new_key(token_budget=6)
    poll = {"request_id": submit(site, client, 2).json()["result"]["request_id"]}
    assert run(site, client, {"prompt": "a"}).status_code == 200
    wait_for(lambda: run(site, client, {"prompt": "!fail"}).status_code == 429)

    refusal = client.post("/v1/completions", json={"model": "m", "prompt": "a"})
    assert (refusal.json()["error"]["code"], refusal.headers["x-should-retry"]) == ("insufficient_quota", "false")
    assert (submit(site, client, 1).status_code, run(site, client, poll).status_code) == (429, 200)
    assert any("spent its token budget" in concern["message"] for concern in site.get("overview")["concerns"])
    site.admin.patch(f"/admin/keys/{key_id}", json={"token_budget": 100}).raise_for_status()
    assert submit(site, client, 1).status_code == 202


def test_a_stream_that_is_left_early_spends_the_budget_but_a_repeated_submit_still_gets_its_id(site):
    site.worker()
    client, _ = site.new_key(token_budget=20)
    once = {"url": f"{site.ai}/run/m?queueRequest=true", "json": {"prompt": "a"}, "headers": {"idempotency-key": "k"}}
    accepted = client.post(**once).json()
    with client.stream("POST", f"{site.ai}/run/m", json={"prompt": "word " * 30 + "!block", "stream": True}) as stream:
        next(stream.iter_lines())
    wait_for(lambda: run(site, client, {"prompt": "!fail"}).status_code == 429)
    assert client.post(**once).json() == accepted


def test_flex_goes_to_a_replica_whose_gate_is_open(site, monkeypatch):
    monkeypatch.setattr(policy, "CLOSE_AFTER_S", 0)
    (taken := ScriptedProbe()).reading = Reading(0.9, 0.9)
    held, free = site.worker(name="held", probe=taken), site.worker(name="free")
    wait_for(lambda: any(worker.gate_closed for worker in site.store.workers.live()))
    site.http.get("/v1/models")
    for number in range(12):
        site.run({"prompt": str(number), "service_tier": "flex"}).raise_for_status()
    assert (len(held.seen), len(free.seen)) == (0, 12)


def test_the_cap_on_queued_items_holds_against_simultaneous_submits_and_frees_up(site_on_each_database):
    site = site_on_each_database
    client, _ = site.new_key(max_queued_items=5)
    answers = together(*[lambda: submit(site, client, 2)] * 4)
    assert sorted(answer.status_code for answer in answers) == [202, 202, 429, 429]
    assert "may have 5 items queued and has 4" in submit(site, client, 2000).json()["errors"][0]["message"]
    assert submit(site, site.http, 6).status_code == 202
    site.worker()
    wait_for(lambda: submit(site, client, 5).status_code == 202)


def test_a_key_forced_to_flex_waits_with_the_queue_and_takes_no_room_from_sync(start):
    site = start(max_sync_requests=1)
    site.admin.patch("/admin/models/m/controls", json={"paused": True})
    backend, (client, _) = site.worker(), site.new_key(tier="flex")
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(run, site, client, {"prompt": "agent", "service_tier": "priority"})
        wait_for(lambda: backend.active)
        assert (site.run({"prompt": "live"}).status_code, held.done()) == (200, False)
        site.admin.patch("/admin/models/m/controls", json={"paused": False})
        assert held.result().json()["result"]["response"] == "agent"
    site.run({"prompt": "asked for", "service_tier": "flex"}).raise_for_status()
    assert [tier for _, tier, _ in backend.seen] == [Tier.FLEX, Tier.SYNC, Tier.FLEX]
    wait_for(
        lambda: {line["tier"]: line["requests"] for line in site.get("usage", by="tier")} == {"flex": 2, "sync": 1}
    )


@pytest.mark.parametrize(
    "rules",
    [
        {"account": " "},
        {"account": "a\0"},
        {"name": "a\nb"},
        {"name": None},
        {"models": []},
        {"tier": "sync"},
        {"token_budget": -1},
        {"budget": 1},
    ],
)
def test_a_bad_rule_is_refused_by_name(shared, rules):
    answer = shared.admin.post("/admin/keys", json={"account": "a"} | rules)
    assert (answer.status_code, f"`{next(iter(rules))}`" in answer.json()["errors"][0]["message"]) == (400, True)
