"""On-demand models through a real gateway, store and loader."""

import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pytest

from slackwater.cli.commands import operate
from slackwater.cli.on_demand import loader, offers
from slackwater.core.models import Controls
from slackwater.store.reporting.holds import holds_of
from tests.support.on_demand import ScriptedHost
from tests.support.services import wait_for


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(loader, "TICK_S", 0.03)
    monkeypatch.setattr(loader, "EMPTY_TICK_S", 0.03)
    monkeypatch.setattr("slackwater.cli.on_demand.turns.QUIET_S", 0.2)
    monkeypatch.setattr("slackwater.cli.on_demand.turns._SHORTEST_TURN_S", 0.4)


def submit(site, model, *prompts, **beside):
    answer = site.run({"requests": [{"prompt": each} for each in prompts], **beside}, "?queueRequest=true", model)
    return answer.raise_for_status().json()["result"]["request_id"]


def answers(site, request_id):
    return [each["result"]["response"] for each in site.finished(request_id)["responses"]]


def chat(site, model, text="hello", **fields):
    body = {"model": model, "messages": [{"role": "user", "content": text}], **fields}
    return site.http.post("/v1/chat/completions", json=body)


def states(site):
    return {each["name"]: each["state"] for each in site.get("models/states")}


def listed(site):
    return {each["id"] for each in site.http.get("/v1/models").json()["data"]} - {"m", site.alias}


def hold(site, request_id):
    with site.store.database.read() as connection:
        return holds_of(connection, [request_id]).get(request_id)


def add(site, name, **query):
    return site.admin.post("/admin/models", json={"name": name}, params=query)


def remove(site, name):
    return site.admin.delete(f"/admin/models/{quote(name, safe='')}")


def test_a_model_is_listed_while_cold_loads_for_its_work_and_is_unloaded_when_idle(site_on_each_database):
    site = site_on_each_database
    with ScriptedHost(site, "a", "b").running(on_demand_idle_s=0.2) as host:
        assert (listed(site), states(site)["a"], host.loads) == ({"a", "b"}, "unloaded", [])
        assert site.http.get("/health/ready?model=a").status_code == 503
        assert answers(site, submit(site, "a", "one")) == ["one"]
        wait_for(lambda: not host.loaded and not site.store.workers.known())
        assert (set(host.loads), states(site)["a"]) == ({"a"}, "unloaded")


def test_interleaved_submits_load_each_model_once_and_never_two_together(site_on_each_database, monkeypatch):
    monkeypatch.setattr("slackwater.cli.on_demand.turns.QUIET_S", 0.5)
    site, host = site_on_each_database, ScriptedHost(site_on_each_database, "a", "b", "c")
    host.may_load.clear()
    with host.running():
        ids = {submit(site, model, f"{model}{at}"): f"{model}{at}" for at in range(3) for model in "abc"}
        wait_for(lambda: sorted(states(site)[model] for model in "abc") == ["loading", "waiting", "waiting"])
        holds = [hold(site, request_id) for request_id in ids]
        assert {each.cause for each in holds} == {"loading"}
        assert ("is loading" in holds[0].message, "waiting for its turn" in holds[1].message) == (True, True)
        assert all(0 < each.since <= time.time() + 1 for each in holds)
        host.may_load.set()
        assert all(answers(site, request_id) == [prompt] for request_id, prompt in ids.items())
        assert (sorted(host.loads), host.most_loaded) == (["a", "b", "c"], 1)


def test_a_cold_model_gets_a_turn_under_endless_live_calls_and_none_of_them_fails(site):
    with ScriptedHost(site, "a", "b", token_s=0.01).running(on_demand_turn_s=0.3) as host:
        assert chat(site, "a").status_code == 200
        request_id = submit(site, "b", "queued")
        while "responses" not in site.poll(request_id):
            assert chat(site, "a").status_code == 200
        assert chat(site, "a").status_code == 200
        assert host.loads[:3] == ["a", "b", "a"]


def test_a_turn_that_ends_in_the_middle_of_a_batch_loses_no_item(site):
    prompts = [f"item {at}" for at in range(40)]
    with ScriptedHost(site, "a", "b").running(on_demand_turn_s=0.1) as host:
        long = submit(site, "a", "!block", *prompts)
        host.backend("a")
        assert answers(site, submit(site, "b", "short")) == ["short"]
        host.backend("a").release()
        assert answers(site, long) == ["!block", *prompts]


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"service_tier": "flex", "stream": True}], ids=str)
def test_a_live_call_waits_for_a_cold_model(site_on_each_database, fields):
    with ScriptedHost(site_on_each_database, "a").running():
        answer = chat(site_on_each_database, "a", **fields)
        assert (answer.status_code, "hello" in answer.text) == (200, True)


