import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import sqlalchemy as sa

from slackwater.core.errors import Failure, Kind, RequestError
from slackwater.core.models import Controls, ModelInfo
from slackwater.core.requests import GenerateRequest, Sampling
from slackwater.core.settings import Settings
from slackwater.store import Store, tables
from slackwater.store.types import BatchStatus, NewItem
from slackwater.workers import heartbeat, held_items, puller
from slackwater.workers.gate import policy
from slackwater.workers.gate.policy import Reading
from slackwater.workers.main import EngineDied
from tests.store.support import new_worker
from tests.support.scripted import ScriptedBackend, ScriptedProbe, worker_thread
from tests.support.services import Postgres, wait_for


class Rig:
    def __init__(self, store, settings):
        self.store, self.settings = store, settings
        store.catalogue.register(ModelInfo("m", 64))
        self.key, _ = store.keys.create("tester")

    def worker(self, backend, probe=None, **settings):
        return worker_thread(replace(self.settings, **settings), self.store, backend, probe)

    @contextmanager
    def worker_process(self, **settings):
        given = {"model": "m", "database_url": self.settings.store_url, "data_dir": self.settings.data_dir, **settings}
        environment = os.environ | {f"SLACKWATER_{name.upper()}": str(value) for name, value in given.items()}
        command, root = [sys.executable, "-m", "tests.support.scripted"], Path(__file__).parents[2]
        with subprocess.Popen(command, cwd=root, env=environment, stdout=subprocess.PIPE) as process:
            try:
                assert process.stdout.readline() == b"ready\n"
                yield process
            finally:
                process.kill()

    def submit(self, prompts, n=1):
        items = (NewItem(GenerateRequest(text=text, sampling=Sampling(n=n))) for text in prompts)
        return self.store.ingest.submit(self.key, "m", items).id

    def set_controls(self, **controls):
        self.store.catalogue.set_controls("m", Controls(**controls))

    def get(self, batch):
        return self.store.batches.get(self.key.account, batch)

    def answers(self, batch):
        """Each item's text or kind of failure, once the batch has ended."""
        wait_for(lambda: self.get(batch).status is BatchStatus.ENDED)
        outcomes = [result.outcome for result in self.store.batches.results_in_order(self.key.account, batch)]
        assert len(outcomes) == self.get(batch).total
        return [each.kind if isinstance(each, Failure) else each.choices[0].text for each in outcomes]


class Spy:
    """Records what a real method was given and what it returned."""

    def __init__(self, monkeypatch, owner, name):
        self.calls = []
        method = getattr(owner, name)

        def record(*arguments):
            self.calls.append((arguments, returned := method(*arguments)))
            return returned

        monkeypatch.setattr(owner, name, record)

    def wait(self, more):
        count = len(self.calls) + more
        wait_for(lambda: len(self.calls) >= count)


@pytest.fixture
def rig(store, database_url, tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "HEARTBEAT_S", 0.03)
    return Rig(store, Settings(data_dir=tmp_path, database_url=database_url))


@pytest.fixture
def heartbeats(rig, monkeypatch):
    return Spy(monkeypatch, rig.store.workers, "heartbeat")


def numbered(count, word="item"):
    return [f"{word} {number:05}" for number in range(count)]


def test_the_doorbell_starts_a_small_batch_in_one_claim(rig, monkeypatch, heartbeats):
    monkeypatch.setattr(puller, "CLAIM_EVERY_S", 3600)
    claims, backend = Spy(monkeypatch, rig.store.queue, "claim"), ScriptedBackend(slots=32)
    with rig.worker(backend):
        heartbeats.wait(2)
        assert rig.answers(rig.submit(numbered(32))) == numbered(32)
    assert [len(items) for _, items in claims.calls if items] == [32]
    assert backend.most_active == 32


def test_one_long_prompt_fails_alone_and_is_not_retried(rig):
    backend = ScriptedBackend(context_length=64)
    with rig.worker(backend):
        assert rig.answers(rig.submit(["a", "fig " * 500, "c"])) == ["a", Kind.CONTEXT_LENGTH_EXCEEDED, "c"]
    assert len(backend.seen) == 3


