"""A batch that needs a newer request version, beside workers that are too old for it."""

import os
import runpy
import subprocess
import sys

import pytest

from benchmarks.revisions import BASELINE, export
from slackwater.store import tables
from slackwater.store.queue import filing, ingest
from slackwater.store.queue.validation import BatchModel
from slackwater.store.types import BatchStatus, OpenAIOrigin
from tests.release.installation import DATA
from tests.store import support as s

# The file is store/fairness.py of 73b6fa9, unchanged. `deal` chooses what that release's workers claim.
deal = runpy.run_path(str(DATA / "fairness.py"))["deal"]

OLD_WORKER = """
import sys
from slackwater.core.models import Device, ModelInfo
from slackwater.store import Store
store = Store(sys.argv[1])
worker = store.workers.register("old", ModelInfo("m", 64), "http://127.0.0.1:1", Device("cpu"), 600)
print(*(item.request.text for item in store.queue.claim(worker, 100)))
"""


@pytest.fixture(autouse=True)
def prompts_that_start_with_new_need_version_2(monkeypatch):
    monkeypatch.setattr(ingest, "request_version", lambda request: 2 if request.text.startswith("new") else 1)
    monkeypatch.setattr(ingest, "REQUEST_VERSION", 2)
    monkeypatch.setattr(filing, "REQUEST_VERSION", 1)


def claim_at_version_2(store, worker):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(filing, "REQUEST_VERSION", 2)
        return store.queue.claim(worker, 100)


def items_that_73b6fa9_would_claim(store):
    with store.database.read() as connection:
        return sum(share.taken for share in deal(connection, s.MODEL, 100, 0))


def test_a_batch_waits_whole_for_a_newer_worker_and_blocks_nothing(store):
    key, worker = s.new_key(store), s.new_worker(store)
    waiting = s.submit(store, key, ["plain", "new"])
    s.submit(store, key, ["behind"])
    assert items_that_73b6fa9_would_claim(store) == 1
    assert s.texts(store.queue.claim(worker, 100)) == ["behind"]
    assert (store.queue.claim(worker, 100), s.refresh(store, waiting).status) == ([], BatchStatus.QUEUED)

    store.queue.give_back(s.leases(claim_at_version_2(store, worker)))
    assert (items_that_73b6fa9_would_claim(store), store.queue.claim(worker, 100)) == (0, [])
    s.submit(store, key, ["later"])
    s.finish(store, claimed := claim_at_version_2(store, worker))
    assert s.texts(claimed) == ["plain", "later", "new"]
    assert s.outcomes(store, waiting) == [s.answer("plain"), s.answer("new")]


def test_a_batch_from_an_input_file_waits_too(store):
    key, worker = s.new_key(store), s.new_worker(store)
    batch = store.validation.open(key, "file-none", OpenAIOrigin("batch", b"{}"), None, None)
    store.validation.fill(batch, key, s.prompts(["plain", "new"]), BatchModel(s.MODEL, s.MODEL, "generate"), 0)
    assert items_that_73b6fa9_would_claim(store) == 0
    assert s.texts(claim_at_version_2(store, worker)) == ["plain", "new"]


@pytest.mark.parametrize("body", [b"\x7f{}", b'\x01{"text": "p1", "min_p": 0.1}'], ids=["tag", "field"])
def test_an_unknown_format_that_is_claimed_anyway_fails_nothing_and_blocks_nothing(store, body, caplog):
    key, worker = s.new_key(store), s.new_worker(store)
    batch = s.submit(store, key, 5)
    with store.database.write() as connection:
        unknown = tables.payloads.update().where(tables.payloads.c.number == 0)
        connection.execute(unknown, {"body": body})
    s.submit(store, key, ["behind"])
    assert s.texts(store.queue.claim(worker, 1)) == ["behind"]
    assert (store.queue.claim(worker, 100), items_that_73b6fa9_would_claim(store)) == ([], 0)
    assert (s.refresh(store, batch).pending, batch.id in caplog.text) == (5, True)
    with store.database.write() as connection:
        connection.execute(unknown, {"body": b'\x01{"text": "p0"}'})
    assert sorted(s.texts(claim_at_version_2(store, worker))) == [f"p{number}" for number in range(5)]


@pytest.mark.slow
def test_items_that_73b6fa9_returns_from_a_dead_worker_stay_hidden_from_it(store, database_url):
    key, worker = s.new_key(store), s.new_worker(store)
    s.submit(store, key, ["new"])
    assert len(claim_at_version_2(store, worker)) == 1
    s.expire(store, worker)
    s.submit(store, key, ["old"])
    environment = os.environ | export(BASELINE).environment
    claimed = subprocess.check_output([sys.executable, "-P", "-c", OLD_WORKER, database_url], env=environment)
    assert claimed.split() == [b"old"]
    assert s.texts(claim_at_version_2(store, s.new_worker(store, "new"))) == ["new"]
