"""The serialized form of `core`'s types: in the store, and between a gateway and a worker, which may be two releases.

A record's field names and their order are the format. Never rename, reorder or remove one, and give a new one a
default, so that older bytes can still be read. The types that the records copy are free to change.

A new field of a request, at any depth, also names the version that adds it: `min_p: float = versions.since(2, 0.0)`.
That raises `REQUEST_VERSION`, and a request that sets the field is run only by workers of that version or a later one.
A new value for an old field is not detected in this way, so give it a field of its own.

They are plain dataclasses, which msgspec reads and writes, because `core` imports only the standard library.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, Self

from slackwater.core import versions
from slackwater.core.activity import Preemption, Snapshot, TargetEstimate, Transfers
from slackwater.core.errors import Failure, Kind
from slackwater.core.extra_fields import ExtraFields
from slackwater.core.models import Capabilities, Controls, Prices
from slackwater.core.requests import EncodeRequest, Forwarded, GenerateRequest, Image, Request, Sampling, Tool, Tools
from slackwater.core.results import Choice, Delta, Generation, PoolingOutput, TokenLogprob, ToolCall, Usage

_FinishReason = Literal["stop", "length", "tool_calls"]
_CONTROLS = Controls()


@dataclass(slots=True)
class SamplingRecord:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int | None = None
    n: int = 1
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    min_p: float = versions.since(2, 0.0)
    min_tokens: int = versions.since(2, 0)
    stop_token_ids: tuple[int, ...] = versions.since(2, ())

    @classmethod
    def of(cls, value: Sampling) -> Self:
        return cls(
            value.temperature,
            value.top_p,
            value.top_k,
            value.presence_penalty,
            value.frequency_penalty,
            value.repetition_penalty,
            value.logit_bias,
            value.seed,
            value.n,
            value.max_tokens,
            value.stop,
            value.ignore_eos,
            value.logprobs,
            value.min_p,
            value.min_tokens,
            value.stop_token_ids,
        )

    def load(self) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self.logit_bias,
            seed=self.seed,
            n=self.n,
            max_tokens=self.max_tokens,
            stop=self.stop,
            ignore_eos=self.ignore_eos,
            logprobs=self.logprobs,
            min_p=self.min_p,
            min_tokens=self.min_tokens,
            stop_token_ids=self.stop_token_ids,
        )


@dataclass(slots=True)
class ToolRecord:
    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool = versions.since(2, False)

    @classmethod
    def of(cls, value: Tool) -> Self:
        return cls(value.name, value.description, value.parameters, value.strict)

    def load(self) -> Tool:
        return Tool(name=self.name, description=self.description, parameters=self.parameters, strict=self.strict)


@dataclass(slots=True)
class ToolsRecord:
    offered: tuple[ToolRecord, ...]
    required: bool = False
    named: str | None = None
    parallel: bool = True
    only: tuple[str, ...] | None = versions.since(2, None)

    @classmethod
    def of(cls, value: Tools) -> Self:
        return cls(tuple(map(ToolRecord.of, value.offered)), value.required, value.named, value.parallel, value.only)

    def load(self) -> Tools:
        return Tools(
            offered=tuple(map(ToolRecord.load, self.offered)),
            required=self.required,
            named=self.named,
            parallel=self.parallel,
            only=self.only,
        )


@dataclass(slots=True)
class ImageRecord:
    url: str
    message: int
    offset: int
    low_detail: bool = False

    @classmethod
    def of(cls, value: Image) -> Self:
        return cls(value.url, value.message, value.offset, value.low_detail)

    def load(self) -> Image:
        return Image(url=self.url, message=self.message, offset=self.offset, low_detail=self.low_detail)


@dataclass(slots=True)
class ForwardedRecord:
    fields: dict[str, Any] = field(default_factory=dict)
    unsupported: str | None = None
    adapter: str | None = None
    headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, value: Forwarded) -> Self:
        return cls(value.fields, value.unsupported, value.adapter, value.headers)

    def load(self) -> Forwarded:
        return Forwarded(fields=self.fields, unsupported=self.unsupported, adapter=self.adapter, headers=self.headers)


@dataclass(slots=True)
class GenerateRequestRecord:
    messages: list[dict[str, Any]] | None = None
    text: str | None = None
    token_ids: list[int] | None = None
    sampling: SamplingRecord = field(default_factory=SamplingRecord)
    tools: ToolsRecord | None = None
    schema: dict[str, Any] | None = None
    images: tuple[ImageRecord, ...] = ()
    template_kwargs: dict[str, Any] | None = None
    forwarded: ForwardedRecord | None = versions.since(2, None)
    continue_final_message: bool = versions.since(2, False)
    echo: bool = versions.since(2, False)

    @classmethod
    def of(cls, value: GenerateRequest) -> Self:
        return cls(
            value.messages,
            value.text,
            value.token_ids,
            SamplingRecord.of(value.sampling),
            ToolsRecord.of(value.tools) if value.tools else None,
            value.schema,
            tuple(map(ImageRecord.of, value.images)),
            value.template_kwargs,
            ForwardedRecord.of(value.forwarded) if value.forwarded else None,
            value.continue_final_message,
            value.echo,
        )

    def load(self) -> GenerateRequest:
        return GenerateRequest(
            messages=self.messages,
            text=self.text,
            token_ids=self.token_ids,
            sampling=self.sampling.load(),
            tools=self.tools.load() if self.tools else None,
            schema=self.schema,
            images=tuple(map(ImageRecord.load, self.images)),
            template_kwargs=self.template_kwargs,
            forwarded=self.forwarded.load() if self.forwarded else None,
            continue_final_message=self.continue_final_message,
            echo=self.echo,
        )


@dataclass(slots=True)
class EncodeRequestRecord:
    texts: tuple[str, ...]
    query: str | None = None
    pooling: Literal["mean", "cls"] | None = None
    truncate: bool = False
    top_k: int | None = None
    dimensions: int | None = None
    form: str = ""
    forwarded: ForwardedRecord | None = versions.since(2, None)
    prompt_name: str | None = versions.since(2, None)

    @classmethod
    def of(cls, value: EncodeRequest) -> Self:
        return cls(
            value.texts,
            value.query,
            value.pooling,
            value.truncate,
            value.top_k,
            value.dimensions,
            value.form,
            ForwardedRecord.of(value.forwarded) if value.forwarded else None,
            value.prompt_name,
        )

    def load(self) -> EncodeRequest:
        return EncodeRequest(
            texts=self.texts,
            query=self.query,
            pooling=self.pooling,
            truncate=self.truncate,
            top_k=self.top_k,
            dimensions=self.dimensions,
            form=self.form,
            forwarded=self.forwarded.load() if self.forwarded else None,
            prompt_name=self.prompt_name,
        )


REQUEST_VERSION = max(versions.newest_version(GenerateRequestRecord), versions.newest_version(EncodeRequestRecord))
"""The newest version of a request that this code can run."""


def request_version(request: Request) -> int:
    """The oldest version that can run `request`."""
    return versions.needed_version(_record_of(request))


def request_record(request: Request) -> Any:
    """What is serialized for `request`. It has no field that is newer than `request_version(request)`."""
    return versions.without_unused_fields(_record_of(request))


def _record_of(request: Request) -> GenerateRequestRecord | EncodeRequestRecord:
    return EncodeRequestRecord.of(request) if isinstance(request, EncodeRequest) else GenerateRequestRecord.of(request)


@dataclass(slots=True)
class FailureRecord:
    kind: Kind
    message: str
    param: str | None = None

    @classmethod
    def of(cls, value: Failure) -> Self:
        return cls(value.kind, value.message, value.param)

    def load(self) -> Failure:
        return Failure(kind=self.kind, message=self.message, param=self.param)


@dataclass(slots=True)
class TokenUsageRecord:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    @classmethod
    def of(cls, value: Usage) -> Self:
        return cls(value.prompt_tokens, value.cached_tokens, value.completion_tokens)

    def load(self) -> Usage:
        return Usage(
            prompt_tokens=self.prompt_tokens, cached_tokens=self.cached_tokens, completion_tokens=self.completion_tokens
        )


@dataclass(slots=True)
class _PlainTokenLogprobRecord:
    """An entry with no later field. It is a type of its own because `without_unused_fields` would slow every token."""

    token: str
    logprob: float
    top: tuple[tuple[str, float], ...] = ()


@dataclass(slots=True)
class TokenLogprobRecord(_PlainTokenLogprobRecord):
    token_bytes: bytes | None = None
    top_bytes: tuple[bytes | None, ...] = ()
    unscored: bool = False
    hidden_characters: int = 0

    @classmethod
    def of(cls, value: TokenLogprob) -> Any:
        """What is serialized for `value`."""
        if value.token_bytes is None and not (value.top_bytes or value.unscored or value.hidden_characters):
            return _PlainTokenLogprobRecord(value.token, value.logprob, value.top)
        later = value.token_bytes, value.top_bytes, value.unscored, value.hidden_characters
        return cls(value.token, value.logprob, value.top, *later)

    def load(self) -> TokenLogprob:
        return TokenLogprob(
            token=self.token,
            logprob=self.logprob,
            top=self.top,
            token_bytes=self.token_bytes,
            top_bytes=self.top_bytes,
            unscored=self.unscored,
            hidden_characters=self.hidden_characters,
        )


@dataclass(slots=True)
class ToolCallRecord:
    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""

    @classmethod
    def of(cls, value: ToolCall) -> Self:
        return cls(value.index, value.id, value.name, value.arguments)

    def load(self) -> ToolCall:
        return ToolCall(index=self.index, id=self.id, name=self.name, arguments=self.arguments)


@dataclass(slots=True)
class ExtraFieldsRecord:
    response: dict[str, Any] = field(default_factory=dict)
    choice: dict[str, Any] = field(default_factory=dict)
    message: dict[str, Any] = field(default_factory=dict)
    usage: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, value: ExtraFields) -> Self:
        return cls(value.response, value.choice, value.message, value.usage)

    def load(self) -> ExtraFields:
        return ExtraFields(response=self.response, choice=self.choice, message=self.message, usage=self.usage)


@dataclass(slots=True)
class ChoiceRecord:
    text: str
    finish_reason: _FinishReason
    logprobs: tuple[TokenLogprobRecord, ...] = ()
    reasoning: str = ""
    calls: tuple[ToolCallRecord, ...] = ()
    structured: bool = False
    extra: ExtraFieldsRecord | None = versions.since(2, None)
    stop_sequence: str | None = versions.since(2, None)

    @classmethod
    def of(cls, value: Choice) -> Self:
        return cls(
            value.text,
            value.finish_reason,
            tuple(map(TokenLogprobRecord.of, value.logprobs)),
            value.reasoning,
            tuple(map(ToolCallRecord.of, value.calls)),
            value.structured,
            ExtraFieldsRecord.of(value.extra) if value.extra else None,
            value.stop_sequence,
        )

    def load(self) -> Choice:
        return Choice(
            text=self.text,
            finish_reason=self.finish_reason,
            logprobs=tuple(map(TokenLogprobRecord.load, self.logprobs)),
            reasoning=self.reasoning,
            calls=tuple(map(ToolCallRecord.load, self.calls)),
            structured=self.structured,
            extra=self.extra.load() if self.extra else None,
            stop_sequence=self.stop_sequence,
        )


@dataclass(slots=True)
class GenerationRecord:
    choices: tuple[ChoiceRecord, ...]
    usage: TokenUsageRecord

    @classmethod
    def of(cls, value: Generation) -> Self:
        return cls(tuple(map(ChoiceRecord.of, value.choices)), TokenUsageRecord.of(value.usage))

    def load(self) -> Generation:
        return Generation(choices=tuple(map(ChoiceRecord.load, self.choices)), usage=self.usage.load())


@dataclass(slots=True)
class PoolingOutputRecord:
    usage: TokenUsageRecord
    vectors: tuple[bytes, ...] = ()
    scores: tuple[tuple[int, float], ...] = ()
    pooling: str | None = None
    form: str = ""

    @classmethod
    def of(cls, value: PoolingOutput) -> Self:
        return cls(TokenUsageRecord.of(value.usage), value.vectors, value.scores, value.pooling, value.form)

    def load(self) -> PoolingOutput:
        return PoolingOutput(
            usage=self.usage.load(), vectors=self.vectors, scores=self.scores, pooling=self.pooling, form=self.form
        )


@dataclass(slots=True)
class _PlainDeltaRecord:
    """A delta with no later field. It is a type of its own because `without_unused_fields` would slow every token."""

    index: int = 0
    text: str = ""
    logprobs: tuple[TokenLogprobRecord, ...] = ()
    finish_reason: _FinishReason | None = None
    usage: TokenUsageRecord | None = None
    reasoning: str = ""
    calls: tuple[ToolCallRecord, ...] = ()
    structured: bool = False
    encoding: PoolingOutputRecord | None = None


@dataclass(slots=True)
class DeltaRecord(_PlainDeltaRecord):
    extra: ExtraFieldsRecord | None = versions.since(2, None)
    stop_sequence: str | None = versions.since(2, None)

    @classmethod
    def of(cls, value: Delta) -> Any:
        """What is serialized for `value`."""
        plain = (
            value.index,
            value.text,
            tuple(map(TokenLogprobRecord.of, value.logprobs)),
            value.finish_reason,
            TokenUsageRecord.of(value.usage) if value.usage else None,
            value.reasoning,
            tuple(map(ToolCallRecord.of, value.calls)),
            value.structured,
            PoolingOutputRecord.of(value.pooling_output) if value.pooling_output else None,
        )
        if not value.extra and value.stop_sequence is None:
            return _PlainDeltaRecord(*plain)
        extra = ExtraFieldsRecord.of(value.extra) if value.extra else None
        return versions.without_unused_fields(cls(*plain, extra, value.stop_sequence))

    def load(self) -> Delta:
        return Delta(
            index=self.index,
            text=self.text,
            logprobs=tuple(map(TokenLogprobRecord.load, self.logprobs)),
            finish_reason=self.finish_reason,
            usage=self.usage.load() if self.usage else None,
            reasoning=self.reasoning,
            calls=tuple(map(ToolCallRecord.load, self.calls)),
            structured=self.structured,
            pooling_output=self.encoding.load() if self.encoding else None,
            extra=self.extra.load() if self.extra else None,
            stop_sequence=self.stop_sequence,
        )


@dataclass(slots=True)
class CapabilitiesRecord:
    task: Literal["generate", "embed", "rerank"] = "generate"
    vision: bool = False
    reasoning: bool = False
    tools: bool = True
    known: bool = True
    attached: bool = versions.since(2, False)
    adapters: tuple[str, ...] = versions.since(2, ())
    sampling_defaults: tuple[tuple[str, int | float], ...] = versions.since(2, ())
    prompt_names: tuple[str, ...] = versions.since(2, ())

    @classmethod
    def of(cls, value: Capabilities) -> Self:
        return cls(
            value.task,
            value.vision,
            value.reasoning,
            value.tools,
            value.known,
            value.attached,
            value.adapters,
            value.sampling_defaults,
            value.prompt_names,
        )

    def load(self) -> Capabilities:
        return Capabilities(
            task=self.task,
            vision=self.vision,
            reasoning=self.reasoning,
            tools=self.tools,
            known=self.known,
            attached=self.attached,
            adapters=self.adapters,
            sampling_defaults=self.sampling_defaults,
            prompt_names=self.prompt_names,
        )


@dataclass(slots=True)
class ControlsRecord:
    """A model that no operator has steered is stored as `{}`, and follows the defaults of each release."""

    paused: bool = _CONTROLS.paused
    slack: float = _CONTROLS.slack
    min_share: float = _CONTROLS.min_share
    max_wait_s: float = _CONTROLS.max_wait_s
    max_queued: int | None = _CONTROLS.max_queued
    gate_close: float = _CONTROLS.gate_close
    gate_open: float = _CONTROLS.gate_open
    token_target_ms: float | None = versions.since(2, None)
    hours: str | None = versions.since(2, None)
    time_zone: str = versions.since(2, "UTC")

    @classmethod
    def of(cls, value: Controls) -> Self:
        return cls(
            value.paused,
            value.slack,
            value.min_share,
            value.max_wait_s,
            value.max_queued,
            value.gate_close,
            value.gate_open,
            value.token_target_ms,
            value.hours,
            value.time_zone,
        )

    def load(self) -> Controls:
        return Controls(
            paused=self.paused,
            slack=self.slack,
            min_share=self.min_share,
            max_wait_s=self.max_wait_s,
            max_queued=self.max_queued,
            gate_close=self.gate_close,
            gate_open=self.gate_open,
            token_target_ms=self.token_target_ms,
            hours=self.hours,
            time_zone=self.time_zone,
        )


@dataclass(slots=True)
class PricesRecord:
    input: float
    cached_input: float
    output: float
    queued_discount: float = 0.5

    @classmethod
    def of(cls, value: Prices) -> Self:
        return cls(value.input, value.cached_input, value.output, value.queued_discount)

    def load(self) -> Prices:
        return Prices(
            input=self.input, cached_input=self.cached_input, output=self.output, queued_discount=self.queued_discount
        )


@dataclass(slots=True)
class TransfersRecord:
    outcomes: dict[str, int] = field(default_factory=dict)
    tokens: int = 0
    bytes: int = 0
    nixl_bytes: int = 0
    seconds: float = 0.0

    @classmethod
    def of(cls, value: Transfers) -> Self:
        return cls(value.outcomes, value.tokens, value.bytes, value.nixl_bytes, value.seconds)

    def load(self) -> Transfers:
        return Transfers(
            outcomes=self.outcomes,
            tokens=self.tokens,
            bytes=self.bytes,
            nixl_bytes=self.nixl_bytes,
            seconds=self.seconds,
        )


@dataclass(slots=True)
class SnapshotRecord:
    device_label: str
    device_product: str | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    kv_tokens: int | None = None
    kv_in_use: int | None = None
    cache_hit_rate: float | None = None
    others: float | None = None
    sync_requests: int = 0
    flex_requests: int = 0
    sync_share: float = 0.0
    stuck: bool = False
    sm_activity: float | None = None
    unreachable: bool = False
    ranks: tuple[str, ...] = versions.since(2, ())
    expert_parallel: bool = versions.since(2, False)
    transfers: TransfersRecord | None = versions.since(2, None)
    target_estimates: tuple[tuple[float, float], ...] = versions.since(2, ())
    preemption: Preemption | None = versions.since(2, None)

    @classmethod
    def of(cls, value: Snapshot) -> Self:
        return cls(
            value.device_label,
            value.device_product,
            value.memory_used,
            value.memory_total,
            value.kv_tokens,
            value.kv_in_use,
            value.cache_hit_rate,
            value.others,
            value.sync_requests,
            value.flex_requests,
            value.sync_share,
            value.stuck,
            value.sm_activity,
            value.unreachable,
            value.ranks,
            value.expert_parallel,
            TransfersRecord.of(value.transfers) if value.transfers else None,
            tuple((each.token_ms, each.queued_tokens_per_s) for each in value.target_estimates),
            value.preemption,
        )

    def load(self) -> Snapshot:
        return Snapshot(
            device_label=self.device_label,
            device_product=self.device_product,
            memory_used=self.memory_used,
            memory_total=self.memory_total,
            kv_tokens=self.kv_tokens,
            kv_in_use=self.kv_in_use,
            cache_hit_rate=self.cache_hit_rate,
            others=self.others,
            sync_requests=self.sync_requests,
            flex_requests=self.flex_requests,
            sync_share=self.sync_share,
            stuck=self.stuck,
            sm_activity=self.sm_activity,
            unreachable=self.unreachable,
            ranks=self.ranks,
            expert_parallel=self.expert_parallel,
            transfers=self.transfers.load() if self.transfers else None,
            target_estimates=tuple(TargetEstimate(*pair) for pair in self.target_estimates),
            preemption=self.preemption,
        )
