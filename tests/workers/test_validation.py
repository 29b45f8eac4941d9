"""The validation of answers, with real sandboxes."""

import asyncio
import json

import pytest

from slackwater.core.invalid_output import InvalidOutputError
from slackwater.core.requests import GenerateRequest, Tool, Tools
from slackwater.core.results import Delta, ToolCall, Usage
from slackwater.workers import schema_validator
from slackwater.workers.schema_validator import SchemaValidator
from slackwater.workers.validation import OutputValidator

SET, USAGE = {"uniqueItems": True}, Usage(3, 0, 4)
STRICT = Tools((Tool("f", "", {"required": ["a"]}, strict=True), Tool("g", "", {"required": ["a"]})))


def passed_on(request, *deltas):
    """The deltas that get through, and then the failure if there is one."""

    async def backend():
        for delta in deltas:
            yield delta

    async def read():
        seen = []
        try:
            async for delta in OutputValidator().validated(request, "alice", backend()):
                seen.append(delta)
        except InvalidOutputError as error:
            seen.append(error.failure)
        return seen

    return asyncio.run(read())


def call(index, name, arguments):
    return Delta(calls=(ToolCall(index, f"call_{index}" * bool(name), name, arguments),))


def test_no_choice_finishes_if_one_is_invalid_and_all_are_billed():
    begun = Delta(0, "[1, "), Delta(1, "[1, ")
    *seen, failure = passed_on(
        GenerateRequest(text="a", schema=SET), *begun, Delta(0, "2]", (), "stop"), Delta(1, "1]", (), "stop", USAGE)
    )
    assert seen == list(begun) and failure.usage == USAGE and "uniqueItems" in failure.message


def test_a_truncated_answer_and_an_echoed_prompt_are_not_held_to_the_schema():
    cut, echoed = Delta(0, "[1, 1", (), "length", USAGE), Delta(0, "Say: [1]", (), "stop", USAGE)
    assert passed_on(GenerateRequest(text="a", schema=SET), cut) == [cut]
    assert passed_on(GenerateRequest(text="Say: ", schema=SET, echo=True), echoed) == [echoed]


@pytest.mark.parametrize("finish_reason", ["tool_calls", "length"])
def test_no_call_begins_after_an_invalid_one(finish_reason):
    calls = call(0, "g", "{}"), call(1, "f", "{}"), call(2, "f", '{"a": 1}')
    *seen, failure = passed_on(GenerateRequest(tools=STRICT), *calls, Delta(finish_reason=finish_reason, usage=USAGE))
    assert seen == list(calls[:2]) and "call of `f`" in failure.message


def test_calls_whose_fragments_alternate_are_judged_whole():
    deltas = [
        call(0, "f", '{"a"'),
        call(1, "f", '{"a": 2}'),
        call(0, "", ": 1}"),
        Delta(0, "", (), "tool_calls", USAGE),
    ]
    assert passed_on(GenerateRequest(tools=STRICT), *deltas) == deltas


def test_a_schema_that_passes_its_limit_fails_only_its_own_answer(monkeypatch):
    monkeypatch.setattr(schema_validator, "CHECK_CPU_S", 0.3)
    monkeypatch.setattr(schema_validator, "_BUSY_SHARE", 0.9)
    backtracking = json.dumps({"items": {"not": {"pattern": r"^(a|aa)+(?=b)\1$"}}}).encode()
    large = json.dumps(["a" * 22 + str(n) for n in range(50_000)])

    async def run():
        validator = SchemaValidator()
        jobs = [(b"{}", "1"), (backtracking, large), (b'{"type": "null"}', "1"), (b"{}", large)]
        mallorys = [asyncio.create_task(validator.violation("mallory", *job)) for job in jobs]
        return await asyncio.gather(*mallorys)

    first, slow, wrong, last = asyncio.run(run())
    assert (first, last) == ("", "") and "passed the limit" in slow and "`type` fails" in wrong


def test_an_account_whose_sandbox_is_stuck_delays_nobody_else(monkeypatch):
    until_ready, paused = schema_validator._until_ready, []

    async def first_one_sticks(sandbox):
        if not paused:
            paused.append(asyncio.Event())
            await paused[0].wait()
        await until_ready(sandbox)

    async def run():
        validator = SchemaValidator()
        stuck, cancelled = (asyncio.create_task(validator.violation("mallory", b"{}", "1")) for _ in range(2))
        await asyncio.sleep(0)
        assert await validator.violation("alice", b"{}", "1") == "" and not stuck.done()
        cancelled.cancel()
        paused[0].set()
        assert await stuck == await validator.violation("mallory", b"{}", "1") == ""

    monkeypatch.setattr(schema_validator, "_until_ready", first_one_sticks)
    asyncio.run(run())


def test_text_in_place_of_a_forced_call_fails_unless_it_was_truncated():
    request = GenerateRequest(tools=Tools(STRICT.offered, required=True))
    (failure,) = passed_on(request, Delta(0, "No.", (), "stop", USAGE))
    assert (failure.param, failure.usage) == ("tools", USAGE) and "no tool call" in failure.message
    assert passed_on(request, cut := Delta(0, "Hm", (), "length", USAGE)) == [cut]