def test_a_bug_in_the_backend_fails_only_its_item(rig):
    with rig.worker(ScriptedBackend(reply=lambda prompt: {"known": "fine"}[prompt])):
        assert rig.answers(rig.submit(["known", "unknown"])) == ["fine", Kind.INTERNAL]


def test_cancel_keeps_finished_items_and_frees_the_slots(rig):
    backend = ScriptedBackend(slots=2)
    with rig.worker(backend):
        batch = rig.submit(["a", "b", "c !block", "d !block", "e", "f"])
        wait_for(lambda: rig.get(batch).succeeded == 2 and backend.active == 2)
        rig.store.batches.cancel(rig.key.account, batch)
        wait_for(lambda: backend.active == 0)
        assert rig.answers(batch) == ["a", "b", *[Kind.CANCELLED] * 4]
        assert rig.answers(rig.submit(["next"])) == ["next"]
    assert len(backend.seen) == 5


def test_results_are_stored_many_at_a_time_while_only_a_few_items_are_held(rig, monkeypatch, heartbeats):
    writes, backend = Spy(monkeypatch, rig.store.queue, "complete"), ScriptedBackend(slots=16)
    prompts = [*numbered(250, "early"), *numbered(16, "middle !block"), *numbered(234, "rest")]
    batch = rig.submit(prompts)
    with rig.worker(backend):
        wait_for(lambda: rig.get(batch).succeeded == 250)
        heartbeats.wait(2)
    assert 16 <= len(heartbeats.calls[-1][0][1]) <= 20
    assert len([accepted for _, accepted in writes.calls if accepted]) < 125
    restarted = ScriptedBackend(slots=16)
    restarted.release()
    with rig.worker(restarted):
        assert rig.answers(batch) == prompts
    assert sorted(restarted.prompts) == prompts[250:]


def test_a_killed_workers_items_are_finished_by_its_successor_and_none_is_redone(rig):
    prompts = [*numbered(7, "early"), *numbered(13, "late !block")]
    batch = rig.submit(prompts)
    with rig.worker_process(slots=4):
        wait_for(lambda: rig.get(batch).succeeded == 7)
    backend = ScriptedBackend()
    backend.release()
    with rig.worker(backend, lease_s=3600):
        assert rig.answers(batch) == prompts
    assert sorted(backend.prompts) == prompts[7:]


def test_a_worker_frozen_past_its_lease_loses_its_items_and_goes_on_working(rig, tmp_path):
    batch = rig.submit(["a", "b !block"])
    with rig.worker_process(slots=1, lease_s=1) as frozen:
        wait_for(lambda: rig.get(batch).succeeded == 1)
        # Holding the write lock keeps it from being frozen inside a write of its own.
        with rig.store.database.write():
            frozen.send_signal(signal.SIGSTOP)
            os.waitpid(frozen.pid, os.WUNTRACED)
        wait_for(rig.store.queue.release_dead_leases)
        with rig.worker(ScriptedBackend(reply=lambda _: "rescued"), data_dir=tmp_path / "other"):
            assert rig.answers(batch) == ["a", "rescued"]
        frozen.send_signal(signal.SIGCONT)
        assert rig.answers(rig.submit(["c"])) == ["c"]


def test_an_unhealthy_backend_lets_its_lease_run_out_and_its_late_result_is_refused(rig, tmp_path, monkeypatch):
    writes, stale = Spy(monkeypatch, rig.store.queue, "complete"), ScriptedBackend()
    with rig.worker(stale, lease_s=0.5):
        batch = rig.submit(["late !block"])
        wait_for(lambda: stale.active)
        stale.healthy = False
        wait_for(rig.store.queue.release_dead_leases)
        stale.release()
        wait_for(lambda: any(outcomes and not accepted for (outcomes,), accepted in writes.calls))
        with rig.worker(ScriptedBackend(reply=lambda _: "fresh"), data_dir=tmp_path / "other"):
            assert rig.answers(batch) == ["fresh"]


