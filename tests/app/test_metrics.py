import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from slackwater.core.models import Device, ModelInfo
from slackwater.store import StoreUnavailable
from slackwater.workers.gate import policy
from slackwater.workers.gate.policy import Reading
from tests.support.scripted import ScriptedProbe
from tests.support.services import wait_for


def scrape(site):
    """By name, without its prefix, and the labels' values but the worker's."""
    text = site.client(site.admin_key).get("/metrics").raise_for_status().text
    return {
        (sample.name.removeprefix("slackwater_"), *(v for k, v in sample.labels.items() if k != "worker")): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_metrics_follow_the_traffic_the_queue_and_the_gate(site_on_each_database, monkeypatch):
    monkeypatch.setattr(policy, "CLOSE_AFTER_S", 0)
    site, probe = site_on_each_database, ScriptedProbe()
    assert scrape(site).items() >= {("backlog_items", "m"): 0, ("workers", "m"): 0, ("store_up",): 1}.items()
    site.run({"prompt": "a"})
    site.worker(probe=probe)
    site.run({"prompt": "a b c", "stream": True})
    site.submit("d e", "!block", "!block", webhook_url="https://receiver.example/hook")
    probe_closes = {("gate_closed", "m"): 1}
    expected = {
        ("backlog_items", "m"): 2,
        ("leased_items", "m"): 2,
        ("workers", "m"): 1,
        ("gate_closed", "m"): 0,
        ("prompt_tokens_total", "m", "sync"): 3,
        ("completion_tokens_total", "m", "batch"): 2,
        ("sync_requests_total", "m", "ok"): 1,
        ("sync_requests_total", "m", "no_capacity"): 1,
        ("sync_first_token_seconds_count", "m"): 1,
        ("sync_per_token_seconds_count", "m"): 1,
        ("deliveries", "waiting"): 1,
        ("task_loops",): 0,
    }
    wait_for(lambda: scrape(site).items() >= expected.items())
    assert min(scrape(site)[name] for name in (("backlog_age_seconds", "m"), ("delivery_overdue_seconds",))) > 0
    probe.reading = Reading(0.9, 0.9)
    wait_for(lambda: scrape(site).items() >= probe_closes.items())


def test_an_outage_is_not_reported_as_an_empty_queue(site, monkeypatch):
    def down():
        raise StoreUnavailable

    scrape(site)
    monkeypatch.setattr(site.store.database, "read", down)
    assert scrape(site) == {("store_up",): 0}


def test_the_metrics_key_opens_nothing_else_and_an_ordinary_key_sees_no_metrics(start):
    site = start(metrics_key="for-prometheus")
    prometheus = site.client("for-prometheus")
    assert (prometheus.get("/metrics").status_code, prometheus.get("/v1/models").status_code) == (200, 401)
    assert site.http.get("/metrics").status_code == 403


def test_every_metric_that_an_alert_or_the_manual_names_exists(site, quick_reports):
    site.worker()
    site.store.workers.register(
        "decoder", ModelInfo("other", 64), "http://127.0.0.1:1", Device("cpu"), 60, role="decode"
    )
    wait_for(lambda: any(worker.snapshot for worker in site.store.workers.live()))
    site.run({"prompt": "a b", "stream": True})
    site.store.accounts.change("alice", monthly_budget=5)
    root, served = Path(__file__).parents[2], {name for name, *_ in scrape(site)}
    for file in ("deploy/alerts.yml", "docs/monitoring.md"):
        named = set(re.findall(r"\bslackwater_(\w+)", (root / file).read_text()))
        assert named
        assert {name for name in named if not {name, f"{name}_bucket"} & served} == set()
