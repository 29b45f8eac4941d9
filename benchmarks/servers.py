"""Start Slackwater or a peer on loopback, alone on the machine, and stop it afterwards."""

import asyncio
import json
import os
import platform
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.revisions import Code
from slackwater.cli.bench.target import Target
from slackwater.core.errors import SlackwaterError
from slackwater.core.settings import FIRST_RUN_MODEL
from tests.support.services import free_port

MODEL = os.environ.get("BENCHMARK_MODEL", FIRST_RUN_MODEL)
HERE = Path(__file__).parent
OUT = HERE / "out"
PEERS = HERE.parent / ".tools" / "peers"
CORES = psutil.cpu_count(logical=False) or 1
_START_S = 900


@dataclass
class Server:
    target: Target
    process: psutil.Process
    log: Path
    key: str
    url: str

    def client(self) -> httpx.Client:
        headers = {"authorization": f"Bearer {self.key}"}
        return httpx.Client(base_url=self.url, headers=headers, timeout=600, trust_env=False)

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


Running = AbstractAsyncContextManager[Server]


@asynccontextmanager
async def serve(name: str, command: list[Any], health: str, environment: dict[str, str]) -> AsyncIterator[Server]:
    OUT.mkdir(exist_ok=True)
    port, key, log = free_port(), secrets.token_hex(), OUT / f"{name}.log"
    with tempfile.TemporaryDirectory() as data_dir, log.open("w") as output:
        process = subprocess.Popen(
            [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
            env=os.environ | {"SLACKWATER_ADMIN_KEY": key, "SLACKWATER_DATA_DIR": data_dir} | environment,
            cwd=data_dir,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            async with Target(f"http://127.0.0.1:{port}", key, MODEL) as target:
                deadline = time.monotonic() + _START_S
                while not await _answers(target, health):
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise SystemExit(f"{name} did not start: see {log}")
                    await asyncio.sleep(0.5)
                yield Server(target, psutil.Process(process.pid), log, key, f"http://127.0.0.1:{port}")
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(15)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


async def _answers(target: Target, path: str) -> bool:
    with suppress(SlackwaterError):
        await target.call("GET", path)
        return True
    return False


def slackwater(*flags: Any, ablation: str | None = None, model: str = MODEL) -> Running:
    environment = {"PYTHONPATH": str(HERE / "ablations"), "ABLATION": ablation} if ablation else {}
    command = [Path(sys.executable).with_name("slackwater"), "serve", "--device", "cpu", "--model", model, *flags]
    return serve(ablation or "slackwater", command, f"/health/ready?model={model}", environment)


def slackwater_at(code: Code, name: str, *flags: Any) -> Running:
    """Slackwater from the working tree or from a commit, with float32 products, which every commit has.

    `name` names its log.
    """
    command = [sys.executable, "-P", "-c", code.console_script(), "serve", "--device", "cpu"]
    command += ["--model", MODEL, *flags]
    return serve(name, command, f"/health/ready?model={MODEL}", code.environment | {"SLACKWATER_CPU_DTYPE": "float32"})


def attached(upstream: Server, *flags: Any) -> Running:
    command = [Path(sys.executable).with_name("slackwater"), "serve", "--attach", f"{MODEL}={upstream.url}"]
    return serve("attached", [*command, *flags], f"/health/ready?model={MODEL}", {})


def llama_cpp(*flags: Any, weights: str = "f16") -> Running:
    file = PEERS / f"{Path(MODEL).name}-{weights}.gguf"
    command = [PEERS / "build/bin/llama-server", "-m", file, "-t", CORES, *flags]
    return serve(f"llama.cpp-{weights}", command, "/health", {})


def vllm(*flags: Any) -> Running:
    command = [PEERS / "venv/bin/python", "-m", "vllm.entrypoints.openai.api_server", "--model", MODEL]
    command += ["--max-model-len", 1024, "--scheduling-policy", "priority", *flags]
    # Without the first four, vLLM looks for a public address and reports usage.
    environment = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_CPU_KVCACHE_SPACE": "2"}
    environment["LD_PRELOAD"] = f"libtcmalloc_minimal.so.4:{PEERS}/venv/lib/libiomp5.so"  # as its manual advises
    return serve("vllm", command, "/health", environment | {"VLLM_CPU_OMP_THREADS_BIND": f"0-{CORES - 1}"})


SERVERS: dict[str, Callable[[], Running]] = {
    "slackwater": slackwater,
    "slackwater-int8": lambda: slackwater("--quantize", "int8"),
    "priority-alone": lambda: slackwater(ablation="priority-alone"),
    "threshold-alone": lambda: slackwater(ablation="threshold-alone"),
    "llama.cpp": lambda: llama_cpp("-np", 32, "-c", 24576),
    "llama.cpp-bf16": lambda: llama_cpp("-np", 32, "-c", 24576, weights="bf16"),
    "llama.cpp-q8": lambda: llama_cpp("-np", 32, "-c", 24576, weights="q8_0"),
    "llama.cpp-4-slots": lambda: llama_cpp("-np", 4, "-c", 4096),
    "llama.cpp-no-flash": lambda: llama_cpp("-np", 32, "-c", 24576, "-fa", "off"),
    "vllm-compiled": lambda: vllm("--dtype", "float32"),
    "vllm": lambda: vllm("--dtype", "float32", "--enforce-eager"),
    "vllm-bfloat16": lambda: vllm("--dtype", "bfloat16", "--enforce-eager"),
    "vllm-bfloat16-compiled": lambda: vllm("--dtype", "bfloat16"),
    "vllm-float16": lambda: vllm("--dtype", "float16", "--enforce-eager"),
}


def record(name: str, figures: dict[str, Any]) -> None:
    OUT.mkdir(exist_ok=True)
    machine = {"platform": platform.platform(), "cores": CORES}
    (OUT / f"{name}.json").write_text(json.dumps(figures | {"machine": machine}, indent=2, default=str) + "\n")
