"""The fault trial with poisonous items and a rolling upgrade. `make test-all` and benchmarks/ share it."""

import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.revisions import Code
from tests.fleet.faults import FAULTS, LEASE_S, Fault, Trial
from tests.fleet.poisoned import KILLED, KILLS_ENGINE, KILLS_WORKER, UNSTORABLE
from tests.fleet.processes import Member
from tests.fleet.upgrade import OldFleet
from tests.support.services import wait_for

POISONS = (KILLS_ENGINE, KILLS_WORKER, UNSTORABLE)
_POISON_S = 240
"""A poisonous item takes several workers with it, and each item that they held then runs alone."""


class Soak(Trial):
    def __init__(self, folder: Path, seed: int, stack: ExitStack, old: Code, largest_batch: int) -> None:
        super().__init__(folder, seed, stack, "tests.fleet.poisoned", make_fleet=partial(OldFleet, code=old))
        self.largest_batch, self.poisons = largest_batch, POISONS
        self.schemas = [self._schema()]
        """The database's revision at the start, and after the migration."""
        self.deaths: Counter[str] = Counter()
        """How many workers each poison ended."""

    def schedule(self, rounds: int) -> list[Fault]:
        """Every fault on the old code, the upgrade, and then `rounds` of every fault and poison on the new code.

        An old process refuses to start on the new schema, so the faults during the upgrade kill none.
        """
        *first, last = (partial(Soak.upgrade, member=each) for each in (*self.tasks, *self.gateways, *self.workers))
        upgrade = [Soak.migrate, *first, Trial.freeze_worker, Trial.restart_postgres, last]
        poisons = [partial(Soak.poison, prompt=prompt) for prompt in POISONS]
        return [*self.shuffled(FAULTS), *upgrade, *self.shuffled([*FAULTS, *poisons] * rounds)]

    def migrate(self) -> None:
        done = self.fleet.command("migrate")
        assert done.returncode == 0, done.stderr
        self.schemas.append(self._schema())

    def upgrade(self, member: Member) -> None:
        if not member.running:
            self.problems.append(f"Ended before its upgrade: {member.log.name}, with {member.log.read_text()[-2000:]}")
        self.fleet.upgrade(member)

    def poison(self, prompt: str) -> None:
        """Submit one poisonous item among ordinary ones, and restart the workers that it ends until it has failed."""
        prompts = [next(self._prompts) for _ in range(20)]
        prompts.insert(self.random.randrange(len(prompts)), prompt)
        request_id = self._submit(prompts, 0)

        def restart_workers() -> bool:
            """True if all of them are up."""
            for worker in self.workers:
                if worker.process.poll() == KILLED:
                    self.deaths[prompt] += 1
                    worker.launch()
            return all(worker.running and worker.ready and self._live_id(worker) for worker in self.workers)

        wait_for(lambda: restart_workers() and request_id in self.announced, _POISON_S)
        time.sleep(LEASE_S)  # The last engine's death is stored a moment before its worker leaves.
        wait_for(restart_workers)
        if (self.deaths[prompt] == 0) != (prompt == UNSTORABLE):
            self.problems.append(f"The item {prompt} ended {self.deaths[prompt]} workers.")

    def _schema(self) -> str:
        with self.store.database.read() as connection:
            return connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar_one()
