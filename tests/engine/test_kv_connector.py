"""Two real engine loops, with this file in the place of their workers. A wrong block changes the model's answer."""

import itertools
import random

import pytest

from slackwater.core.models import BLOCK_TOKENS
from slackwater.core.requests import Tier
from slackwater.engine.inputs import Abort
from slackwater.engine.kv_connector import KVConnector
from slackwater.engine.messages import (
    EndImport,
    ExportBlocks,
    ImportBlocks,
    PrefillProgress,
    StartImport,
    TransferReply,
)
from tests.engine.harness import EchoRunner, Rig, expected_answer, request


class Replica(Rig):
    """Its staging buffer is a dict of blocks by position."""

    piece_blocks = 1

    def __init__(self, **options):
        super().__init__(**options)
        self.engine._kv_connector = KVConnector(self.scheduler, self, self.send)
        self.staging, self.replies, self.progress, self.written = {}, {}, [], 0

    def copy_out(self, block_ids, position):
        for at, block in enumerate(block_ids, position):
            self.staging[at] = [self.runner.cells[cell] for cell in cells_of(block)]

    def copy_in(self, block_ids, position):
        while launched := getattr(self.executor, "launched", None):  # A device runs a copy after what it already holds.
            launched.popleft()[1]()
        for at, block in enumerate(block_ids, position):
            self.runner.cells.update(zip(cells_of(block), self.staging[at], strict=True))
            self.written += 1

    def send(self, output):
        if isinstance(output, TransferReply):
            self.replies[output.id] = output
        elif isinstance(output, PrefillProgress):
            self.progress.append(output.computed_tokens)
        else:
            super().send(output)

    def ask(self, id, command):
        self.post(command)
        for _ in range(1000):
            self.step()
            if id in self.replies:
                return self.replies.pop(id)
        raise AssertionError("the command got no reply")


def cells_of(block):
    return [(layer, block, at) for layer in range(EchoRunner.LAYERS) for at in range(BLOCK_TOKENS)]


def prompt_of(blocks, seed=0):
    return random.Random(seed).choices(range(50), k=blocks * BLOCK_TOKENS + 5)


def live(id, prompt, new_tokens=3, salt=b"alice"):
    return request(id, prompt, new_tokens, Tier.SYNC, salt)


def computed_by(prefill, prompt, id=900, salt=b"alice"):
    wanted = live(id, prompt, 1, salt)
    wanted.for_export = True
    prefill.post(wanted)
    prefill.drain()
    return prefill


def stage(prefill, decode, hashes, position=0):
    count = prefill.ask(-1, ExportBlocks(-1, hashes, 0)).blocks
    decode.staging |= {position + at: prefill.staging[at] for at in range(count)}
    return count


def begin(decode, prompt, id=100, salt=b"alice"):
    return decode.ask(id, StartImport(live(id, prompt, 1, salt)))


@pytest.mark.parametrize("late", [False, True])
def test_only_missing_blocks_are_imported_and_the_request_computes_only_its_tail(late):
    prompt = prompt_of(6)
    prefill, decode = computed_by(Replica(late=late), prompt), Replica(late=late)
    assert prefill.progress == [64, 128, 192]
    decode.post(live(1, prompt[: 2 * BLOCK_TOKENS + 1], 1))
    decode.drain()
    _, held, hashes = begin(decode, prompt)
    assert (held, len(hashes), stage(prefill, decode, hashes[held:])) == (2, 6, 4)
    assert decode.ask(100, ImportBlocks(100, 4, 0)).blocks == 6
    decode.runner.steps.clear()
    decode.post(EndImport(100), live(2, prompt))
    decode.drain()
    assert (decode.tokens[2], decode.runner.steps[0], decode.written) == (expected_answer(prompt, 3), [(2, 5)], 4)
    assert decode.scheduler.blocks_in_use == 0


def test_another_accounts_hashes_find_nothing_on_either_replica():
    prompt = prompt_of(3)
    prefill, decode = computed_by(Replica(), prompt), Replica()
    decode.ask(100, ImportBlocks(100, stage(prefill, decode, begin(decode, prompt).hashes), 0))
    _, held, hashes = begin(decode, prompt, 101, b"bob")
    assert (decode.written, held, stage(prefill, decode, hashes)) == (3, 0, 0)


def test_an_export_stops_at_the_first_block_that_has_been_evicted():
    prompt = prompt_of(6)
    prefill, decode = computed_by(Replica(blocks=8), prompt), Replica()
    computed_by(prefill, prompt_of(3, seed=1), 901)
    assert stage(prefill, decode, begin(decode, prompt).hashes) == 4


def test_a_stream_gets_a_token_between_any_two_pieces(monkeypatch):
    monkeypatch.setattr("slackwater.engine.kv_connector._COPY_SHARE", 0)
    prompt = prompt_of(6)
    prefill, decode = computed_by(Replica(), prompt), Replica()
    decode.post(live(1, [1, 2], 100))
    stage(prefill, decode, begin(decode, prompt).hashes)
    decode.post(ImportBlocks(100, 6, 0))
    for pieces in range(1, 7):
        before = len(decode.tokens[1])
        decode.step()
        assert (decode.written, len(decode.tokens[1])) == (pieces, before + 1)


