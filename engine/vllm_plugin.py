"""Slackwater's policy inside vLLM: `vllm serve MODEL --scheduler-cls slackwater.engine.vllm_plugin.Scheduler`.

vLLM's own scheduler still builds every step. This one sets aside the requests that the step must not have, and lowers
its token budget. A running request that is set aside keeps its KV blocks.

It runs in vLLM's environment, so it may import only vLLM, NumPy, `core` and `engine.scheduling`.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import vllm
from vllm.config import CUDAGraphMode
from vllm.logger import init_logger
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler as VllmScheduler
from vllm.v1.engine import EngineCoreEventType, EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import Request, RequestStatus

from slackwater.core import vllm_plugin as protocol
from slackwater.engine.scheduling.output import SchedulerOutput
from slackwater.engine.scheduling.policy import StepKind
from slackwater.engine.scheduling.step_limiter import StepLimiter, Tokens, shape_of

log = init_logger("vllm.slackwater")  # vLLM prints only the loggers under its own name.

_QUEUED = frozenset(protocol.PRIORITIES.values())


class Scheduler(AsyncScheduler):
    """The class that vLLM is given. Which one it gets depends on its version and its settings."""

    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        overlaps = vllm_config.scheduler_config.async_scheduling
        if getattr(vllm_config, "diffusion_config", None):
            raise ValueError("A diffusion model needs a scheduler of its own; start vLLM without --scheduler-cls.")
        if reason := _why_not(vllm_config):
            log.warning("Slackwater's scheduler is off, and vLLM's own is used: %s.", reason)
            return (AsyncScheduler if overlaps else VllmScheduler)(vllm_config, *args, **kwargs)
        log.info("Slackwater's scheduler is on: live requests go ahead of its queued ones.")
        return (_AsyncPolicyScheduler if overlaps else _PolicyScheduler)(vllm_config, *args, **kwargs)


def _why_not(config: Any) -> str | None:
    if not protocol.is_tested(vllm.__version__):
        return f"it was tested with vLLM {' and '.join(protocol.TESTED_VERSIONS)}, and this is {vllm.__version__}"
    if config.model_config.runner_type != "generate":
        return "this model does not generate text"
    if config.parallel_config.data_parallel_size > 1:
        return "data-parallel ranks that share experts step together, and each scheduler sees only its own requests"
    if config.kv_transfer_config or config.ec_transfer_config:
        return "a connector's transfers hold KV blocks that cannot be preempted"
    if config.speculative_config and (config.model_config.is_hybrid or config.model_config.is_attention_free):
        return "with speculative decoding, a request that is left out of a step would lose its recurrent state"
    return None


class _PolicyScheduler(VllmScheduler):
    running: list[Request]
    waiting: Any
    max_num_scheduled_tokens: int
    max_num_active_reqs: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._limiter = StepLimiter(in_graphs=self.vllm_config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE)
        self._control_requests: list[Request] = []
        self._launched: deque[tuple[SchedulerOutput, float]] = deque()
        self._set_aside: list[Request] = []
        """Running requests that the step being built leaves out."""
        self._waiting_aside: list[Request] = []
        self._needs_full_budget = False
        """The last queued step was empty. Some prompts cannot be cut anywhere, such as those of Mamba models."""
        self._allocate_slots = self.kv_cache_manager.allocate_slots
        self.kv_cache_manager.allocate_slots = self._allocate_or_preempt

    def add_request(self, request: Request) -> None:
        if request.priority != protocol.CONTROL_PRIORITY:
            super().add_request(request)
            return
        self._control_requests.append(request)
        for event in (EngineCoreEventType.QUEUED, EngineCoreEventType.SCHEDULED):  # vLLM's metrics count from these.
            request.record_event(event)
        with suppress(ValueError):  # With no controls, it only asks for the status.
            sent = (request.sampling_params.extra_args or {}).get(protocol.CONTROLS_FIELD)
            self._limiter.policy.controls = protocol.decode_controls(sent)

    def get_num_unfinished_requests(self) -> int:
        """vLLM's loop spins while this is above zero, so paused requests do not count."""
        count: int = super().get_num_unfinished_requests()
        if self._limiter.policy.controls.paused:
            counted = self.waiting if self.pause_state is PauseState.UNPAUSED else ()
            count -= sum(map(_is_queued, (*self.running, *counted)))
        return max(count, 0) + len(self._control_requests)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        now = time.monotonic()
        live, queued = _by_tier(self.running)
        live_waiting, queued_waiting = _by_tier(self.waiting)
        arrivals = len(live_waiting) + sum(map(_is_arriving, self.kv_holding_waiting))
        has_queued = bool(queued or queued_waiting)
        kind = self._limiter.next_step(now, has_sync=bool(live or arrivals), has_queued=has_queued)

        # While the queue is starved, it keeps one slot, or the next that comes free.
        starved = has_queued and self._limiter.policy.queue_is_starved and self.max_num_active_reqs > 1
        budget = self.max_num_scheduled_tokens
        chosen: list[Request] = []
        admitted: list[Request] = []
        live_prompts = [*live_waiting, *filter(_is_prefill, live)]
        if kind is StepKind.SYNC and (arrivals or live_prompts):
            self._make_room(arrivals, live_prompts, queued, kept=starved)
            queued_waiting = _by_tier(self.waiting)[1]
        elif kind and has_queued:
            beside = live if kind is StepKind.SYNC else []
            budget, chosen, admitted = self._choose(now, kind, beside, queued, queued_waiting)

        taken = {*chosen, *admitted}
        self._set_aside = [each for each in queued if each not in taken]
        self._waiting_aside = [each for each in queued_waiting if each not in taken]
        if kind is StepKind.MIN_SHARE:
            self._set_aside, self._waiting_aside, live = live + self._set_aside, live_waiting + self._waiting_aside, []
        with self._only(live + chosen, admitted, budget, spare_slots=starved and not queued and kind is StepKind.SYNC):
            output = super().schedule(*args, **kwargs)
        self._launched.append((self._record_launch(kind or StepKind.QUEUED, output), now))
        stalled = kind is StepKind.QUEUED and not any(step.shape.tokens for step, _ in self._launched)
        self._needs_full_budget = stalled and any(map(_is_ready, taken))
        return output

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        queued = sum(map(_is_queued, self.requests.values()))
        self._limiter.record_end(
            *self._launched.popleft(),
            time.monotonic(),
            has_sync=queued < len(self.requests),
            has_queued=queued > 0,
            timed=not scheduler_output.scheduled_encoder_inputs,
        )
        while self._control_requests:
            self._answer(self._control_requests.pop(), outputs)
        return outputs

    def _answer(self, request: Request, outputs: dict[int, EngineCoreOutputs]) -> None:
        limiter, name = self._limiter, request.request_id
        estimates = limiter.target_estimates()
        status = protocol.encode(
            protocol.PluginStatus(self.max_num_active_reqs, limiter.sync_s, limiter.queued_s, estimates)
        )
        sent = outputs.setdefault(request.client_index, EngineCoreOutputs())
        sent.outputs.append(
            EngineCoreOutput(
                name, [], finish_reason=FinishReason.STOP, stop_reason=status, events=request.take_events()
            )
        )
        if self.finished_req_ids_dict is not None:  # A data-parallel load balancer counts the requests in flight.
            sent.finished_requests = {name, *(sent.finished_requests or ())}

    def _make_room(self, arrivals: int, prompts: list[Request], queued: list[Request], kept: int) -> None:
        """Preempts those of `queued` that hold a slot, or a place in the encoder's cache, which live `prompts` need."""
        if any(each.has_encoder_inputs for each in prompts):
            for request in [each for each in queued if self.encoder_cache_manager.get_cached_input_ids(each)]:
                queued.remove(request)
                self._preempt(request)
        free_slots = (
            self.max_num_active_reqs - self.num_waiting_for_streaming_input - sum(map(_is_running, self.running))
        )
        for _ in range(min(arrivals - free_slots, len(queued) - kept)):
            self._preempt(queued.pop())

    def _within_max_loras(self, live: list[Request], running: list[Request]) -> list[Request]:
        """vLLM checks its limit on adapters only when it admits a request, and then cannot see those set aside."""
        adapters, fitting = {each.lora_request.lora_int_id for each in live if each.lora_request}, []
        for request in running:
            wanted = adapters | {request.lora_request.lora_int_id} if request.lora_request else adapters
            if wanted == adapters or len(wanted) <= self.lora_config.max_loras:
                adapters = wanted
                fitting.append(request)
        return fitting

    def _choose(
        self, now: float, kind: StepKind, live: list[Request], running: list[Request], waiting: list[Request]
    ) -> tuple[int, list[Request], list[Request]]:
        """The step's token budget, and the running and the waiting queued requests that may share it.

        vLLM fills the budget in that order, so only the last prefill is cut.
        """
        running = self._within_max_loras(live, running)
        decodes = [each for each in running if not _is_prefill(each) and _wants_token(each)]
        prefills = list(filter(_is_prefill, running))
        if live:  # Encoding an image takes longer than any limit allows.
            prefills, waiting = ([each for each in some if not each.has_encoder_inputs] for some in (prefills, waiting))
        elif self._needs_full_budget:
            return self.max_num_scheduled_tokens, decodes + prefills, list(filter(_is_ready, waiting))[:1]
        live_shape = shape_of(_pending(each) for each in live if _wants_token(each))
        offered = [_pending(each) for each in decodes]
        allowance = self._limiter.allowance(now, kind, live_shape, offered, map(_pending, (*prefills, *waiting)))
        decodes = decodes[: allowance.decodes]
        if not allowance.prefill_tokens:
            return self.max_num_scheduled_tokens, decodes, []
        budget = shape_of(offered, live_shape).tokens + allowance.prefill_tokens
        return min(budget, self.max_num_scheduled_tokens), decodes + prefills, waiting

    @contextmanager
    def _only(self, running: list[Request], admitted: list[Request], budget: int, spare_slots: int) -> Iterator[None]:
        """Show vLLM's scheduler only `running`, and after the live requests that wait, only `admitted`."""
        limits = self.max_num_scheduled_tokens, self.max_num_active_reqs
        self.running, self.max_num_scheduled_tokens = running, budget
        self.max_num_active_reqs -= len(self._set_aside) + spare_slots
        self.waiting.remove_requests({*self._waiting_aside, *admitted})
        for request in admitted:
            self.waiting.add_request(request)
        try:
            yield
        finally:
            self.max_num_scheduled_tokens, self.max_num_active_reqs = limits
            self.running += self._set_aside
            for request in self._waiting_aside:
                self.waiting.add_request(request)
            self._set_aside, self._waiting_aside = [], []

    def _allocate_or_preempt(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        """A live request that finds no KV blocks takes those of queued requests, which vLLM cannot see in this step."""
        if (blocks := self._allocate_slots(request, *args, **kwargs)) is not None or _is_queued(request):
            return blocks
        # vLLM also refuses for other reasons, so one step frees no more than the whole request could need.
        free_blocks = self.kv_cache_manager.block_pool.get_num_free_blocks
        enough = free_blocks() + (request.num_tokens // self.block_size + 2) * len(self.kv_cache_config.kv_cache_groups)
        while blocks is None and free_blocks() < enough:
            victims = [each for each in self._set_aside if _is_queued(each) and self._request_blocks_can_be_freed(each)]
            # A starved queue keeps one sequence, unless no other live request could ever make room.
            keeps_one = self._limiter.policy.queue_is_starved and any(each is not request for each in self.running)
            if len(victims) <= keeps_one:
                break
            self._set_aside.remove(victim := victims[-1])
            self._preempt(victim)
            self.waiting.remove_request(victim)
            self._waiting_aside.append(victim)
            self.max_num_active_reqs += 1
            blocks = self._allocate_slots(request, *args, **kwargs)
        return blocks

    def _preempt(self, request: Request) -> None:
        """The request loses its slot and its KV blocks, keeps its tokens, and goes back to `waiting`."""
        self._preempt_request(request, time.monotonic(), drop_stale_output=self.requires_kv_delivery)

    def _record_launch(self, kind: StepKind, output: Any) -> SchedulerOutput:
        live: list[Tokens] = []
        queued: list[Tokens] = []
        for request_id, number in output.num_scheduled_tokens.items():
            request = self.requests[request_id]  # vLLM has already counted these tokens as computed.
            drafts = len(output.scheduled_spec_decode_tokens.get(request_id, ()))
            tokens = Tokens(request.num_computed_tokens - number, number, 0 if request.is_prefill_chunk else 1 + drafts)
            (queued if _is_queued(request) else live).append(tokens)
        live_shape = shape_of(live)
        return self._limiter.record_launch(kind, shape_of(queued, live_shape), live_shape)


class _AsyncPolicyScheduler(_PolicyScheduler, AsyncScheduler):
    """For when vLLM plans a step while the one before runs, as it does on a GPU."""


def _is_queued(request: Request) -> bool:
    return request.priority in _QUEUED


def _is_running(request: Request) -> bool:
    return bool(request.status == RequestStatus.RUNNING)


def _is_prefill(request: Request) -> bool:
    return _pending(request).sampled < _pending(request).number


def _is_ready(request: Request) -> bool:
    """False while it waits for something other than its turn, such as its grammar."""
    return request.status in (RequestStatus.WAITING, RequestStatus.RUNNING, RequestStatus.PREEMPTED)


def _is_arriving(request: Request) -> bool:
    """For a request that waits and holds KV blocks. A session that waits for its client's input needs no step."""
    return not _is_queued(request) and request.status != RequestStatus.WAITING_FOR_STREAMING_REQ


def _by_tier(requests: Iterable[Request]) -> tuple[list[Request], list[Request]]:
    """The live requests in their order, and the queued ones with flex first and then the oldest."""
    live: list[Request] = []
    queued: list[Request] = []
    for request in requests:
        (queued if request.priority in _QUEUED else live).append(request)
    return live, sorted(queued, key=lambda each: (each.priority, each.arrival_time))


def _pending(request: Request) -> Tokens:
    number = request.num_tokens_with_spec + request.num_output_placeholders - request.num_computed_tokens
    return Tokens(request.num_computed_tokens, number, min(1 + len(request.spec_token_ids), number))


def _wants_token(request: Request) -> bool:
    """False while the step under way is sampling the request's last token, or one that it must wait for."""
    is_ending = request.num_output_placeholders and request.num_output_tokens + 1 >= request.max_tokens
    return not is_ending and _pending(request).number > 0
