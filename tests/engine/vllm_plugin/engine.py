"""vLLM's real scheduler and KV cache manager, around a model that computes nothing and a clock that only steps move.

It imports vLLM, so it runs in vLLM's environment. The model checks every block that a step reads.
"""

import functools
import itertools
import os
from collections import Counter, deque
from types import SimpleNamespace
from typing import NamedTuple

import torch
from vllm import SamplingParams
from vllm.config import CUDAGraphMode, LoRAConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from slackwater.core import vllm_plugin as protocol
from slackwater.core.models import Controls
from slackwater.core.requests import Tier
from slackwater.engine import vllm_plugin

BLOCK = 32
init_none_hash(sha256)


@functools.cache
def _config():
    arguments = EngineArgs(model=os.environ["MODEL_FOLDER"], max_model_len=2048, block_size=BLOCK, enforce_eager=True)
    config = arguments.create_engine_config()
    return config, StructuredOutputManager(config)


class Step(NamedTuple):
    live_tokens: int
    queued_tokens: int
    seconds: float


class Engine:
    """A step takes `step_s(tokens, sampled)`. With `overlaps`, it is planned before the one under way has ended."""

    def __init__(
        self,
        step_s=lambda tokens, sampled: 0.02 + 0.0002 * tokens,
        *,
        blocks=2000,
        slots=64,
        policy="priority",
        overlaps=False,
        chunked_prefill=True,
        max_loras=0,
        graphs=True,
    ):
        config, grammars = _config()
        settings = config.scheduler_config
        settings.max_num_seqs, settings.policy, settings.async_scheduling = slots, policy, overlaps
        settings.enable_chunked_prefill = chunked_prefill
        config.lora_config = LoRAConfig(max_loras=max_loras) if max_loras else None
        config.compilation_config.cudagraph_mode = CUDAGraphMode.PIECEWISE if graphs else CUDAGraphMode.NONE
        config.cache_config.num_gpu_blocks = blocks
        spec = FullAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float32)
        cache = KVCacheConfig(blocks, [], [KVCacheGroupSpec(["layer"], spec)])
        self.scheduler = vllm_plugin.Scheduler(
            vllm_config=config, kv_cache_config=cache, structured_output_manager=grammars, block_size=BLOCK
        )
        self.now, self.step_s, self._depth = 0.0, step_s, 1 + overlaps
        vllm_plugin.time = SimpleNamespace(monotonic=lambda: self.now)
        self.requests, self.outputs, self.endings, self.computed = {}, {}, {}, Counter()
        self.steps = []
        self._names, self._launched = map(str, itertools.count()), deque()
        self._tokens, self._block_tables, self._kv = {}, {}, {}

    def add(self, tier, prompt, output, seed=None, *, priority=None, extra_args=None, adapter=0):
        """Requests with the same `seed` have the same tokens."""
        name = next(self._names)
        first = 7919 * (int(name) if seed is None else seed)
        self._tokens[name] = [(first + 31 * index) % 49_000 for index in range(prompt + output + 2)]
        self.requests[name] = request = Request(
            name,
            self._tokens[name][:prompt],
            SamplingParams(max_tokens=output, ignore_eos=True, extra_args=extra_args),
            None,
            arrival_time=self.now,
            priority=protocol.PRIORITIES.get(tier, 0) if priority is None else priority,
            lora_request=LoRARequest(f"adapter {adapter}", adapter, "/none") if adapter else None,
            block_hasher=get_request_block_hasher(BLOCK, sha256),
        )
        self.outputs[name] = []
        self.scheduler.add_request(request)
        return request

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def send_controls(self, text):
        return self.add(Tier.SYNC, 1, 1, priority=protocol.CONTROL_PRIORITY, extra_args={protocol.CONTROLS_FIELD: text})

    def steer(self, **controls):
        """Sends the controls as a worker does, and gives the status that comes back."""
        name = self.send_controls(protocol.encode(Controls(**controls))).request_id
        while name not in self.endings:
            self.step()
        return protocol.decode_status(self.endings[name].stop_reason)

    def is_right(self, request):
        """Whether it has sent its whole answer, and each token once."""
        expected = self._tokens[request.request_id][request.num_prompt_tokens :][: request.max_tokens]
        return self.outputs[request.request_id] == expected

    @property
    def has_work(self):
        return bool(self._launched) or self.scheduler.has_requests()

    def step(self):
        """One turn of vLLM's loop. It gives the outputs for the clients."""
        if self.scheduler.has_requests():
            planned = self.scheduler.schedule()
            self._launched.append((planned, *self._execute(planned)))
            if len(self._launched) < self._depth and (planned.num_scheduled_tokens or self.scheduler.has_requests()):
                return []
        if not self._launched:
            return []
        planned, result, step = self._launched.popleft()
        self.now += step.seconds
        self.steps.append(step)
        sent = [out for each in self.scheduler.update_from_output(planned, result).values() for out in each.outputs]
        for each in sent:
            self.outputs[each.request_id] += each.new_token_ids
            if each.finished:
                self.endings[each.request_id] = each
        return sent

    def _execute(self, planned):
        """Like vLLM's model runner, it knows of a request's blocks only what the scheduler's outputs have told it."""
        starts, cached = {}, planned.scheduled_cached_reqs
        for name in planned.preempted_req_ids or ():
            self._block_tables.pop(name, None)
        for new in planned.scheduled_new_reqs:
            self._block_tables[new.req_id], starts[new.req_id] = list(new.block_ids[0]), new.num_computed_tokens
        for name, added, start in zip(cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True):
            kept = [] if name in cached.resumed_req_ids else self._block_tables[name]
            self._block_tables[name], starts[name] = kept + list(added[0] if added else ()), start

        names, sampled, counts = list(planned.num_scheduled_tokens), [], Counter()
        for name, count in planned.num_scheduled_tokens.items():
            tokens, table, end = self._tokens[name], self._block_tables[name], starts[name] + count
            for index in range(starts[name] // BLOCK, -(-end // BLOCK)):
                stored = self._kv.get(table[index], [])[: max(starts[name] - index * BLOCK, 0)]
                self._kv[table[index]] = (
                    stored + tokens[max(starts[name], index * BLOCK) : min(end, (index + 1) * BLOCK)]
                )
            self.computed[name] += count
            counts[self.requests[name].priority in protocol.PRIORITIES.values()] += count
            sampled.append([] if self.requests[name].is_prefill_chunk else [tokens[end]])
        for name, count in planned.num_scheduled_tokens.items():
            end = starts[name] + count
            read = [token for block in self._block_tables[name] for token in self._kv.get(block, ())]
            assert read[:end] == self._tokens[name][:end], f"request {name} read another's blocks"
        seconds = self.step_s(counts.total(), sum(map(len, sampled))) if names else 1e-4
        result = ModelRunnerOutput(names, {name: index for index, name in enumerate(names)}, sampled)
        return result, Step(counts[False], counts[True], seconds)
