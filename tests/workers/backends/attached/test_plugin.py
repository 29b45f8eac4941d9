"""The worker before a vLLM that has the scheduler plug-in. tests/engine/vllm_plugin has the plug-in's own tests."""

import asyncio

import pytest
from aiohttp import web

from slackwater.core import vllm_plugin as protocol
from slackwater.core.activity import TargetEstimate
from slackwater.core.models import Controls
from slackwater.core.requests import Tier
from slackwater.workers.backends.attached import backend as attached_backend
from tests.workers.backends.attached.doubles import Vllm, attached
from tests.workers.backends.attached.test_backend import ask, counted, counting, in_loop, until


class WithPlugin(Vllm):
    def __init__(self, ranks=1):
        super().__init__()
        self.ranks, self.controls, self.exchanges = ranks, {}, 0
        self.busy, self.full, self._queued_s = False, False, 0.0

    async def answer(self, request):
        body = await request.json() if request.body_exists else {}
        if body.get("priority") != protocol.CONTROL_PRIORITY or not self.ranks:
            return await super().answer(request)
        if (rank := int(request.headers["x-data-parallel-rank"])) >= self.ranks:
            return web.json_response({"error": {"message": "out of range"}}, status=400)
        if self.full:
            return web.json_response({"error": {"message": "too many wait"}}, status=503)
        if "vllm_xargs" in body:
            self.controls[rank] = protocol.decode_controls(body["vllm_xargs"][protocol.CONTROLS_FIELD])
        self.exchanges += 1
        self._queued_s += self.busy
        status = protocol.PluginStatus(8, 0, self._queued_s, (TargetEstimate(20, 100),))
        return web.json_response({"choices": [{"stop_reason": protocol.encode(status)}]})


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    for name in ("_PLUGIN_POLL_S", "_IDLE_POLL_S", "_QUIET_POLL_S", "_BUSY_POLL_S"):
        monkeypatch.setattr(attached_backend, name, 0.02)


@in_loop
async def test_every_rank_gets_the_controls_and_an_idle_worker_then_sends_nothing():
    async with attached(server := WithPlugin(ranks=2)) as backend:
        backend.apply_controls(controls := Controls(slack=0.2, token_target_ms=30))
        await until(lambda: server.controls == {0: controls, 1: controls})
        await asyncio.sleep(0.1)
        exchanges = server.exchanges
        await asyncio.sleep(0.1)
        status = backend.status()
    assert server.exchanges == exchanges and backend.slots == 16
    assert (status.preemption, status.target_estimates) == ("plugin", (TargetEstimate(20, 200),))


@in_loop
async def test_neither_live_work_nor_a_pause_aborts_a_queued_request():
    async with attached(server := WithPlugin()) as backend:
        server.moving.clear()
        queued = [ask(backend, counting(30), tier) for tier in (Tier.BATCH, Tier.FLEX)]
        await until(lambda: len(server.running) == 2)
        backend.apply_controls(Controls(slack=0, paused=True))
        live, late = ask(backend, counting(2), Tier.SYNC), ask(backend, counting(1))
        await until(lambda: server.controls[0].paused and len(server.running) == 3)
        server.moving.set()
        answers = await asyncio.gather(*queued, live)
        assert len(server.bodies) == 3
        backend.apply_controls(Controls())
        await late
    assert [answer.choices[0].text for answer in answers] == [counted(30), counted(30), counted(2)]
    assert {body.get("priority") for body in server.bodies} == {None, *protocol.PRIORITIES.values()}


@in_loop
async def test_silence_is_a_fault_only_while_the_plug_in_runs_no_other_work():
    async with attached(server := WithPlugin(), hang_s=0.5) as backend:
        server.moving.clear()
        server.busy = True
        queued = ask(backend, counting(3))
        await asyncio.sleep(1.2)
        assert len(server.bodies) == 1
        server.busy = False
        await until(lambda: len(server.bodies) == 2)
        server.moving.set()
        assert (await queued).choices[0].text == counted(3)


@in_loop
async def test_a_server_that_comes_back_without_the_plug_in_is_preempted_by_aborts():
    async with attached(server := WithPlugin()) as backend:
        queued = ask(backend, counting(300))
        await until(lambda: server.made)
        server.ranks = 0
        await until(lambda: backend.status().preemption == "abort" and not backend.status().unreachable)
        assert (await queued).choices[0].text == counted(300)


@in_loop
async def test_a_full_server_is_not_down_and_gets_the_controls_later():
    async with attached(server := WithPlugin()) as backend:
        server.full = True
        backend.apply_controls(controls := Controls(slack=0))
        assert (await ask(backend, counting(100))).choices[0].text == counted(100) and len(server.bodies) == 1
        server.full = False
        await until(lambda: server.controls == {0: controls})


def test_each_end_ignores_the_fields_of_a_later_release():
    assert protocol.decode_controls('{"slack": 0.5, "later": []}') == Controls(slack=0.5)
    assert protocol.decode_status('{"slots": 2, "sync_s": 1, "queued_s": 0, "later": ""}').slots == 2


@pytest.mark.parametrize(
    "text",
    [None, "</s>", "{}", '{"slots": NaN, "sync_s": 0, "queued_s": 0}', '{"slots": 1, "sync_s": "", "queued_s": 0}'],
)
def test_a_stop_reason_that_is_no_status_is_refused(text):
    with pytest.raises(ValueError, match=r"not a|out of range|Expecting"):
        protocol.decode_status(text)
