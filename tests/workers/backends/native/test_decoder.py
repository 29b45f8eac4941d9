"""The native backend over a real engine process and the real model."""

import asyncio
import contextvars
import json
import socket
import subprocess
import sys
from contextlib import aclosing

import jsonschema
import psutil
import pytest

from slackwater.core.errors import Kind, RequestError
from slackwater.core.models import Controls
from slackwater.core.requests import GenerateRequest, Sampling, Tier, Tool, Tools
from slackwater.core.results import Generation, Usage
from slackwater.core.settings import FIRST_RUN_MODEL, Settings
from slackwater.engine.models.checkpoint import fetch
from slackwater.workers.backends.native.decoder import NativeBackend
from slackwater.workers.backends.partial_usage import PartialUsage
from tests.support.schemas import SLOW_PATTERN

COUNTING = "1, 2, 3, 4, 5,"
COMMA = 28


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    ours, theirs = socket.socketpair()
    with theirs:
        code = f"from slackwater.engine.process import run; run({theirs.fileno()})"
        engine = subprocess.Popen([sys.executable, "-c", code], pass_fds=[theirs.fileno()])
    settings = Settings(data_dir=tmp_path_factory.mktemp("native"), device="cpu", threads=1, kv_cache_mb=12, slots=3)
    with asyncio.Runner() as runner:
        try:
            yield runner, runner.run(NativeBackend.connect(ours, fetch(FIRST_RUN_MODEL), settings)), engine
        finally:
            engine.kill()
            engine.wait()


@pytest.fixture
def ask(native):
    runner, backend, _ = native

    def ask(text=COUNTING, account="a", tier=Tier.SYNC, messages=None, fields=None, **sampling):
        sampling = Sampling(**{"temperature": 0, "max_tokens": 9} | sampling)
        request = GenerateRequest(messages, None if messages else text, sampling=sampling, **fields or {})

        async def collect():
            return Generation.from_deltas([delta async for delta in backend.generate(request, tier, account)])

        return runner.run(collect())

    return ask


def test_an_answer_ends_at_its_limit_its_stop_string_or_its_own_end(ask):
    def ending(generation):
        return generation.choices[0].text, generation.choices[0].finish_reason

    assert ending(ask()) == (" 6, 7, 8,", "length")
    assert ending(ask(stop=("7, 8", "never"))) == (" 6, ", "stop")
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    assert ending(ask(messages=chat, max_tokens=None)) == ("The capital of France is Paris.", "stop")
    assert ask(messages=chat, max_tokens=20, ignore_eos=True).usage.completion_tokens == 20


def test_seeded_choices_differ_from_each_other_and_repeat_in_either_tier(ask):
    first, again = (
        ask("Once upon a time", tier=tier, temperature=1.2, seed=5, n=4) for tier in (Tier.SYNC, Tier.BATCH)
    )
    assert first == again
    assert len({choice.text for choice in first.choices}) == 4
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (4, 36)


def test_logprobs_spell_the_answer(ask):
    (choice,) = ask(logprobs=2).choices
    assert "".join(entry.token for entry in choice.logprobs) == choice.text
    assert all(entry.top[0] == (entry.token, entry.logprob) and len(entry.top) == 2 for entry in choice.logprobs)


def test_the_stop_string_that_ended_a_choice_is_named(ask):
    assert [ask(stop=stop).choices[0].stop_sequence for stop in [("8", " 7"), ("never",)]] == [" 7", None]


def test_stop_token_ids_end_an_answer_and_min_tokens_puts_every_ending_off(ask):
    def ending(**options):
        (choice,) = (generation := ask(**options)).choices
        return choice.text, choice.finish_reason, generation.usage.completion_tokens

    assert ending(stop_token_ids=(COMMA,), ignore_eos=True) == (" 6", "stop", 3)
    assert ending(stop_token_ids=(COMMA,), min_tokens=2) == (" 6", "stop", 3)
    text, _, tokens = ending(stop_token_ids=(COMMA,), min_tokens=3)
    assert "," not in text and tokens > 3
    assert ending(stop=(",",), min_tokens=3) == (" 6, 7", "stop", 6)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    assert ending(messages=chat, min_tokens=12, max_tokens=12)[1:] == ("length", 12)


def test_a_schema_outranks_stop_token_ids_and_min_tokens(ask):
    schema = {"const": [1, 2]}
    (choice,) = ask(fields={"schema": schema}, stop_token_ids=(COMMA,), min_tokens=40, max_tokens=60).choices
    assert (json.loads(choice.text), choice.finish_reason) == ([1, 2], "stop")


