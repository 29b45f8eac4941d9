"""Deleting a batch, and a full disk."""

import pytest
import sqlalchemy as sa

from slackwater.core.errors import RequestError
from slackwater.store import tables
from slackwater.store.queue import batches
from tests.store import support as s

NO_ROOM_PAST_2000 = """
CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE disk_full; END $$;
CREATE TRIGGER no_room BEFORE INSERT ON payloads FOR EACH ROW WHEN (NEW.number > 2000) EXECUTE FUNCTION no_room()
"""


def test_a_deleted_batch_is_gone_from_every_route_and_its_text_from_the_file(site, tmp_path):
    site.worker()
    kept, deleted = site.submit("an open secret"), site.submit("a private matter")
    site.finished(deleted)
    stranger = site.client(site.store.keys.create("bob")[1])
    assert stranger.delete(f"{site.ai}/batches/{deleted}").status_code == 404
    assert site.http.delete(f"{site.ai}/batches/{deleted}").json()["result"] == {"request_id": deleted, "deleted": True}

    assert site.run({"request_id": deleted}).status_code == 404
    for method, tail in (("GET", ""), ("GET", "/results"), ("POST", "/cancel"), ("DELETE", "")):
        assert site.http.request(method, f"{site.ai}/batches/{deleted}{tail}").status_code == 404
    assert [batch.id for batch in site.batches()] == [kept]
    while site.store.retention.purge():
        pass
    with site.store.database.read() as connection:
        connection.exec_driver_sql("PRAGMA wal_checkpoint(FULL)")
    stored = (tmp_path / "slackwater.db").read_bytes()
    assert (b"an open secret" in stored, b"a private matter" in stored) == (True, False)


def test_a_batch_that_is_deleted_while_it_is_read_is_not_passed_off_as_whole(store, monkeypatch):
    monkeypatch.setattr(batches, "_PAGE_ROWS", 1)
    key = s.new_key(store)
    batch = s.submit(store, key, 2)
    s.drain(store, s.new_worker(store))
    reading = store.batches.results_in_order(key.account, batch.id)
    next(reading)
    store.batches.delete(key.account, batch.id)
    with pytest.raises(RequestError, match="not found"):
        next(reading)


def test_a_disk_that_fills_in_mid_submit_refuses_it_and_harms_nothing(site_on_each_database):
    site = site_on_each_database
    engine, earlier = site.store.database.engine, site.submit("earlier")
    if engine.dialect.name == "sqlite":
        sa.event.listen(engine, "checkout", lambda connection, *_: connection.execute("PRAGMA max_page_count = 300"))
    else:
        with site.store.database.write() as connection:
            connection.exec_driver_sql(NO_ROOM_PAST_2000)

    answer = site.run({"requests": [{"prompt": "word " * 20}] * 5000}, "?queueRequest=true")
    assert (answer.status_code, "disk is full" in answer.json()["errors"][0]["message"]) == (507, True)
    assert s.count(site.store, tables.payloads) > 1000
    assert [batch.id for batch in site.batches()] == [earlier]
    while site.store.retention.purge():
        pass
    assert s.count(site.store, tables.payloads) == 1
    site.worker()
    for request_id, text in ((earlier, "earlier"), (site.submit("later"), "later")):
        assert site.finished(request_id)["responses"][0]["result"]["response"] == text


def test_submits_stop_short_of_a_full_disk_while_accepted_work_and_sync_requests_go_on(start):
    site = start(min_free_mb=2**30)
    accepted = s.submit(site.store, site.key, 1)
    site.worker()
    assert site.run({"prompt": "a"}, "?queueRequest=true").status_code == 507
    assert site.run({"prompt": "a"}).status_code == 200
    assert site.finished(accepted.id)["responses"][0]["success"]
