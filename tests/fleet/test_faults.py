from contextlib import ExitStack

import pytest

from benchmarks.revisions import BASELINE, export
from tests.fleet.faults import FAULTS, Trial, trial
from tests.fleet.soak import Soak


def test_ten_thousand_items_survive_every_fault(tmp_path):
    with trial(tmp_path, seed=1) as fleet:
        assert fleet.run(10_000, fleet.shuffled(FAULTS)) == []
        assert sum(map(len, fleet.acknowledged.values())) >= 10_000
        assert fleet.sync_answers > 0


def test_the_checker_fails_when_fencing_is_switched_off(tmp_path):
    with trial(tmp_path, seed=1, worker_module="tests.fleet.unfenced", copies=1) as fleet:
        # The primary key is a second guard, which would crash the stale worker instead of storing its result.
        with fleet.store.database.write() as connection:
            connection.exec_driver_sql("ALTER TABLE results DROP CONSTRAINT pk_results")
        problems = fleet.run(300, [Trial.freeze_worker], patience_s=20)
    assert any(problem.startswith("Wrong results") for problem in problems), problems


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_only_poisonous_items_fail_through_every_fault_and_a_rolling_upgrade(tmp_path):
    with ExitStack() as stack:
        soak = Soak(tmp_path, 1, stack, export(BASELINE), largest_batch=250)
        assert soak.run(10_000, soak.schedule(rounds=1)) == []
    before, after = soak.schemas
    assert before < after
