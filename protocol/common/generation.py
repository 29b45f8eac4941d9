"""The fields that every dialect's text generation request shares, and their translation to `core` types."""

import re
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, StringConstraints

from slackwater.core.errors import Kind, RequestError
from slackwater.core.requests import Forwarded, GenerateRequest, Sampling
from slackwater.protocol.common.body import Body, optional
from slackwater.protocol.common.field_errors import FieldPath, field_error, printable
from slackwater.protocol.common.forwarding import forwarded_fields
from slackwater.protocol.common.limits import MAX_INT32
from slackwater.protocol.common.messages import Message, read_messages
from slackwater.protocol.common.options import RequestOptions, ServingFields
from slackwater.protocol.common.tools import (
    MAX_TOOLS,
    TOOL_CHOICE,
    TOOLS,
    ResponseFormat,
    ToolChoice,
    ToolDefinitions,
    read_schema,
    read_tools,
)

MAX_LOGPROBS = 20
MAX_ECHOED = 1 << 21
_MAX_STOPS = 16
_MAX_BIASES = _MAX_STOP_TOKENS = 1024
# Dividing logits by less than this overflows, and sampling at it is greedy anyway.
_MIN_TEMPERATURE = 1e-5
_TOKEN_ID = re.compile(r"0|[1-9][0-9]{0,8}")

# Fields that the native engine lacks and that would change the output, so that ignoring one would mislead. Each lists
# its no-op values, which are accepted.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "grammar": (),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "json_schema": (),
    "lora": (),
    "modalities": (["text"],),
    "prediction": (),
    "prompt_logprobs": (),
    "structured_outputs": (),
    "suffix": ("",),
    "use_beam_search": (False,),
    "web_search_options": (),
}
_CONTINUATION_FIELDS = ("continue_final_message", "add_generation_prompt")

_Stop = Annotated[str, StringConstraints(min_length=1, max_length=256)]


class StreamOptions(Body):
    include_usage: bool | None = optional("true or false; true adds a last chunk with the usage")


