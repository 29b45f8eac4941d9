"""`slackwater serve` with default flags, measured through HTTP as its users see it. It needs the web packages."""

import asyncio
import shutil
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from benchmarks import servers
from benchmarks.gpu import bench
from benchmarks.gpu.bench import Figure
from benchmarks.gpu.checkpoint import write_checkpoint
from benchmarks.streams import Lengths, Pace, Steady, SteadyLoad, batch_body, ended, set_controls, stream, submitted
from slackwater.cli.bench.target import Target, words

T = TypeVar("T")

_TARGET_MS = 25
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["pilot", "mate", "cook"]},
    },
    "required": ["name", "age", "role"],
    "additionalProperties": False,
}
# No answer can end within its `max_tokens`, so every one is as long as a greedy one.
_SCHEMA = {"type": "array", "items": _PERSON, "minItems": 32}
_SAMPLING: dict[str, tuple[dict[str, Any], float]] = {
    "top_p": ({"temperature": 0.6, "top_p": 0.9}, 0.95),
    "a repetition penalty": ({"repetition_penalty": 1.1}, 0.95),
    "a schema": ({"response_format": {"type": "json_schema", "json_schema": _SCHEMA}}, 0.90),
}


@dataclass(frozen=True)
class Size:
    model: dict[str, Any]
    flags: tuple[str, ...]
    stream: Lengths
    bulk: list[Lengths]
    sampling: list[Lengths]
    steady: SteadyLoad
    streams: dict[int, tuple[float, float]]
    """For each number of live streams, the queue's least share of its rate alone: at default `slack`, with a target."""


FULL = Size(
    model=bench.FULL.model,
    flags=(),
    stream=Lengths(128, 256),
    bulk=[Lengths(128, 256)] * 2048,
    sampling=[Lengths(128, 128)] * 1024,
    steady=SteadyLoad(Lengths(256, 128), Lengths(128, 256), items=4000, warm_s=6, window_s=8),
    streams={4: (0.30, 0.85), 32: (0.15, 0.60)},
)
TOY = Size(
    model=bench.TOY.model | {"vocab_size": 1024, "hidden_size": 128, "intermediate_size": 128},
    flags=("--device", "cpu", "--threads", "1", "--kv-cache-mb", "64"),
    stream=Lengths(8, 8),
    bulk=[Lengths(8, 8)] * 8,
    sampling=[Lengths(8, 16)] * 4,
    steady=SteadyLoad(Lengths(8, 8), Lengths(8, 256), items=2000, warm_s=0.5, window_s=3),
    streams={2: (0.30, 0.85)},
)


