"""Servers on loopback that answer as vLLM, SGLang and Ollama do. Their model counts: " 1 2 3"."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager

from aiohttp import web

from slackwater.core.attachments import Attachment
from slackwater.core.settings import Settings
from slackwater.workers.backends.attached.backend import AttachedBackend
from slackwater.workers.main import run_worker
from tests.support.scripted import ScriptedProbe


class Double:
    owner = "somebody"
    reports_token_ids = True

    def __init__(self):
        self.bodies, self.running, self.direct, self.made = [], [], 0, 0
        self.status = lambda body: 200
        self.token_s, self.script = 0.002, None
        self.reason = "not this one"
        self.headers, self.adapters, self.whole = [], [], {"choices": [{}], "usage": {}}
        self.moving = asyncio.Event()
        self.moving.set()

    def pages(self):
        base = {"id": "theirs", "owned_by": self.owner, "max_model_len": 512}
        return {"/v1/models": {"data": [base, *(base | {"id": name, "parent": "theirs"} for name in self.adapters)]}}

    async def answer(self, request):
        body = await request.json() if request.body_exists else {}
        if request.headers.get("authorization") != "Bearer secret":
            return web.Response(status=401)
        if (page := self.pages().get(request.path)) is not None:
            return web.Response(text=page if isinstance(page, str) else json.dumps(page))
        if not request.path.endswith("completions"):
            return web.Response(status=404)
        if (status := self.status(body)) != 200:
            return web.json_response({"error": {"message": self.reason, "code": status}}, status=status)
        if not body.get("stream"):
            return web.json_response(self.whole)
        self.bodies.append(body)
        self.headers.append(request.headers)
        self.running.append(body)
        try:
            await (response := web.StreamResponse()).prepare(request)
            for event in self.script or self._events(body):
                await asyncio.sleep(self.token_s)
                await self.moving.wait()
                self.made += 1
                await response.write(f"data: {json.dumps(event)}\n\n".encode())
            await response.write(b"data: [DONE]\n\n")
            return response
        finally:
            self.running.remove(body)

    def words(self, body):
        """The prompt's tokens. A number is its own token id."""
        if isinstance(prompt := body.get("prompt"), list):
            return list(map(str, prompt))
        return " ".join(str(each["content"]) for each in body.get("messages", [{"content": prompt}])).split()

    def _events(self, body):
        words = self.words(body)
        first = int(words[-1]) + 1 if words[-1].isdigit() else 1
        for made in range(1, body.get("max_tokens", 3) + 1):
            text = f" {first + made - 1}"
            usage = {
                "prompt_tokens": len(words),
                "completion_tokens": made,
                "prompt_tokens_details": {"cached_tokens": first},
            }
            choice = {"delta": {"content": text}} if "messages" in body else {"text": text}
            if body.get("return_token_ids") and self.reports_token_ids:
                choice["token_ids"] = [int(text)]
                choice["prompt_token_ids"] = [int(w) if w.isdigit() else -1 for w in words] if made == 1 else None
            yield {
                "choices": [choice],
                "usage": usage if body["stream_options"].get("continuous_usage_stats") else None,
            }
        yield {"choices": [{"finish_reason": "length"}]}
        yield {"choices": [], "usage": usage}


class Vllm(Double):
    owner = "vllm"

    def outranks(self, one, other):
        return one.get("priority", 0) < other.get("priority", 0)

    def pages(self):
        gauges = {
            "num_requests_running": len(self.running),
            "num_requests_waiting": self.direct,
            "kv_cache_usage_perc": 0.1,
        }
        lines = [f'vllm:{name}{{engine="0",model_name="theirs"}} {value}' for name, value in gauges.items()]
        return super().pages() | {"/metrics": "\n".join(lines)}


class Sglang(Double):
    owner = "sglang"

    def __init__(self, **flags):
        super().__init__()
        self.flags = {"enable_priority_scheduling": True, "default_priority_value": 0} | flags

    def outranks(self, one, other):
        """With no default, a request that names no priority comes last."""
        sign, default = (
            -1 if self.flags.get("schedule_low_priority_values_first") else 1,
            self.flags["default_priority_value"],
        )
        ranks = [body.get("priority", default) for body in (one, other)]
        mine, theirs = (-1e18 if rank is None else sign * rank for rank in ranks)
        return mine - theirs > 10

    def pages(self):
        gauges = {"num_running_reqs": len(self.running) + self.direct, "num_queue_reqs": 0}
        lines = [
            f'sglang:{name}{{model_name="theirs",priority="{priority}",tp_rank="{rank}"}} {value}'
            for name, value in gauges.items()
            for priority in ("", "0")
            for rank in (0, 1)
        ]
        return super().pages() | {"/metrics": "\n".join(lines), "/server_info": self.flags, "/model_info": {}}


class Ollama(Double):
    owner = "library"

    def pages(self):
        can = {"capabilities": ["completion", "tools", "vision"]}
        return super().pages() | {"/api/version": {"version": "0.12.0"}, "/api/show": can}


class Embedder(Vllm):
    async def answer(self, request):
        if request.path != "/v1/embeddings":
            return await super().answer(request)
        self.bodies.append(body := await request.json())
        self.headers.append(request.headers)
        data = [{"index": index, "embedding": [len(text), 0]} for index, text in enumerate(body["input"])]
        return web.json_response({"data": data[::-1], "usage": {"prompt_tokens": len(data)}})


@asynccontextmanager
async def attached(double, **settings):
    runner = web.ServerRunner(web.Server(double.answer, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        attachment = Attachment("m", f"http://127.0.0.1:{runner.addresses[0][1]}", key="secret")
        async with asyncio.timeout(60), AttachedBackend.connect(attachment, Settings(**settings)) as backend:
            yield backend
    finally:
        await runner.cleanup()


@contextmanager
def attached_worker(site, double):
    """A real worker for the model `m` of `site`, before `double`, in a thread of its own."""
    ready, leave = threading.Event(), threading.Event()

    async def work():
        async with attached(double) as backend:
            stop = asyncio.Event()
            arguments = site.settings, "attached", site.store, backend, ScriptedProbe(), stop, ready.set
            working = asyncio.create_task(run_worker(*arguments))
            await asyncio.to_thread(leave.wait)
            stop.set()
            await working

    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(asyncio.run, work())
        try:
            assert ready.wait(30)
            site.http.get("/v1/models").raise_for_status()  # The gateway reads the model's capabilities again.
            yield double
        finally:
            leave.set()
        outcome.result()