class GenerationBody(ServingFields):
    max_tokens: int | None = optional(
        "a whole number from 1 to 2,147,483,647; without it, the answer runs until it ends or fills the context",
        ge=1,
        le=MAX_INT32,
    )
    temperature: float | None = optional(
        "a number from 0 to 2; the default is 1, or an attached server's own", ge=0, le=2
    )
    top_p: float | None = optional("a number from 0 to 1", ge=0, le=1)
    top_k: int | None = optional("a whole number from 1 to 2,147,483,647, or 0 or -1 for no limit", ge=-1, le=MAX_INT32)
    min_p: float | None = optional(
        "a number from 0 to 1; the least probability that a token needs, as a share of the likeliest one's", ge=0, le=1
    )
    presence_penalty: float | None = optional("a number from -2 to 2", ge=-2, le=2)
    frequency_penalty: float | None = optional("a number from -2 to 2", ge=-2, le=2)
    repetition_penalty: float | None = optional("a number from 0.01 to 2; 1 changes nothing", ge=0.01, le=2)
    logit_bias: dict[str, Any] | None = optional(
        f"an object that maps at most {_MAX_BIASES:,} token ids to numbers from -100 to 100", max_length=_MAX_BIASES
    )
    seed: int | None = optional("a whole number that fits in 64 bits")
    n: int | None = optional("a whole number from 1 to 16", ge=1, le=16)
    stop: _Stop | Annotated[list[_Stop], Field(fail_fast=True)] | None = optional(
        f"a string of 1 to 256 characters, or a list of at most {_MAX_STOPS} such strings"
    )
    stop_token_ids: Annotated[list[Annotated[int, Field(ge=0, le=MAX_INT32)]], Field(fail_fast=True)] | None = optional(
        f"a list of at most {_MAX_STOP_TOKENS:,} token ids; each of them ends the answer", max_length=_MAX_STOP_TOKENS
    )
    min_tokens: int | None = optional(
        "a whole number from 0 to `max_tokens`; the answer does not end sooner", ge=0, le=MAX_INT32
    )
    ignore_eos: bool | None = optional("true or false; true keeps generating past the end-of-text token")
    stream: bool | None = optional("true or false; true answers with server-sent events")
    stream_options: StreamOptions | None = optional('an object such as {"include_usage": true}')
    response_format: ResponseFormat | None = optional('an object such as {"type": "json_object"}')

    @property
    def request_options(self) -> RequestOptions:
        return super().request_options._replace(stream=bool(self.stream))

    def sampling(
        self, at: FieldPath, *, logprobs: int | None, max_tokens: int | None = None, default_temperature: float = 1.0
    ) -> Sampling:
        temperature = default_temperature if self.temperature is None else self.temperature
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        if len(stop) > _MAX_STOPS:
            raise field_error((*at, "stop"), f"has {len(stop):,} strings; send at most {_MAX_STOPS}")
        max_tokens = max_tokens or self.max_tokens
        if max_tokens is not None and (self.min_tokens or 0) > max_tokens:
            raise field_error((*at, "min_tokens"), f"is above the limit of {max_tokens:,} tokens; lower it")
        return Sampling(
            # A top_p of 0 keeps only the likeliest token, which is greedy sampling.
            temperature=0.0 if temperature < _MIN_TEMPERATURE or self.top_p == 0 else temperature,
            top_p=self.top_p or 1.0,
            top_k=self.top_k if self.top_k and self.top_k > 0 else None,
            presence_penalty=self.presence_penalty or 0.0,
            frequency_penalty=self.frequency_penalty or 0.0,
            repetition_penalty=self.repetition_penalty or 1.0,
            logit_bias=_biases(self.logit_bias, (*at, "logit_bias")) if self.logit_bias else {},
            seed=self.seed,
            n=self.n or 1,
            max_tokens=max_tokens,
            stop=stop,
            ignore_eos=bool(self.ignore_eos),
            logprobs=logprobs,
            min_p=self.min_p or 0.0,
            min_tokens=self.min_tokens or 0,
            stop_token_ids=tuple(self.stop_token_ids or ()),
        )


class ChatFields(GenerationBody):
    max_completion_tokens: int | None = optional(
        "a whole number from 1 to 2,147,483,647; it wins over `max_tokens`", ge=1, le=MAX_INT32
    )
    logprobs: bool | None = optional("true or false; true reports each token's log probability")
    top_logprobs: int | None = optional(
        f"a whole number from 0 to {MAX_LOGPROBS}; how many alternatives to report per token", ge=0, le=MAX_LOGPROBS
    )
    tools: ToolDefinitions | None = optional(TOOLS, max_length=MAX_TOOLS)
    tool_choice: ToolChoice | None = optional(TOOL_CHOICE)
    parallel_tool_calls: bool | None = optional("true or false; false allows one call in an answer")
    reasoning_effort: str | None = optional('a string; the chat template gets it, and "none" turns thinking off')
    chat_template_kwargs: dict[str, Any] | None = optional('an object such as {"enable_thinking": false}')
    continue_final_message: bool | None = optional(
        "true or false; true goes on from the last message, which is the start of the assistant's answer"
    )

    def chat(
        self, messages: list[Message], at: FieldPath, forwarded: Forwarded, default_temperature: float = 1.0
    ) -> GenerateRequest:
        plain, images = read_messages(messages, at)
        kwargs = dict(self.chat_template_kwargs or {})
        if "chat_template" in kwargs:
            raise field_error((*at, "chat_template_kwargs", "chat_template"), "is not supported; leave it out")
        if self.reasoning_effort == "none":
            kwargs.setdefault("enable_thinking", False)
        elif self.reasoning_effort:
            kwargs.setdefault("reasoning_effort", self.reasoning_effort)
        request = GenerateRequest(
            messages=plain,
            sampling=self.chat_sampling(at, default_temperature),
            tools=read_tools(self.tools, self.tool_choice, self.parallel_tool_calls, at),
            schema=read_schema(self.response_format, at),
            images=images,
            template_kwargs=kwargs or None,
            forwarded=forwarded,
        )
        # DeepSeek's and Mistral's clients mark the message with `prefix`, and Moonshot's with `partial`.
        marked = True in [plain[-1].pop(name, None) for name in ("prefix", "partial")]
        return continued(request, at) if marked or self.continue_final_message else request

    def chat_sampling(self, at: FieldPath, default_temperature: float = 1.0) -> Sampling:
        if self.top_logprobs and not self.logprobs:
            raise field_error((*at, "top_logprobs"), "needs `logprobs`; set that to true")
        return self.sampling(
            at,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            max_tokens=self.max_completion_tokens,
            default_temperature=default_temperature,
        )


