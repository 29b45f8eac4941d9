import sqlalchemy as sa

from slackwater.core.activity import Activity, Snapshot, Timing
from slackwater.core.models import Controls
from slackwater.core.settings import Settings
from slackwater.store import Store, tables
from slackwater.store.types import Idempotency, Webhook
from tests.store import support as s
from tests.support.serving import slackwater


def contents(store):
    with store.database.read() as connection:
        return {
            table.name: connection.execute(sa.select(table).order_by(*table.primary_key)).all()
            for table in tables.metadata.sorted_tables
            if table is not tables.workers
        }


def test_one_command_moves_a_whole_installation_and_its_work_goes_on(tmp_path, postgres):
    with Store.open(Settings(data_dir=tmp_path)) as old:
        (key, secret), worker = old.keys.create("acme", requests_per_minute=5, models=[s.MODEL]), s.new_worker(old)
        old.catalogue.set_aliases({"other-name": s.MODEL})
        old.catalogue.set_controls(s.MODEL, Controls(slack=0.5))
        old.endpoints.create(key, "http://127.0.0.1:1/all")
        old.keys.internal_token()
        ended = s.submit(old, key, ["pe\0ar", "fig"], idempotency=Idempotency("k", b"d"))
        s.drain(old, worker)
        running = s.submit(old, key, 1200, webhook=Webhook("http://127.0.0.1:1/own"))
        old.queue.claim(s.new_worker(old, "killed"), 1)
        s.new_worker(old, "killed")
        s.finish(old, old.queue.claim(worker, 10)[:7])
        old.audit.record("a test", "Did something")
        old.history.record(worker, "device", Snapshot("the CPU"), Activity(2.0), [Timing(True, 0.1, None)])
        old.outbox.begin(old.outbox.hand_out(in_flight=1, per_receiver=1, valid_s=1)[0], lease_s=1)
        old.files.append(upload := old.files.begin(key.account), 0, b"{}", 0)
        old.files.finish(upload, "in.jsonl", 2, None)
        old.on_demand.add("weekly")
        before = contents(old)
    assert all(rows for name, rows in before.items() if name not in ("task_loops", "sessions", "on_demand_devices"))

    with postgres.database() as url:
        done = slackwater("copy-database", "--data-dir", tmp_path, SLACKWATER_DATABASE_URL=url)
        assert (done.returncode, "1,202 payloads" in done.stdout) == (0, True), done.stderr
        again = slackwater("copy-database", "--data-dir", tmp_path, SLACKWATER_DATABASE_URL=url)
        assert (again.returncode, "in use already" in again.stderr) == (1, True)

        with Store.open(Settings(database_url=url)) as new:
            assert (contents(new), new.keys.authenticate(secret)) == (before, key)
            assert s.submit(new, key, 1, idempotency=Idempotency("k", b"d")).id == ended.id
            later = s.submit(new, key, 1)
            s.drain(new, s.new_worker(new, "successor"))
            assert [s.refresh(new, batch).succeeded for batch in (ended, running, later)] == [2, 1200, 1]


def test_a_copy_needs_a_source_and_a_target(tmp_path):
    assert "no slackwater.db" in slackwater("copy-database", "--data-dir", tmp_path).stderr
    assert slackwater("migrate", "--data-dir", tmp_path).returncode == 0
    assert "set SLACKWATER_DATABASE_URL" in slackwater("copy-database", "--data-dir", tmp_path).stderr