def test_an_item_that_kills_the_engine_is_retried_then_run_alone_then_failed(rig):
    batch = rig.submit(["a b c d e f", "b !die", "c d e f g h"])
    for _ in range(3):
        with rig.worker(backend := ScriptedBackend()) as outcome:
            assert isinstance(outcome.exception(timeout=60), EngineDied)
    assert backend.most_active == 1
    with rig.worker(ScriptedBackend()):
        assert rig.answers(batch) == ["a b c d e f", Kind.ENGINE_DIED, "c d e f g h"]


def on_two_ranks(backend):
    status = backend.status
    backend.status = lambda: replace(status(), ranks=("GPU 0", "GPU 1"))
    return backend


def test_a_lost_rank_spends_no_attempt_and_an_item_that_always_kills_one_still_ends(rig):
    batch = rig.submit(["a b c d e f", "b !die", "c d e f g h"])
    for _ in range(5):
        with rig.worker(on_two_ranks(ScriptedBackend())) as outcome:
            assert isinstance(outcome.exception(timeout=60), EngineDied)
        with rig.store.database.read() as connection:
            assert connection.scalar(sa.select(sa.func.max(tables.items.c.crashes))) == 0
    with rig.worker(on_two_ranks(ScriptedBackend())):
        assert rig.answers(batch) == ["a b c d e f", Kind.ENGINE_DIED, "c d e f g h"]


def test_live_requests_that_kill_the_engine_fail_no_item(rig):
    batch = rig.submit(["a !block", "b !block"])
    for _ in range(5):
        with rig.worker(backend := ScriptedBackend()) as outcome:
            wait_for(lambda backend=backend: backend.active)
            backend.live_work = True
            backend.kill()
            assert isinstance(outcome.exception(timeout=60), EngineDied)
    with rig.worker(ScriptedBackend(reply=lambda _: "done")):
        assert rig.answers(batch) == ["done", "done"]


def test_an_item_that_kills_the_engine_ends_under_constant_live_traffic(rig):
    batch = rig.submit(["!die"])
    for _ in range(3):
        backend = ScriptedBackend()
        backend.piggybacks = True
        with rig.worker(backend) as outcome:
            assert isinstance(outcome.exception(timeout=60), EngineDied)
    assert rig.get(batch).failed == 1


def test_the_store_knows_which_item_runs_alone_and_has_the_results_before_it(rig):
    batch = rig.submit(["before", "poison !block", "after"])
    for _ in range(3):
        rig.store.queue.claim(new_worker(rig.store, "killed"), 3)
    rig.store.workers.deregister(new_worker(rig.store, "killed"))
    with rig.worker(backend := ScriptedBackend()):
        wait_for(lambda: backend.prompts == ["before", "poison !block"])
        assert rig.get(batch).succeeded == 1
        with rig.store.database.read() as connection:
            leased = sa.select(tables.items.c.number, tables.items.c.alone_token).where(tables.IS_LEASED)
            assert sorted(connection.execute(leased)) == [(1, 4), (2, None)]


@pytest.mark.slow
def test_an_item_that_kills_its_workers_process_fails_alone(rig):
    prompts = ["a b c", "!exit", "d e f"]
    batch = rig.submit(prompts)
    for _ in range(5):
        with rig.worker_process(slots=4) as process:
            assert process.wait(60) == 1
    with rig.worker_process(slots=4):
        assert rig.answers(batch) == ["a b c", Kind.ENGINE_DIED, "d e f"]