def continued(request: GenerateRequest, at: FieldPath) -> GenerateRequest:
    """The request, made to go on from its last message."""
    *earlier, last = request.messages or []
    where, given = (*at, "messages", len(earlier)), request.forwarded or Forwarded()
    if last["role"] != "assistant" or last.get("tool_calls"):
        raise field_error(where, "cannot be continued; end with an assistant's message that has text and no tool call")
    if given.fields.get("add_generation_prompt") is True:
        raise field_error((*at, "add_generation_prompt"), "begins a new message; leave it out to continue the last")
    fields = {name: value for name, value in given.fields.items() if name not in _CONTINUATION_FIELDS}
    request = replace(request, forwarded=replace(given, fields=fields, unsupported=first_unsupported(fields)))
    if not last["content"].strip() and earlier and not any(image.message == len(earlier) for image in request.images):
        return replace(request, messages=earlier)
    if request.schema is not None or (request.tools and request.tools.required):
        raise field_error(where, "cannot be continued under a schema or a forced tool call; leave one of them out")
    return replace(request, continue_final_message=True)


def read_forwarded(body: dict[str, Any], *supported: str) -> Forwarded:
    """The model is not known yet, so a field that the native engine lacks is noted here, and refused at admission.

    `supported` names fields that it has only on this route.
    """
    fields = forwarded_fields(body)
    return Forwarded(fields, first_unsupported({name: fields[name] for name in fields if name not in supported}))


def check_echo_size(prompt_tokens: int, sampling: Sampling) -> None:
    """A prompt is paid for once, but every choice repeats it, with each token's alternatives."""
    if (size := prompt_tokens * sampling.n * (1 + (sampling.logprobs or 0))) > MAX_ECHOED:
        problem = f"could repeat {size:,} tokens and alternatives, past the limit of {MAX_ECHOED:,}"
        raise field_error(("echo",), f"{problem}; lower `logprobs` or `n`, or send fewer tokens", Kind.TOO_LARGE)


def first_unsupported(fields: dict[str, Any]) -> str | None:
    for name, value in fields.items():
        if name in _UNSUPPORTED and value is not None and value not in _UNSUPPORTED[name]:
            return name
    return None


def unsupported_error(name: str, at: FieldPath = ()) -> RequestError:
    problem = "works only on /v1/completions" if name == "echo" else "is not supported"
    return field_error((*at, name), f"{problem}; leave it out")


def _biases(biases: dict[str, Any], at: FieldPath) -> dict[int, float]:
    for key, bias in biases.items():
        # One spelling per id: "7" and "07" would be the same key twice.
        if not _TOKEN_ID.fullmatch(key):
            raise field_error(at, f'has the key `{printable(key)}`; use token ids in plain digits, such as "50"')
        if type(bias) not in (int, float) or not -100 <= bias <= 100:
            raise field_error((*at, key), "must be a number from -100 to 100")
    return {int(key): float(bias) for key, bias in biases.items()}