def test_free_text_beside_a_strict_tool_still_stops(ask):
    tools = Tools((Tool("add", "Adds.", {"type": "object", "properties": {}}, strict=True),))
    commas = {"messages": [{"role": "user", "content": "Hi"}], "fields": {"tools": tools}, "logit_bias": {COMMA: 100}}
    for stop in ({"stop": (",",)}, {"stop_token_ids": (COMMA,)}):
        assert ask(**commas, **stop).usage.completion_tokens == 1


def test_the_bytes_of_tokens_spell_a_character_that_none_has_whole(ask):
    (choice,) = ask(fields={"schema": {"const": "🦩"}}, logprobs=1).choices
    assert b"".join(entry.chosen.to_bytes() for entry in choice.logprobs) == choice.text.encode()
    assert json.loads(choice.text) == "🦩"


@pytest.mark.parametrize("tier", [Tier.SYNC, Tier.BATCH])
def test_an_echoed_prompt_has_the_log_probabilities_that_its_tokens_had_as_an_answer(ask, tier):
    start, account = " ".join([COUNTING] * 5), f"echo {tier}"
    (answer,) = ask(start, account, logprobs=2).choices
    echoed = ask(start + answer.text, account, tier, fields={"echo": True}, logprobs=2, max_tokens=2, n=2)
    length = echoed.usage.prompt_tokens
    assert echoed.choices[0] == echoed.choices[1] and echoed.usage == Usage(length, 0, 4)
    entries = echoed.choices[0].logprobs
    assert [entry.unscored for entry in entries] == [True] + [False] * (length + 1)
    assert "".join(entry.token for entry in entries) == echoed.choices[0].text
    for ours, generated in zip(entries[length - 9 : length], answer.logprobs, strict=True):
        assert (ours.token, ours.top[0][0]) == (generated.token, generated.top[0][0])
        assert ours.logprob == pytest.approx(generated.logprob, abs=0.1)


@pytest.mark.parametrize("logprobs", [None, 0])
def test_with_no_tokens_to_generate_an_echo_is_the_prompt_alone(ask, logprobs):
    generation = ask(None, fields={"echo": True, "token_ids": [1, 504, COMMA]}, logprobs=logprobs, max_tokens=0, n=2)
    assert generation.usage == Usage(3, 0, 0)
    assert [(each.text, each.finish_reason, len(each.logprobs)) for each in generation.choices] == [
        ("<|im_start|>The,", "length", 0 if logprobs is None else 3)
    ] * 2


def test_an_echo_has_an_entry_for_the_token_that_stopped_it(ask):
    (choice,) = ask("a", fields={"echo": True}, logprobs=1, max_tokens=1, logit_bias={2: 100}).choices
    assert (choice.text, [entry.token for entry in choice.logprobs]) == ("a", ["a", "<|im_end|>"])


def test_an_echo_that_is_aborted_reports_the_tokens_that_were_scored(native):
    runner, backend, _ = native
    request = GenerateRequest(text=" word" * 200, sampling=Sampling(max_tokens=0, logprobs=0, n=2), echo=True)

    async def leave():
        (partial_usage := PartialUsage()).make_current()
        async with aclosing(backend.generate(request, Tier.FLEX, "scorer")) as deltas:
            await anext(deltas)
        return await partial_usage.read()

    usage = runner.run(leave(), context=contextvars.copy_context())
    assert 64 <= usage.prompt_tokens == usage.total_tokens <= 200 and not backend._engine.readers


def test_cached_tokens_are_counted_per_account(ask):
    assert [ask(" word" * 70, account, max_tokens=1).usage.cached_tokens for account in "xxy"] == [0, 64, 0]


def test_a_reader_that_leaves_frees_its_slots(native, ask):
    runner, backend, _ = native

    async def leave():
        sampling = Sampling(max_tokens=200, ignore_eos=True, n=backend.slots)
        async with aclosing(backend.generate(GenerateRequest(text=COUNTING, sampling=sampling), Tier.BATCH, "a")) as s:
            await anext(s)

    before = backend.status().queued_tokens
    runner.run(leave())
    ask(tier=Tier.BATCH)
    assert backend.status().queued_tokens - before < 300
    status = backend.status()
    assert status.kv_in_use == 0 < min(status.sync_s, status.queued_s, status.usage.prompt_tokens)


