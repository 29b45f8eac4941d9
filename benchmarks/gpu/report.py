"""Runs each part in turn. The report is rewritten after each figure, and a part that fails costs only its own."""

import gc
import json
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch
import transformers
import triton

from benchmarks.gpu import attention, experts, neighbour, peer
from benchmarks.gpu.bench import FULL, TOY, Bench, Figure
from benchmarks.gpu.serving import Driver, start_engine
from slackwater.core.models import Device
from slackwater.engine.execution import calibration
from slackwater.engine.models.registry import parse_config
from slackwater.kernels.interface import Heads
from tests.support.cuda import CudaOnCpu, spare_the_interpreter
from tests.support.nvml import FakeLibrary


class Parts:
    def __init__(self, toy: bool, layers: int | None, root: Path) -> None:
        self._toy, self._layers, self._root = toy, layers, root
        if toy:
            self.bench = Bench(TOY, "cpu", torch.float32, Device("cuda", "GPU-toy", product="no GPU"), CudaOnCpu())
            self._nvml = FakeLibrary("GPU-toy", [os.getpid()]).install()
            spare_the_interpreter()
            calibration._ROUNDS = 1
        else:
            gpu = torch.cuda.get_device_properties(0)
            device = Device("cuda", f"GPU-{gpu.uuid}", product=gpu.name)
            self.bench = Bench(FULL, "cuda:0", torch.bfloat16, device, torch.cuda)

    def parity(self) -> Iterator[Figure]:
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", str(self._root / "tests/kernels/test_gpu.py")]
        if self._toy:  # There is no device to keep apart, and another process would spend seconds importing torch.
            yield Figure("Exit status of the parity tests", pytest.main([*options, "-k", "256k"]), "one test", most=0)
            return
        others = "tests/kernels/test_gpu_products.py", "tests/engine/execution/test_gpu.py"
        command = [sys.executable, "-m", "pytest", *options, *others]
        tested = subprocess.run(command, cwd=self._root, capture_output=True, text=True)
        print(tested.stdout[-6000:] * bool(tested.returncode), end="")
        yield Figure("Exit status of the parity tests", tested.returncode, tested.stdout.splitlines()[-1], most=0)

    def attention(self) -> Iterator[Figure]:
        shape = self.bench.size.model
        query, kv = shape["num_attention_heads"], shape["num_key_value_heads"]
        self._bytes_per_s = attention.bandwidth(self.bench)
        yield from attention.figures(self.bench, Heads(query, kv, shape["hidden_size"] // query), self._bytes_per_s)

    def latent(self) -> Iterator[Figure]:
        yield attention.latent_decode(self.bench, self._bytes_per_s)

    def qwen3_moe(self) -> Iterator[Figure]:
        model = experts.RandomModel(self.bench, "Qwen3-30B-A3B", self._layers)
        yield from experts.products(self.bench, model, self._bytes_per_s)
        yield experts.one_stream(self.bench, model, self._bytes_per_s)

    def glm4_moe_lite(self) -> Iterator[Figure]:
        model = experts.RandomModel(self.bench, "GLM-4.7-Flash", self._layers)
        yield experts.one_stream(self.bench, model, self._bytes_per_s)

    def speed(self) -> Iterator[Figure]:
        bench, size = self.bench, self.bench.size
        model = peer.random_model(bench, self._layers)
        prompts = torch.randint(model.config.vocab_size, (size.bulk.requests, size.bulk.prompt_tokens)).tolist()
        rates = peer.tokens_per_s(bench, model, prompts)

        config = parse_config("random", model.config.to_dict() | {"dtype": str(bench.dtype).removeprefix("torch.")})
        weights = model.state_dict()
        runner = start_engine(bench, "the random model", config, weights, size.bulk.requests)
        passed = bool(getattr(runner, "graphs", None))
        yield Figure("Kernels and graphs passed their start-up check", passed, f"{runner.blocks:,} KV blocks", least=1)
        if not passed:
            raise RuntimeError("The start-up check failed, and the log above names the cause.")

        self._driver = driver = Driver(bench, runner)
        per_token_s = driver.stream_s(size.stream)[1]
        floor_s = (config.weight_bytes - weights["model.embed_tokens.weight"].nbytes) / self._bytes_per_s
        detail = f"{1000 * per_token_s:.2f} ms a token, and {1000 * floor_s:.2f} to read the weights"
        yield Figure("One stream, against its floor", floor_s / per_token_s, detail, least=0.7)
        ours, best = driver.bulk_tokens_per_s(), max(rate for rate in rates.values() if isinstance(rate, float))
        shown = "; ".join(f"{way} {rate if isinstance(rate, str) else round(rate)}" for way, rate in rates.items())
        yield Figure("Bulk, over transformers' best", ours / best, f"{ours:,.0f} tokens/s; {shown}", least=2)

    def coserving(self) -> Iterator[Figure]:
        return self._driver.coserving()

    def gate(self) -> Iterator[Figure]:
        def tell_toy(pid: int | None) -> None:
            if self._toy:
                self._nvml.pids[1:], self._nvml.samples = ([pid], [(pid, 100)]) if pid else ([], [])
                self._nvml.figure = 100 if pid else 0

        return neighbour.figures(self.bench, self._driver, tell_toy)


def run(toy: bool, layers: int | None, out: Path, root: Path) -> int:
    """The exit status is 1 if a part broke or a check failed. A missed target of speed is only reported."""
    if not toy and not torch.cuda.is_available():
        sys.exit("torch finds no GPU. To try the report without one, add --toy.")
    parts, began, status = Parts(toy, layers, root), time.monotonic(), 0
    versions = ", ".join(f"{module.__name__} {module.__version__}" for module in (torch, triton, transformers))
    title = f"# The GPU path on {parts.bench.device.product}\n\n{versions}." + f" {layers} layers." * bool(layers)
    figures: list[Figure] = []
    out.mkdir(parents=True, exist_ok=True)

    def note(figure: Figure) -> None:
        figures.append(figure._replace(value=float(figure.value)))
        print(f"{time.monotonic() - began:4.0f} s {_row(figure)}", flush=True)
        table = ["| | Measured | Target | Met | |", "|---|---|---|---|---|", *map(_row, figures)]
        (out / "gpu.md").write_text("\n".join([title, "", *table, ""]))
        (out / "gpu.json").write_text(json.dumps([each._asdict() | {"met": each.met} for each in figures], indent=1))

    # The expert models come before the dense one, whose engine keeps the device's memory to the end.
    large = parts.latent, parts.qwen3_moe, parts.glm4_moe_lite
    for part in (parts.parity, parts.attention, *large, parts.speed, parts.coserving, parts.gate):
        try:
            with torch.no_grad():
                for figure in part():
                    note(figure)
                    status |= part in (parts.parity, parts.gate) and not figure.met
        except Exception as error:
            traceback.print_exc()
            note(Figure(f"Errors in {part.__name__}", 1, repr(error)[:200], most=0))
            status = 1
        if part in large and not toy:  # Each model fills the device.
            gc.collect()
            torch.cuda.empty_cache()
    print(f"The report is in {out / 'gpu.md'}")
    return int(status)


def _row(figure: Figure) -> str:
    target = f"at most {figure.most:g}" if figure.least is None else f"at least {figure.least:g}"
    return f"| {figure.name} | {figure.value:.3g} | {target} | {'yes' if figure.met else 'NO'} | {figure.detail} |"
