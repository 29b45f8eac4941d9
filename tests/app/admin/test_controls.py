"""A model's run-time controls."""

from dataclasses import asdict

import pytest

from slackwater.core.models import Controls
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
    "patch", [{"paused": None}, {"paused": "yes"}, {"slack": -1}, {"max_queued": 0}, {"gate_open": 0.9}, {"slak": 1}]
)
def test_bad_change_is_refused_by_name(shared, patch):
    answer = shared.client(shared.admin_key).patch(CONTROLS, json=patch)
    assert answer.status_code == 400
    assert answer.json()["errors"][0]["message"].startswith(f"`{next(iter(patch))}`")
    assert shared.store.catalogue.controls("m") == Controls()
