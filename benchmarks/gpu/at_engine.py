"""The parts of the report that run the kernels and the engine in this process, with no web package."""

import gc
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import pytest
import torch

from benchmarks.gpu import attention, experts, neighbour, peer
from benchmarks.gpu.bench import FULL, TOY, Bench, Figure
from benchmarks.gpu.serving import Driver, start_engine
from slackwater.core.models import Device
from slackwater.engine.execution import calibration
from slackwater.engine.models.registry import parse_config
from slackwater.kernels.interface import Heads
from tests.support.cuda import CudaOnCpu, spare_the_interpreter
from tests.support.nvml import FakeLibrary


class EngineParts:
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

    @cached_property
    def _bytes_per_s(self) -> float:
        return attention.bandwidth(self.bench)

    def _free_device(self) -> None:
        """Each model's engine fills the device, so the one before must be gone."""
        vars(self).pop("_driver", None)
        if not self._toy:
            gc.collect()
            torch.cuda.empty_cache()

    def parity(self) -> Iterator[Figure]:
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", str(self._root / "tests/kernels/test_gpu.py")]
        if self._toy:  # There is no device to keep apart, and another process would spend seconds importing torch.
            yield Figure("Exit status of the parity tests", pytest.main([*options, "-k", "256k"]), "one test", most=0)
            return
        self._free_device()
        others = "tests/kernels/test_gpu_products.py", "tests/kernels/test_fp8.py", "tests/engine/execution/test_gpu.py"
        command = [sys.executable, "-m", "pytest", *options, *others]
        tested = subprocess.run(command, cwd=self._root, capture_output=True, text=True)
        print(tested.stdout[-6000:] * bool(tested.returncode), end="")
        yield Figure("Exit status of the parity tests", tested.returncode, tested.stdout.splitlines()[-1], most=0)

    def attention(self) -> Iterator[Figure]:
        shape = self.bench.size.model
        query, kv = shape["num_attention_heads"], shape["num_key_value_heads"]
        yield from attention.figures(self.bench, Heads(query, kv, shape["hidden_size"] // query), self._bytes_per_s)

    def latent(self) -> Iterator[Figure]:
        yield attention.latent_decode(self.bench, self._bytes_per_s)

    def qwen3_moe(self) -> Iterator[Figure]:
        self._free_device()
        model = experts.RandomModel(self.bench, "Qwen3-30B-A3B", self._layers)
        yield from experts.products(self.bench, model, self._bytes_per_s)
        yield experts.one_stream(self.bench, model, self._bytes_per_s)

    def glm4_moe_lite(self) -> Iterator[Figure]:
        self._free_device()
        model = experts.RandomModel(self.bench, "GLM-4.7-Flash", self._layers)
        yield experts.one_stream(self.bench, model, self._bytes_per_s)

    def speed(self) -> Iterator[Figure]:
        bench, size, bytes_per_s = self.bench, self.bench.size, self._bytes_per_s
        self._free_device()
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
        floor_s = (config.weight_bytes - weights["model.embed_tokens.weight"].nbytes) / bytes_per_s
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
