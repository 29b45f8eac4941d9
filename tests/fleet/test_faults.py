from tests.fleet.faults import FAULTS, Trial, trial


def test_ten_thousand_items_survive_every_fault(tmp_path):
    with trial(tmp_path, seed=1) as fleet:
        assert fleet.run(10_000, FAULTS) == []
        assert sum(map(len, fleet.acknowledged.values())) >= 10_000
        assert fleet.sync_answers > 0


def test_the_checker_fails_when_fencing_is_switched_off(tmp_path):
    with trial(tmp_path, seed=1, worker_module="tests.fleet.unfenced") as fleet:
        # The primary key is a second guard, which would crash the stale worker instead of storing its result.
        with fleet.store.database.write() as connection:
            connection.exec_driver_sql("ALTER TABLE results DROP CONSTRAINT pk_results")
        problems = fleet.run(300, [Trial.freeze_worker], patience_s=20)
    assert any(problem.startswith("Wrong results") for problem in problems), problems
