"""A Message Batch, beside processes of 73b6fa9, which does not know that API."""

import os
import subprocess
import sys

import pytest

from benchmarks.revisions import BASELINE, export
from tests.support.anthropic_clients import ask, client_of, results_of
from tests.support.services import wait_for

OLD_PROCESS = """
import sys
from starlette.testclient import TestClient
from slackwater.app.main import create_app
from slackwater.core.settings import Settings
from slackwater.store import Store
url, key, batch = sys.argv[1:]
app = create_app(Settings(database_url=url), Store(url))
with TestClient(app, headers={"authorization": f"Bearer {key}"}) as client:
    for path in ("", f"/{batch}", f"/{batch}/items", f"/{batch}/results.jsonl"):
        client.get(f"/admin/batches{path}").raise_for_status()
    client.post(f"/admin/batches/{batch}/cancel").raise_for_status()
    print(client.get(f"/admin/batches/{batch}/results.jsonl").text)
"""


@pytest.mark.slow
def test_73b6fa9_shows_and_cancels_one(site_on_each_database, database_url):
    site = site_on_each_database
    site.worker()
    client = site.stack.enter_context(client_of(site.url, site.secret))
    params = {"done": ask("one two", stop_sequences=[" two"]), "bad": ask(max_tokens=-1), "open": ask("!block")}
    batch = client.messages.batches.create(requests=[{"custom_id": id, "params": each} for id, each in params.items()])
    wait_for(lambda: client.messages.batches.retrieve(batch.id).request_counts.processing == 1)
    command = [sys.executable, "-P", "-c", OLD_PROCESS, database_url, site.admin_key, site.batches()[0].id]
    assert b'"response":"one"' in subprocess.check_output(command, env=os.environ | export(BASELINE).environment)
    assert [each.type for each in results_of(client, batch).values()] == ["succeeded", "errored", "canceled"]