def test_an_import_preempts_a_queued_step_and_takes_its_blocks():
    prompt, queued = prompt_of(6), prompt_of(6, seed=1)
    prefill, decode = computed_by(Replica(), prompt), Replica(blocks=8)
    decode.post(request(1, queued, 20))
    decode.step(4)
    stage(prefill, decode, begin(decode, prompt).hashes)
    layers_run = decode.runner.layers_run
    decode.post(ImportBlocks(100, 6, 0), after_polls=1)
    decode.step(7)
    assert (decode.replies[100].blocks, decode.runner.layers_run) == (6, layers_run + 1)
    decode.post(EndImport(100))
    decode.drain()
    assert decode.tokens[1] == expected_answer(queued, 20)


def test_a_live_request_takes_the_blocks_of_an_import_and_never_the_reverse():
    prompt, other = prompt_of(6), prompt_of(5, seed=1)
    prefill, decode = computed_by(Replica(), prompt), Replica(blocks=8)
    stage(prefill, decode, begin(decode, prompt).hashes)
    assert decode.ask(100, ImportBlocks(100, 5, 0)).blocks == 5
    decode.post(live(1, other, 20, b"bob"))
    assert decode.ask(100, ImportBlocks(100, 1, 5)).blocks in (6, None)
    decode.step(5)
    assert (len(decode.scheduler.imports), bool(decode.tokens[1])) == (0, True)
    _, held, hashes = begin(decode, prompt, 101)
    assert decode.ask(101, ImportBlocks(101, stage(prefill, decode, hashes[held:]), 0)).blocks is None
    decode.drain()
    assert (decode.tokens[1], decode.scheduler.computed_tokens[Tier.SYNC]) == (
        expected_answer(other, 20),
        len(other) + 19,
    )


def test_a_live_request_that_would_not_fit_anyway_ends_no_import():
    prompt = prompt_of(3)
    prefill, decode = computed_by(Replica(), prompt), Replica(blocks=8)
    decode.post(live(1, prompt_of(4, seed=1), 20, b"bob"))
    stage(prefill, decode, begin(decode, prompt).hashes)
    assert decode.ask(100, ImportBlocks(100, 2, 0)).blocks == 2
    decode.post(live(2, prompt_of(5, seed=2), 2, b"bob"))
    decode.step(5)
    assert len(decode.scheduler.imports) == 1 and not decode.tokens[2]


def test_a_copy_that_runs_out_of_memory_caches_nothing():
    def fail(*_, **__):
        raise MemoryError

    prompt = prompt_of(3)
    prefill, decode = computed_by(Replica(), prompt), Replica()
    hashes = begin(decode, prompt).hashes
    prefill.copy_out = decode.copy_in = fail
    assert (stage(prefill, decode, hashes), decode.ask(100, ImportBlocks(100, 3, 0)).blocks) == (0, None)
    assert (decode.scheduler.block_manager.find(hashes), decode.scheduler.blocks_in_use) == ([], 0)


@pytest.mark.parametrize("seed", range(25))
def test_any_mix_of_imports_and_requests_gives_right_answers_and_leaks_no_block(seed):
    rng, ids, positions = random.Random(seed), itertools.count(1), itertools.count(0, 10)
    prefill, decode = Replica(blocks=rng.choice([8, 40])), Replica(blocks=rng.randint(8, 20), late=seed % 2)
    decode.piece_blocks, prefill.piece_blocks = rng.randint(1, 3), rng.randint(1, 3)
    expected = {}

    def new_prompt():
        return prompt_of(5, rng.randrange(3))[: rng.randint(1, 160)] + prompt_of(0, rng.random())

    def submit(prompt, tier, salt):
        id, count = next(ids), rng.randint(1, 30)
        decode.post(request(id, prompt, count, tier, salt), after_polls=rng.randrange(3))
        expected[id] = expected_answer(prompt, count)

    def transfer(prompt, salt):
        decode.post(StartImport(live(id := next(ids), prompt, 1, salt)))
        while id not in decode.replies:
            yield
        _, held, hashes = decode.replies.pop(id)
        computed_by(prefill, prompt, id, salt)
        while held is not None and held < len(hashes) and rng.random() > 0.1:
            yield
            if not (count := stage(prefill, decode, hashes[held : held + rng.randint(1, 4)], at := next(positions))):
                break
            decode.post(ImportBlocks(id, count, at))
            if rng.random() < 0.1:  # The client leaves in the middle of a copy.
                break
            while id not in decode.replies:
                yield
            held = decode.replies.pop(id).blocks
        decode.post(EndImport(id))
        submit(prompt, Tier.SYNC, salt)

    transfers = []
    for turn in range(2000):
        if turn < 150 and (choice := rng.random()) < 0.25:
            salt = rng.choice([b"alice", b"bob"])
            if choice < 0.12:
                transfers.append(transfer(new_prompt(), salt))
            elif choice < 0.22:
                submit(new_prompt(), rng.choice(list(Tier)), salt)
            elif running := list(decode.scheduler.sequences):
                decode.post(Abort(aborted := rng.choice(running)))
                expected.pop(aborted, None)
        transfers = [each for each in transfers if next(each, "ended") is None]
        decode.step()
        if turn >= 150 and not transfers:
            break
    decode.drain()
    decode.step(20)
    assert {id: decode.tokens[id] for id in expected} == expected
    assert (transfers, decode.scheduler.blocks_in_use, decode.written > 0) == ([], 0, True)
    assert not any(block.ref_count for block in decode.scheduler.block_manager.blocks)