class HttpParts:
    """`start` starts the server that `stream`, `bulk`, `steady` and `sampling` share. `fp8` starts its own."""

    def __init__(self, toy: bool, layers: int | None, out: Path) -> None:
        self._toy, self._layers, self._out = toy, layers, out
        self._size = TOY if toy else FULL
        self._files, self._running = ExitStack(), ExitStack()

    def close(self) -> None:
        self._running.close()
        self._files.close()

    def start(self) -> Iterator[Figure]:
        yield Figure("Seconds from start to ready", self._serve("serve"), "with a new data folder")

    def stream(self) -> Iterator[Figure]:
        async def measure(target: Target) -> Pace:
            return Pace.of([await stream(target, self._size.stream) for _ in range(3)])

        pace = self._run(measure)
        yield Figure("One stream, ms a token", pace.token_ms, f"first token {pace.first_token_ms:.1f} ms", most=5.9)

    def bulk(self) -> Iterator[Figure]:
        engine = next(each for each in self._server.processes() if each.cmdline()[-1:] == ["engine"])
        began, cpu_s = time.monotonic(), sum(engine.cpu_times()[:2])
        figure = self._bulk("Queued batch", 15_000)
        share = (sum(engine.cpu_times()[:2]) - cpu_s) / (time.monotonic() - began)
        yield figure
        yield Figure("The engine's host CPU in that batch, in cores", share, "user and system time", most=0.6)

    def steady(self) -> Iterator[Figure]:
        load = self._size.steady

        async def beside(count: int, target: Target) -> tuple[Pace, list[tuple[Pace, float]]]:
            async with (steady := Steady(target, load)).streams(count):
                return await steady.pace_alone(), [await steady.both(each) for each in (None, _TARGET_MS)]

        rate_alone = self._run(lambda target: Steady(target, load).queue_alone())
        for count, shares in self._size.streams.items():
            alone, results = self._run(partial(beside, count))
            ways = (
                ("at default slack", alone.token_ms, "pace alone", 1.05),
                (f"with a {_TARGET_MS} ms target", _TARGET_MS, "target", 1.1),
            )
            for (way, base_ms, base, most), (pace, rate), least in zip(ways, results, shares, strict=True):
                detail = f"{rate:,.0f} of {rate_alone:,.0f} input and output tokens/s"
                yield Figure(
                    f"Queue beside {count} streams {way}, over its rate alone", rate / rate_alone, detail, least
                )
                detail = f"{pace.token_ms:.2f} ms at p50 of {pace.requests} requests, and {alone.token_ms:.2f} alone"
                name = f"Time per token of {count} streams {way}, over their {base}"
                yield Figure(name, pace.token_ms / base_ms, detail, most=most)

    def sampling(self) -> Iterator[Figure]:
        greedy = self._output_tokens_per_s(self._size.sampling)
        for name, (fields, least) in _SAMPLING.items():
            rate = self._output_tokens_per_s(self._size.sampling, **fields)
            yield Figure(f"With {name}, over greedy", rate / greedy, f"{rate:,.0f} of {greedy:,.0f} tokens/s", least)

    def fp8(self) -> Iterator[Figure]:
        self._serve("serve-fp8", "--quantize", "fp8")
        yield self._bulk("Queued batch with FP8", 22_000)

    @cached_property
    def _model(self) -> str:
        folder = self._files.enter_context(tempfile.TemporaryDirectory())
        shape = self._size.model | ({"num_hidden_layers": self._layers} if self._layers else {})
        write_checkpoint(Path(folder), shape, sorted(set(words(10_000, 0).split())))
        return folder

    def _serve(self, name: str, *flags: str) -> float:
        """Replace the running server, and return the seconds that the new one took to be ready."""
        self._running.close()
        command = [sys.executable, "-P", "-c", "from slackwater.cli.main import main; main()", "serve"]
        command += ["--model", self._model, *self._size.flags, *flags]
        running = servers.serve(f"gpu-{name}", command, f"/health/ready?model={quote(self._model, safe='')}", {})
        if self._out.resolve() != servers.OUT.resolve():
            self._running.callback(shutil.move, servers.OUT / f"gpu-{name}.log", self._out / f"gpu-{name}.log")
        runner, stack, began = self._running.enter_context(asyncio.Runner()), AsyncExitStack(), time.monotonic()
        self._running.callback(lambda: runner.run(stack.aclose()))
        self._server = runner.run(stack.enter_async_context(running))
        ready_s = time.monotonic() - began
        if self._toy:  # On a CPU, the gate would count this process.
            self._run(lambda target: set_controls(target, gate_close=1))
        self._output_tokens_per_s([Lengths(8, 8)] * 8)  # The first requests pay for imports and connections.
        return ready_s

    def _run(self, measure: Callable[[Target], Awaitable[T]]) -> T:
        """In an event loop of its own, so that a measurement that is cut short leaves no request running."""

        async def connected() -> T:
            async with Target(self._server.url, self._server.key, self._model) as target:
                return await measure(target)

        return asyncio.run(connected())

    def _bulk(self, name: str, least: float) -> Figure:
        items = self._size.bulk
        detail = f"{len(items):,} items of {items[0].prompt}/{items[0].output}, from the submit to the last result"
        return Figure(f"{name}, output tokens a second", self._output_tokens_per_s(items), detail, least)

    def _output_tokens_per_s(self, items: list[Lengths], **fields: Any) -> float:
        async def measure(target: Target) -> float:
            body, began = batch_body(items, **fields), time.monotonic()
            async with submitted(target, body) as batch_id:
                info, seconds = await ended(target, batch_id), time.monotonic() - began
            if info["progress"]["failed"]:
                raise RuntimeError(f"{info['progress']['failed']} of {len(items)} items failed.")
            return float(info["usage"]["completion_tokens"] / seconds)

        return self._run(measure)