def test_heartbeats_go_on_while_a_write_of_results_is_blocked(rig, monkeypatch, heartbeats):
    blocked, unblock, complete = threading.Event(), threading.Event(), rig.store.queue.complete

    def complete_late(outcomes):
        if outcomes:
            blocked.set()
            unblock.wait(120)
        return complete(outcomes)

    monkeypatch.setattr(rig.store.queue, "complete", complete_late)
    with rig.worker(backend := ScriptedBackend()):
        done, cancelled = rig.submit(["a"]), rig.submit(["b !block"])
        try:
            assert blocked.wait(60)
            heartbeats.wait(3)
            rig.store.batches.cancel(rig.key.account, cancelled)
            wait_for(lambda: backend.active == 0)
        finally:
            unblock.set()
        assert rig.answers(done) == ["a"]


def test_a_claim_whose_reply_was_lost_runs_in_the_end(rig):
    rig.set_controls(paused=True)
    batch = rig.submit(["a"])
    with rig.worker(ScriptedBackend()):
        assert rig.store.queue.claim(rig.store.workers.live()[0], 1)
        with rig.store.database.write() as connection:
            connection.execute(tables.items.update().values(claimed_at=time.time() - 3600))
        rig.set_controls()
        assert rig.answers(batch) == ["a"]


def test_slots_are_counted_in_sequences(rig, heartbeats):
    rig.submit(numbered(12, "!block"), n=4)
    with rig.worker(backend := ScriptedBackend(slots=8)):
        wait_for(lambda: backend.active >= 2)
        heartbeats.wait(3)
    assert backend.most_active == 2


def test_items_that_keep_failing_keep_out_no_other_work(rig, monkeypatch):
    backend = ScriptedBackend(slots=2)
    status = backend.status
    monkeypatch.setattr(backend, "status", lambda: replace(status(), failing_sequences=min(backend.active, 10)))
    rig.submit([*numbered(10, "!block"), "good"])
    with rig.worker(backend):
        wait_for(lambda: "good" in backend.prompts)


def test_a_full_disk_on_the_worker_costs_no_item(rig, monkeypatch):
    monkeypatch.setattr(held_items, "_UNAVAILABLE_WAIT_S", 0.01)

    def reply(prompt):
        if len(backend.seen) <= 4:
            raise RequestError(Kind.UNAVAILABLE, "The worker cannot write an image: No space left on device.")
        return prompt

    with rig.worker(backend := ScriptedBackend(reply=reply)):
        assert rig.answers(rig.submit(["one"])) == ["one"]


def test_an_idle_worker_ends_when_its_engine_dies(rig):
    with rig.worker(backend := ScriptedBackend()) as outcome:
        backend.kill()
        assert isinstance(outcome.exception(timeout=60), EngineDied)
    assert rig.store.workers.live() == []


def test_clean_stops_never_use_up_an_item(rig, tmp_path):
    batch = rig.submit(["a !block"])
    for number in range(4):
        backend = ScriptedBackend()
        with rig.worker(backend, data_dir=tmp_path / str(number), lease_s=3600):
            wait_for(lambda backend=backend: backend.active)
    with rig.worker(ScriptedBackend(reply=lambda _: "done")):
        assert rig.answers(batch) == ["done"]


def test_nothing_is_claimed_while_paused_and_the_cap_holds_after(rig, heartbeats):
    rig.set_controls(paused=True)
    batch, backend = rig.submit(numbered(6)), ScriptedBackend()
    with rig.worker(backend):
        heartbeats.wait(3)
        assert rig.get(batch).status is BatchStatus.QUEUED
        rig.set_controls(max_queued=2, slack=0.5)
        assert rig.answers(batch) == numbered(6)
    assert (backend.most_active, backend.controls) == (2, Controls(max_queued=2, slack=0.5))


def test_a_closed_gate_pauses_running_items_and_claims_no_more(rig, monkeypatch, heartbeats):
    monkeypatch.setattr(policy, "CLOSE_AFTER_S", 0)
    monkeypatch.setattr(policy, "OPEN_AFTER_S", 0)
    backend, probe = ScriptedBackend(), ScriptedProbe()
    with rig.worker(backend, probe):
        running = rig.submit(["a !block"])
        wait_for(lambda: backend.active)
        probe.reading = Reading(0.9, 0.9)
        wait_for(lambda: backend.controls.paused)
        backend.release()
        waiting = rig.submit(["b"])
        heartbeats.wait(5)
        assert (rig.get(running).succeeded, rig.get(waiting).status) == (0, BatchStatus.QUEUED)
        probe.reading = Reading(0.0, 0.0)
        assert rig.answers(running) + rig.answers(waiting) == ["a !block", "b"]
    assert len(backend.seen) == 2