@pytest.mark.parametrize(("settings", "fields"), [({}, {"rejectIfBusy": True}), ({"on_demand_wait_s": 0.1}, {})])
def test_a_call_that_does_not_wait_is_told_when_to_come_back_and_the_model_loads_meanwhile(start, settings, fields):
    host = ScriptedHost(site := start(**settings), "a")
    host.may_load.clear()
    with host.running():
        refused = chat(site, "a", stream=True, **fields)
        assert refused.status_code == 429
        assert int(refused.headers["retry-after"]) == int(re.search(r"again in (\d+) s", refused.text)[1])
        host.may_load.set()
        wait_for(lambda: site.http.get("/health/ready?model=a").status_code == 200)
        assert chat(site, "a", **fields).status_code == 200


def test_one_account_can_keep_only_so_many_calls_waiting(start):
    host = ScriptedHost(site := start(max_sync_requests=1), "a")
    host.may_load.clear()
    with host.running(), ThreadPoolExecutor(2) as pool:
        first = pool.submit(chat, site, "a")
        wait_for(lambda: host.loads)
        assert chat(site, "a").status_code == 429
        other = pool.submit(site.new_key("bob")[0].post, f"{site.ai}/run/a", json={"prompt": "hi"})
        host.may_load.set()
        assert (first.result().status_code, other.result().status_code) == (200, 200)


def test_held_work_neither_loads_a_model_nor_keeps_it_loaded(site_on_each_database):
    site = site_on_each_database
    with ScriptedHost(site, "paused", "later", "b").running(on_demand_idle_s=0.2) as host:
        site.store.catalogue.set_controls("paused", Controls(paused=True))
        paused = submit(site, "paused", "!block")
        submit(site, "later", "x", not_before=(datetime.now(UTC) + timedelta(days=1)).isoformat())
        site.finished(submit(site, "b", "x"))
        wait_for(lambda: not host.loaded)
        assert (set(host.loads), hold(site, paused).cause) == ({"b"}, "paused")
        site.store.catalogue.set_controls("paused", Controls())
        wait_for(lambda: host.backend("paused").active)
        site.store.catalogue.set_controls("paused", Controls(paused=True))
        wait_for(lambda: not host.loaded)


def test_a_load_that_fails_is_reported_holds_up_no_other_model_and_is_tried_again(site, monkeypatch):
    monkeypatch.setattr(offers, "FIRST_RETRY_S", 600)
    host = ScriptedHost(site, "a", "b")
    host.broken.add("a")
    with host.running():
        site.worker()
        waiting = submit(site, "a", "kept")
        refused = chat(site, "a")
        assert (refused.status_code, "failed to load" in refused.text, "secret" in refused.text) == (503, True, False)
        assert hold(site, waiting).message == "a failed to load."
        assert "lack a tensor" in site.get("models/states")[0]["error"]
        assert (chat(site, "b").status_code, chat(site, "m").status_code, host.loads) == (200, 200, ["a", "b"])
        host.broken.clear()
        assert add(site, "a").status_code == 200
        assert answers(site, waiting) == ["kept"]


def test_a_failed_load_is_tried_again_by_itself(site, monkeypatch):
    monkeypatch.setattr(offers, "FIRST_RETRY_S", 0.05)
    host = ScriptedHost(site, "a")
    host.broken.add("a")
    with host.running():
        waiting = submit(site, "a", "kept")
        wait_for(lambda: len(host.loads) > 1)
        host.broken.clear()
        assert answers(site, waiting) == ["kept"]


def test_a_model_whose_engine_dies_is_loaded_again(site):
    with ScriptedHost(site, "a").running() as host:
        request_id = submit(site, "a", "!block")
        wait_for(lambda: host.backend("a").active)
        (dead := host.backend("a")).kill()
        wait_for(lambda: host.backend("a") is not dead)
        host.backend("a").release()
        assert answers(site, request_id) == ["!block"]


def test_of_several_hosts_one_loads_a_model_for_a_call_and_the_other_takes_the_next_model(
    site_on_each_database, monkeypatch
):
    monkeypatch.setattr("slackwater.cli.on_demand.turns.QUIET_S", 60)
    site = site_on_each_database
    with ScriptedHost(site, "a", "b").running() as one, ScriptedHost(site, "a", "b", name="two").running() as two:
        assert [chat(site, model).status_code for model in "abab"] == [200] * 4
        assert sorted([one.loads, two.loads]) == [["a"], ["b"]]


def test_a_free_device_joins_in_on_a_backlog(site):
    with ScriptedHost(site, "a", devices=2, slots=1).running() as host:
        submit(site, "a", *["!block"] * 8)
        wait_for(lambda: len(host.loaded) == 2)


