"""A model's run-time controls."""

from dataclasses import asdict, replace

import pytest
from typer.testing import CliRunner

from slackwater.cli.main import app
from slackwater.core.activity import TargetEstimate
from slackwater.core.models import Capabilities, Controls, ModelInfo
from tests.support.services import wait_for

CONTROLS = "/admin/models/m/controls"


def test_only_the_admin_key_reads_or_changes_controls(shared):
    assert shared.http.get(CONTROLS).status_code == 403
    assert shared.http.patch(CONTROLS, json={"paused": True}).status_code == 403
    assert shared.client(shared.admin_key).get(CONTROLS).json() == asdict(Controls())


def test_change_keeps_the_other_controls_and_reaches_the_worker(site):
    backend, admin = site.worker(), site.client(site.admin_key)
    admin.patch(CONTROLS, json={"slack": 0.2, "max_queued": 3}).raise_for_status()
    changed = admin.patch(f"/admin/models/{site.alias}/controls", json={"paused": True, "max_queued": None})
    assert changed.json() == asdict(Controls(paused=True, slack=0.2))
    wait_for(lambda: backend.controls == Controls(paused=True, slack=0.2))


@pytest.mark.parametrize(
    "patch",
    [{"paused": None}, {"paused": "yes"}, {"slack": -1}, {"max_queued": 0}, {"gate_open": 0.9}, {"slak": 1}]
    + [{"token_target_ms": value} for value in (0, 60_001, "25 ms", True)],
)
def test_bad_change_is_refused_by_name(shared, patch):
    answer = shared.client(shared.admin_key).patch(CONTROLS, json=patch)
    assert answer.status_code == 400
    assert answer.json()["errors"][0]["message"].startswith(f"`{next(iter(patch))}`")
    assert shared.store.catalogue.controls("m") == Controls()


def command(site, *arguments):
    environment = {"SLACKWATER_URL": site.url, "SLACKWATER_API_KEY": site.admin_key, "no_proxy": "127.0.0.1"}
    return CliRunner().invoke(app, arguments, env=environment)


def test_the_command_sets_and_clears_a_token_target_and_the_worker_follows(site_on_each_database):
    site = site_on_each_database
    backend = site.worker()
    assert command(site, "controls", "m", "--token-target-ms", "25.5").exit_code == 0
    assert command(site, "controls", "m", "--slack", "0.1").exit_code == 0
    wait_for(lambda: backend.controls == Controls(slack=0.1, token_target_ms=25.5))
    assert command(site, "controls", "m", "--token-target-ms", "9", "--no-token-target").exit_code != 0
    assert command(site, "controls", "m", "--token-target-ms", "nan").exit_code != 0
    assert command(site, "controls", "m", "--no-token-target").exit_code == 0
    wait_for(lambda: backend.controls == Controls(slack=0.1))


def test_an_encoder_refuses_a_token_target(site):
    site.store.catalogue.register(ModelInfo("e", 512, Capabilities("embed")))
    refused = site.admin.patch("/admin/models/e/controls", json={"token_target_ms": 25})
    assert refused.status_code == 400 and "`token_target_ms` has no effect on an encoder" in refused.text
    assert site.admin.patch("/admin/models/e/controls", json={"token_target_ms": None, "slack": 0}).is_success


@pytest.mark.usefixtures("quick_reports")
def test_a_backends_estimates_reach_the_overview_and_the_status_command(site_on_each_database, monkeypatch):
    site = site_on_each_database
    backend = site.worker()

    def snapshot():
        return next((replica["snapshot"] for replica in site.get("overview")["replicas"]), None)

    assert wait_for(snapshot)["target_estimates"] == [] and "target" not in command(site, "status").stdout
    status = replace(backend.status(), target_estimates=(TargetEstimate(6.2, 1800.0), TargetEstimate(25.0, 17500.4)))
    monkeypatch.setattr(backend, "status", lambda: status)
    assert wait_for(lambda: snapshot()["target_estimates"]) == [[6.2, 1800], [25, 17500.4]]
    shown = " ".join(command(site, "status").stdout.split())
    assert all(words in shown for words in ("These are estimates", "6.2 ms (slack alone) 1,800", "25.0 ms 17,500"))
