import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from slackwater.cli.commands import doctor, fleet
from slackwater.core.errors import Failure, Kind, SlackwaterError, StartupError
from slackwater.core.settings import Settings
from slackwater.migrations import alembic_config
from slackwater.store import Store
from slackwater.store.accounts.keys import key_digest
from slackwater.store.codec import encode_outcome
from slackwater.store.database import StoreUnavailable
from slackwater.store.tables import metadata
from tests.store import support as s
from tests.support.services import free_port, wait_for

OPEN_ON_CUE = """
import sys
import slackwater.migrations
from slackwater.core.settings import Settings
from slackwater.store import Store
print(flush=True)
print(Store.open(Settings(database_url=input())).keys.internal_token())
"""


@pytest.mark.filterwarnings("ignore:.*expression-based index")  # Those are compared on PostgreSQL only.
def test_the_migrations_build_exactly_the_declared_tables(store):
    with store.database.read() as connection:
        context = MigrationContext.configure(connection, opts={"compare_server_default": True})
        assert compare_metadata(context, metadata) == []


def test_keys_and_workers_of_the_first_schema_are_there_after_the_upgrade(database_url):
    with Store(database_url) as old, old.database.write() as connection:
        command.upgrade(alembic_config(connection), "0001")
        connection.execute(sa.text("INSERT INTO accounts VALUES ('a', 'acme', 'whsec_', 0)"))
        connection.execute(
            sa.text("INSERT INTO api_keys VALUES ('k', 'a', :digest, false, 0)"), {"digest": key_digest("sw")}
        )
        connection.execute(sa.text("INSERT INTO workers VALUES ('w', 'id', 'm', 'url', 'cpu', NULL, 30, 1e18)"))
    with Store.open(Settings(database_url=database_url)) as store:
        key, (worker,) = store.keys.authenticate("sw"), store.workers.live()
    assert (key.account, key.requests_per_minute, worker.name, worker.draining) == ("a", None, "w", False)
    assert worker.role == "both"


def test_results_that_failed_before_the_third_schema_are_marked_as_failed(database_url):
    with Store(database_url) as old, old.database.write() as connection:
        command.upgrade(alembic_config(connection), "0002")
        for number, outcome in enumerate([s.answer("fine"), Failure(Kind.INTERNAL, "broken")]):
            row = {"number": number, "body": encode_outcome(outcome)[1]}
            connection.execute(sa.text("INSERT INTO results VALUES (1, :number, :number, :body)"), row)
    with Store.open(Settings(database_url=database_url)) as store, store.database.read() as connection:
        assert connection.scalars(sa.text("SELECT number FROM results WHERE failed")).all() == [1]


def test_processes_that_open_a_new_database_at_once_all_succeed(database_url):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", OPEN_ON_CUE], **pipes) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(database_url.replace("postgresql:", "postgres:"), file=process.stdin, flush=True)
    tokens = {process.communicate()[0] for process in processes}
    assert ([process.returncode for process in processes], len(tokens)) == ([0, 0, 0], 1)


def test_a_database_from_a_newer_version_is_refused(store, database_url):
    with store.database.write() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(StartupError, match="newer"):
        Store.open(Settings(database_url=database_url))


def test_the_default_database_is_private_and_readable_during_a_write(tmp_path):
    with Store.open(Settings(data_dir=tmp_path / "new")) as store, store.database.write() as writing:
        assert writing.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"
        assert store.catalogue.models() == []
        assert {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "new").iterdir()} == {0o600}


@pytest.mark.parametrize(
    "url", ["postgresql://me:hunter2@127.0.0.1:{port}/x", "mysql://me:hunter2@127.0.0.1/x", "hunter2"]
)
def test_a_database_that_cannot_be_opened_gives_one_line_without_its_password(url):
    with pytest.raises(StartupError) as refusal:
        Store.open(Settings(database_url=url.format(port=free_port())))
    assert "hunter2" not in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_a_file_that_is_not_a_database_is_refused(tmp_path):
    (tmp_path / "slackwater.db").write_text("not a database " * 20)
    with pytest.raises(StartupError, match="not a database"):
        Store.open(Settings(data_dir=tmp_path))


def test_an_empty_file_is_never_called_up_to_date(tmp_path, capsys, caplog):
    (tmp_path / "slackwater.db").touch()
    settings = Settings(data_dir=tmp_path)
    assert "new installation" in list(doctor._store(settings))[1].text
    with pytest.raises(SlackwaterError, match="nothing to copy"):
        fleet.copy(Settings(data_dir=tmp_path, database_url=f"postgresql://127.0.0.1:{free_port()}/x"))
    fleet.migrate(settings)
    said = capsys.readouterr().out
    assert "was empty" in said and "up to date" not in said and "held no keys" in caplog.text
    fleet.migrate(settings)
    assert capsys.readouterr().out == "The database is up to date.\n"


def test_doctor_does_not_create_the_file_that_it_checks(tmp_path):
    (finding,) = doctor._store(Settings(database_url=f"sqlite:///{tmp_path / 'new.db'}", min_free_mb=0))
    assert ("will be created" in finding.text, list(tmp_path.iterdir())) == (True, [])


def assert_refused(settings, reason):
    for check in (fleet.migrate, lambda settings: list(doctor._store(settings))):
        with pytest.raises(StartupError, match=reason):
            check(settings)


def test_a_file_that_was_cut_short_is_refused(tmp_path, sqlite_template):
    whole = sqlite_template.read_bytes()
    for size in (50, 4096, len(whole) // 2, len(whole) - 4096):
        (tmp_path / "slackwater.db").write_bytes(whole[:size])
        assert_refused(Settings(data_dir=tmp_path), "malformed|not a database")


def test_the_wal_of_an_emptied_file_is_kept(tmp_path, sqlite_template):
    with Store(f"sqlite:///{shutil.copy(sqlite_template, tmp_path / 'running.db')}") as running:
        s.new_key(running)
        wal = shutil.copy(tmp_path / "running.db-wal", tmp_path / "slackwater.db-wal")
    (tmp_path / "slackwater.db").touch()
    assert_refused(Settings(data_dir=tmp_path), "holds data")
    assert wal.stat().st_size


def test_a_database_that_was_restored_in_part_is_refused(store, database_url):
    for damage, reason in (
        ("DROP TABLE results", "lacks the table results"),
        ("DELETE FROM alembic_version", "no sch"),
    ):
        with store.database.write() as connection:
            connection.exec_driver_sql(damage)
        assert_refused(Settings(database_url=database_url), reason)


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_an_upgrade_outlasts_a_deadlock_with_an_old_process(database_url):
    with Store(database_url) as old, Store(database_url) as new, ThreadPoolExecutor(1) as pool:
        with old.database.write() as connection:
            command.upgrade(alembic_config(connection), "0005")
        # PostgreSQL ends whichever of the two finds the deadlock. That is the upgrade, unless this thread is held up.
        with suppress(StoreUnavailable), old.database.write() as connection:
            connection.exec_driver_sql("SELECT * FROM ranges")
            upgrading = pool.submit(new.migrate)
            wait_for(lambda: s.waits_for_a_lock(old))
            connection.exec_driver_sql("UPDATE models SET turn = 1")
        assert upgrading.result().found == "0005"
        assert new.migrate().found == upgrading.result().newest