def test_a_model_that_is_always_on_elsewhere_is_not_loaded_and_always_on_workers_start_first(site):
    with ScriptedHost(site, "m", "a", starting=[f"{socket.gethostname()}/late"]).running() as host:
        site.worker()
        waiting = submit(site, "a", "x")
        assert answers(site, site.submit("x")) == ["x"]
        wait_for(lambda: states(site)["a"] == "waiting")
        assert host.loads == []
        site.worker(model="z", name="late")
        site.finished(waiting)
        assert host.loads == ["a"]


def test_added_and_removed_models_outlast_a_restart_and_a_removed_one_finishes_its_batches(site_on_each_database):
    site = site_on_each_database
    with ScriptedHost(site, "flag").running() as host:
        assert add(site, "org/new").json()["state"] == "unloaded"
        assert add(site, "stays").status_code == 200
        assert chat(site, "org/new").status_code == 200
        accepted = submit(site, "org/new", "!block")
        assert remove(site, "org/new").json()["pending_items"] == 1
        assert remove(site, "flag").json()["pending_items"] == 0
        assert (listed(site), "flag" in states(site)) == ({"stays"}, False)
        assert site.admin.patch("/admin/models/org/new/controls", json={"slack": 0.1}).status_code == 200
        assert [each["action"] for each in site.get("actions")][2:4] == [
            "Removed the model org/new",
            "Added the on-demand model stays",
        ]
        refused = chat(site, "org/new")
        assert (refused.status_code, "has been removed" in refused.text) == (404, True)
        assert site.run({"requests": [{"prompt": "x"}]}, "?queueRequest=true", "org/new").status_code == 400
    assert hold(site, accepted).cause == "no_worker"
    with ScriptedHost(site, "flag").running() as host:
        host.backend("org/new").release()
        assert answers(site, accepted) == ["!block"]
        wait_for(lambda: not host.loaded)
        assert (listed(site), states(site)) == ({"stays"}, {"m": "no_worker", "stays": "unloaded"})
        assert chat(site, "stays").status_code == 200
        assert (add(site, "flag").status_code, chat(site, "flag").status_code) == (200, 200)


def test_a_model_that_was_removed_while_its_worker_was_down_is_listed_again_when_it_is_added(site):
    assert remove(site, "m").status_code == 200
    site.worker()
    assert chat(site, "m").status_code == 404
    assert (add(site, "m").json()["on_demand"], chat(site, "m").status_code) == (False, 200)


def test_a_slow_download_answers_202_and_goes_on(site):
    with ScriptedHost(site).running() as host:
        host.may_download.clear()
        answer = add(site, "big", wait_s=0)
        assert (answer.status_code, answer.json()["state"], listed(site)) == (202, "downloading", set())
        host.may_download.set()
        wait_for(lambda: listed(site) == {"big"})


def test_what_cannot_be_added_or_removed_is_refused_and_changes_nothing(site):
    assert "--on-demand" in add(site, "a").text
    with ScriptedHost(site).running():
        site.worker()
        before = states(site)
        for answer, status, words in [
            (add(site, "missing"), 400, "is not a folder"),
            (add(site, "m"), 409, "always on"),
            (add(site, site.alias), 409, "another name"),
            (add(site, "a\0"), 400, "name"),
            (add(site, "a" * 301), 400, "300"),
            (remove(site, "m"), 409, "drain its workers"),
            (remove(site, "nothing"), 404, "No model"),
            (site.http.post("/admin/models", json={"name": "a"}), 403, "admin"),
            (site.http.delete("/admin/models/m"), 403, "admin"),
        ]:
            assert (answer.status_code, words in answer.text) == (status, True), answer.text
        assert states(site) == before


@pytest.mark.parametrize("by", ["worker", "device"])
def test_a_drained_device_loads_no_more_until_it_is_started_again(site, by):
    with ScriptedHost(site, "a").running() as host:
        assert chat(site, "a").status_code == 200
        if by == "worker":
            site.store.workers.drain([each.id for each in site.store.workers.live()])
        else:
            site.store.on_demand.drain([each.name for each in site.store.on_demand.devices()])
        wait_for(lambda: not host.thread.is_alive())
        assert hold(site, waiting := submit(site, "a", "x")).cause == "no_worker"
    with ScriptedHost(site, "a").running():
        assert answers(site, waiting) == ["x"]


def test_a_host_with_no_model_loaded_is_listed_is_healthy_and_can_be_drained(site, capsys):
    with ScriptedHost(site, "a", name=socket.gethostname()).running() as host:
        operate.list_workers(site.settings)
        assert "on-demand  no model is loaded" in capsys.readouterr().out
        operate.check_health(site.settings, "worker")
        operate.drain(site.settings, [], wait=True)
        wait_for(lambda: not host.thread.is_alive())