def test_items_that_make_no_progress_go_back_except_the_one_that_waits_for_its_share(rig, monkeypatch, tmp_path):
    starved = ScriptedBackend(slots=8)
    with rig.worker(starved):
        batch = rig.submit(numbered(5, "!block"))
        wait_for(lambda: starved.active == 5)
        looks = Spy(monkeypatch, rig.store.workers, "live")
        monkeypatch.setattr(puller, "STALL_S", 0.2)
        wait_for(lambda: len(looks.calls) >= 2)
        assert starved.active == len(starved.seen) == 5, "with nobody else to run them, they stay"
        with rig.worker(ScriptedBackend(reply=lambda _: "elsewhere"), data_dir=tmp_path / "other"):
            wait_for(lambda: rig.get(batch).succeeded == 4)
            rig.set_controls(paused=True)
            wait_for(lambda: starved.active == 0)
        starved.release()
        rig.set_controls()
        assert rig.answers(batch) == ["!block 00000", *["elsewhere"] * 4]


def test_items_stay_with_a_hung_engine_until_they_are_blamed_for_it(rig, monkeypatch, tmp_path, heartbeats):
    monkeypatch.setattr(puller, "STALL_S", 0)
    crashes, hung, other = Spy(monkeypatch, rig.store.queue, "report_crash"), ScriptedBackend(), ScriptedBackend()
    hung.stuck = True
    with rig.worker(hung) as outcome:
        rig.submit(numbered(3, "!block"))
        wait_for(lambda: hung.active == 3)
        with rig.worker(other, data_dir=tmp_path / "other"):
            heartbeats.wait(10)
            assert other.seen == []
            hung.kill()
            assert isinstance(outcome.exception(timeout=60), EngineDied)
    assert sum(len(leases) for (leases,), _ in crashes.calls) == 3


def test_a_new_replica_gets_the_items_that_wait_for_a_slot_on_an_old_one(rig, monkeypatch, tmp_path):
    monkeypatch.setattr(puller, "RESERVE_S", 0.2)
    old = ScriptedBackend(slots=8)
    with rig.worker(old):
        batch = rig.submit(numbered(10, "!block"))
        wait_for(lambda: old.active == 8)
        with rig.worker(ScriptedBackend(reply=lambda _: "new"), data_dir=tmp_path / "new"):
            wait_for(lambda: rig.get(batch).succeeded == 2)
        old.release()
        assert rig.answers(batch) == [*numbered(8, "!block"), "new", "new"]


def test_idle_replicas_split_a_batch_that_one_could_take_whole(rig, monkeypatch, tmp_path):
    monkeypatch.setattr(puller, "SHARE_S", 3600)
    backends = [ScriptedBackend(slots=32), ScriptedBackend(slots=32)]
    with rig.worker(backends[0]), rig.worker(backends[1], data_dir=tmp_path / "other"):
        rig.submit(numbered(12, "!block"))
        wait_for(lambda: [backend.active for backend in backends] == [6, 6])


def test_results_outlast_a_database_outage(tmp_path, caplog):
    with Postgres() as server:
        settings, backend = Settings(data_dir=tmp_path, database_url=server.url("postgres")), ScriptedBackend()
        with Store.open(settings) as store:
            rig = Rig(store, settings)
            with rig.worker(backend):
                batch = rig.submit(numbered(3, "!block"))
                wait_for(lambda: backend.active == 3)
                server.stop()
                backend.release()
                wait_for(lambda: backend.active == 0 and "results are kept" in caplog.text)
                server.start()
                assert rig.answers(batch) == numbered(3, "!block")
    assert len(backend.seen) == 3
