"""What 73b6fa9 left on disk, opened by today's code. The expected answers are that release's own."""

import pytest
import sqlalchemy as sa

from tests.release.installation import connect, differences, opened, recorded, restore
from tests.support.services import wait_for


def test_the_data_fills_every_column_and_holds_every_format_and_state(database_url):
    restore(database_url)
    engine, schema = sa.create_engine(database_url.replace("postgresql:", "postgresql+psycopg:")), sa.MetaData()
    schema.reflect(engine)
    engine.dispose()
    with connect(database_url) as database:

        def values(table, column):
            rows = database.execute(f'SELECT "{column}" FROM {table} WHERE "{column}" IS NOT NULL').fetchall()
            return [value for (value,) in rows]

        columns = [(table.name, column.name) for table in schema.tables.values() for column in table.columns]
        assert len(schema.tables) == 25 and [each for each in columns if not values(*each)] == []
        assert {body[0] for body in values("payloads", "body")} == {1, 3, 4}
        assert {body[0] for body in values("results", "body")} == {2, 3, 5}
        assert set(values("batches", "state")) == {"staging", "validating", "queued", "running", "ended", "abandoned"}
        assert set(values("batches", "ending")) == {"cancelled", "expired", "invalid"}
        assert set(values("deliveries", "state")) == {"waiting", "handed_out", "sending", "delivered", "failed"}


def test_everything_reads_back_and_a_repeated_submit_finds_its_batch(database_url, tmp_path):
    answers = recorded(database_url, "read")
    with opened(database_url, tmp_path, validating=False) as site:
        dashboard = site.portable({"history": site.get("history"), "replica": site.get("overview")["replicas"][0]})
        expected = recorded(database_url, "dashboard")
        # That release showed 37.5% idle beside a utilization of 75%.
        expected["history"]["whole"] |= {"others": pytest.approx(0.25), "idle": pytest.approx(0.25)}
        assert list(differences(expected, dashboard)) == []
        assert list(differences(answers, {question: site.ask(question) for question in answers})) == []


def test_unfinished_items_run_once_and_pending_webhooks_are_delivered(database_url, tmp_path):
    answers, webhooks = recorded(database_url, "finished"), recorded(database_url, "webhooks")
    with opened(database_url, tmp_path) as site, connect(database_url) as database:
        assert site.finish() == answers.pop("prompts")
        assert list(differences(answers, {question: site.ask(question) for question in answers})) == []
        assert list(differences(webhooks, site.webhooks())) == []
        wait_for(lambda: not database.execute("SELECT 1 FROM batches WHERE state = 'staging'").fetchall())


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_interrupted_runs_resume_and_submit_no_row_again(database_url, tmp_path):
    with opened(database_url, tmp_path) as site:
        site.store.queue.release_dead_leases()  # No tasks process runs here to do it.
        site.finish_batches()
        assert list(differences(recorded(database_url, "jobs"), site.resume_jobs())) == []