@pytest.mark.parametrize("choices", [1, 2])
def test_an_aborted_request_reports_its_cached_prompt_and_every_token_that_was_made(native, ask, choices):
    runner, backend, _ = native
    ask(" word" * 70, "leaver", max_tokens=1)
    request = GenerateRequest(text=" word" * 70, sampling=Sampling(max_tokens=60, ignore_eos=True, n=choices))

    async def leave():
        (partial_usage := PartialUsage()).make_current()
        before = backend.status().flex_tokens
        async with aclosing(backend.generate(request, Tier.FLEX, "leaver")) as deltas:
            await anext(deltas)
            while backend.status().flex_tokens < before + 10 * choices:  # These tokens are never read.
                await asyncio.sleep(0.005)
        return await partial_usage.read(), backend.status().flex_tokens - before

    usage, computed = runner.run(leave(), context=contextvars.copy_context())
    # Each choice computes the 6 tokens past the cached blocks for its first token, and one for each later token.
    assert usage == Usage(70, 64, computed - 5 * choices)


def test_a_request_that_is_aborted_before_it_begins_has_used_nothing(native):
    runner, backend, _ = native

    async def leave():
        (partial_usage := PartialUsage()).make_current()
        backend.apply_controls(Controls(paused=True))
        waiting = asyncio.ensure_future(anext(backend.generate(GenerateRequest(text=COUNTING), Tier.FLEX, "a")))
        while not backend._engine.readers:
            await asyncio.sleep(0.005)
        waiting.cancel()
        await asyncio.wait([waiting])
        usage = await partial_usage.read()
        backend.apply_controls(Controls())
        return usage

    assert (runner.run(leave(), context=contextvars.copy_context()), backend._engine.readers) == (Usage(), {})


def test_answers_keep_to_their_schemas_through_an_eviction(native):
    """The cache holds 256 tokens, and the sync prompt takes nearly all of them."""
    runner, backend, _ = native
    schemas = [
        {"type": "array", "items": {"type": "integer", "minimum": 10, "maximum": 99}, "minItems": 9, "maxItems": 9},
        {
            "properties": {"id": {"type": "string", "format": "date"}},
            "required": ["id"],
            "additionalProperties": False,
            "type": "object",
        },
    ]

    async def answer(schema):
        request = GenerateRequest(text="JSON:", schema=schema, sampling=Sampling(seed=1, stop=(",",), ignore_eos=True))
        deltas = []
        async for delta in backend.generate(request, Tier.BATCH, "a"):
            deltas.append(delta)
            if len(deltas) == 4 and schema is schemas[0]:
                flood = GenerateRequest(text=" sea" * 250, sampling=Sampling(max_tokens=1))
                assert [each async for each in backend.generate(flood, Tier.SYNC, "b")]
        return Generation.from_deltas(deltas).choices[0]

    async def both():
        return await asyncio.gather(*map(answer, schemas))

    for schema, choice in zip(schemas, runner.run(both()), strict=True):
        assert (choice.finish_reason, choice.structured) == ("stop", True)
        jsonschema.validate(json.loads(choice.text), schema)


def test_a_slow_pattern_fails_by_its_limit_while_another_account_is_answered(native):
    runner, backend, engine = native
    before = psutil.Process(engine.pid).memory_info().rss

    async def answer(account, **fields):
        request = GenerateRequest(text=COUNTING, sampling=Sampling(max_tokens=3), **fields)
        return [delta async for delta in backend.generate(request, Tier.SYNC, account)]

    async def both():
        slow = asyncio.create_task(answer("a", schema=SLOW_PATTERN))
        return await answer("b", schema={"type": "boolean"}), *await asyncio.gather(slow, return_exceptions=True)

    deltas, refusal = runner.run(both())
    assert deltas[-1].finish_reason and "passed the limit" in str(refusal)
    assert psutil.Process(engine.pid).memory_info().rss - before < 50 << 20


def test_the_death_of_the_engine_reaches_every_reader(native, ask):
    """Last, since it ends the shared engine."""
    runner, backend, engine = native
    runner.get_loop().call_later(0.2, engine.kill)
    for _ in range(2):
        with pytest.raises(RequestError) as death:
            ask(max_tokens=4000, ignore_eos=True)
        assert death.value.failure.kind is Kind.ENGINE_DIED
    assert not backend.status().healthy and backend.status().live_work
