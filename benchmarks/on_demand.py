"""Three on-demand models with interleaved submits, against the same work run one model after the other.

    python -m benchmarks.on_demand

The models are one checkpoint under three names. Each gets the same batches in each of three runs:

  always on    `serve --model` for each model in turn, from its launch to its last result
  in order     one `serve --on-demand`; a model's batches are submitted once the model before has finished
  interleaved  the same server, with batches submitted to each model in rotation
"""

import argparse
import asyncio
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from benchmarks.servers import MODEL, Running, Server, record, serve
from tests.support.models import folder_of

TARGET = 1.2
IDLE_S = 3
SUBMIT_EVERY_S = 0.25


def start(flag: str, models: Sequence[str], health: str) -> Running:
    command = [Path(sys.executable).with_name("slackwater"), "serve", "--device", "cpu", "--on-demand-idle-s", IDLE_S]
    return serve("on-demand", [*command, *(part for model in models for part in (flag, model))], health, {})


def run(server: Server, order: Sequence[str], arguments: argparse.Namespace) -> float:
    """Submit one batch for each entry of `order`, and return the seconds until all have succeeded."""

    def post(client: httpx.Client, model: str, body: dict) -> dict:
        return client.post(f"/client/v4/accounts/any/ai/run/{model}", json=body).raise_for_status().json()["result"]

    with server.client() as client:
        for model in set(order):
            client.patch(f"/admin/models/{model}/controls", json={"gate_close": 1}).raise_for_status()
        began, submitted = time.monotonic(), []
        for batch, model in enumerate(order):
            request = {"max_tokens": arguments.tokens, "ignore_eos": True, "temperature": 0}
            requests = [{"prompt": f"Write story {batch}.{item}.", **request} for item in range(arguments.items)]
            submitted.append((model, post(client, model, {"requests": requests, "queueRequest": True})["request_id"]))
            time.sleep(SUBMIT_EVERY_S)
        for model, request_id in submitted:
            while not (responses := post(client, model, {"request_id": request_id}).get("responses")):
                time.sleep(0.2)
            tokens = sum(each["result"]["usage"]["completion_tokens"] for each in responses)
            assert tokens == arguments.items * arguments.tokens, "every run must do the same work"
        return time.monotonic() - began


def engines(server: Server) -> int:
    count = 0
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):  # It is being unloaded.
            count += process.cmdline()[-1:] in (["engine"], ["worker"])
    return count


async def until_unloaded(server: Server) -> None:
    async with asyncio.timeout(IDLE_S + 30):
        while engines(server):
            await asyncio.sleep(0.2)


def resident_mb(server: Server) -> int:
    return sum(process.memory_info().rss for process in server.processes()) >> 20


async def main(arguments: argparse.Namespace, models: Sequence[str]) -> None:
    always_on_s = computing_s = 0.0
    for model in models:
        launched = time.monotonic()
        async with start("--model", [model], f"/health/ready?model={model}") as server:
            computing_s += run(server, [model] * arguments.batches, arguments)
            always_on_s += time.monotonic() - launched
    async with start("--on-demand", models, "/health/ready") as server:
        cold_mb = resident_mb(server)
        in_order_s = sum(run(server, [model] * arguments.batches, arguments) for model in models)
        await until_unloaded(server)
        loads_before = server.log.read_text().count("Loading ")
        interleaved_s = run(server, [*models] * arguments.batches, arguments)
        loads, loaded_mb = server.log.read_text().count("Loading ") - loads_before, resident_mb(server)
        await until_unloaded(server)
        unloaded_mb = resident_mb(server)
    ratio = interleaved_s / min(always_on_s, in_order_s)
    print(f"always on    {always_on_s:6.1f} s, of which {computing_s:.1f} s with the model loaded")
    print(f"in order     {in_order_s:6.1f} s")
    print(f"interleaved  {interleaved_s:6.1f} s, with {loads} loads: {ratio:.2f} times the faster of those two")
    print(f"resident     {cold_mb} MB before, {loaded_mb} MB loaded, {unloaded_mb} MB with no engine process left")
    times = {"always_on_s": always_on_s, "computing_s": computing_s, "in_order_s": in_order_s}
    memory = {"cold_mb": cold_mb, "loaded_mb": loaded_mb, "unloaded_mb": unloaded_mb}
    record("on_demand", {**times, "interleaved_s": interleaved_s, "loads": loads, "ratio": ratio, **memory})
    if ratio > TARGET:
        raise SystemExit(f"That is over the target of {TARGET}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batches", type=int, default=4, help="for each model")
    parser.add_argument("--items", type=int, default=16, help="in each batch")
    parser.add_argument("--tokens", type=int, default=32, help="in each answer")
    with tempfile.TemporaryDirectory() as folder:
        names = [Path(folder, name) for name in "abc"]
        for name in names:
            name.symlink_to(folder_of(MODEL))
        asyncio.run(main(parser.parse_args(), list(map(str, names))))
