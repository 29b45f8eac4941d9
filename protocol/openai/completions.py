"""OpenAI's chat and text completion requests."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from slackwater.core.requests import GenerateRequest
from slackwater.protocol.common.body import optional, required, validate
from slackwater.protocol.common.field_errors import field_error
from slackwater.protocol.common.generation import (
    MAX_LOGPROBS,
    ChatFields,
    GenerationBody,
    check_echo_size,
    read_forwarded,
)
from slackwater.protocol.common.limits import MAX_INT32
from slackwater.protocol.common.messages import MESSAGES, Messages
from slackwater.protocol.common.options import RequestOptions
from slackwater.protocol.common.token_estimate import estimate_prompt_tokens
from slackwater.protocol.common.tools import read_schema
from slackwater.protocol.openai.models import MODEL

_MAX_CHOICES = 128

_NOT_EMPTY = Field(min_length=1, fail_fast=True)
_Text = Annotated[str, Field(min_length=1)]
_TokenIds = Annotated[list[Annotated[int, Field(ge=0, le=MAX_INT32)]], _NOT_EMPTY]


class ChatCompletionRequest(ChatFields):
    model: str = required(MODEL)
    messages: Messages = required(MESSAGES, min_length=1)


class CompletionRequest(GenerationBody):
    model: str = required(MODEL)
    prompt: _Text | _TokenIds | Annotated[list[_Text], _NOT_EMPTY] | Annotated[list[_TokenIds], _NOT_EMPTY] = required(
        "a string or a list of token ids, or a list of either, with none empty; it skips the chat template"
    )
    logprobs: int | None = optional(
        f"a whole number from 0 to {MAX_LOGPROBS}; how many alternatives to report per token", ge=0, le=MAX_LOGPROBS
    )
    echo: bool | None = optional(
        "true or false; true puts the prompt before the answer, and its tokens before the answer's in `logprobs`"
    )
    max_tokens: int | None = optional(
        "a whole number from 1 to 2,147,483,647, or 0 with `echo`; without it, the answer runs until it ends or fills "
        "the context",
        ge=0,
        le=MAX_INT32,
    )


@dataclass(frozen=True, slots=True)
class ParsedCompletion:
    """A parsed chat or text completion request. Choice `i` of request `r` has the index `r * n + i`."""

    model: str
    requests: list[GenerateRequest]
    request_options: RequestOptions
    include_usage: bool

    @property
    def choices(self) -> int:
        return sum(request.sampling.n for request in self.requests)


def parse_chat(value: Any) -> ParsedCompletion:
    body = validate(ChatCompletionRequest, value)
    if value.get("image") is not None:
        raise field_error(("image",), "works only on `ai/run`; send an `image_url` part in a message")
    return _completion(body, [body.chat(body.messages, (), read_forwarded(value))])


def parse_completion(value: Any) -> ParsedCompletion:
    body = validate(CompletionRequest, value)
    for name in ("tools", "image", "chat_template_kwargs", "continue_final_message"):
        if value.get(name):
            raise field_error((name,), "needs a chat; use /v1/chat/completions")
    if body.max_tokens == 0 and not body.echo:
        raise field_error(("max_tokens",), "can be 0 only with `echo`; ask for at least 1 token")
    sampling, schema = body.sampling((), logprobs=body.logprobs), read_schema(body.response_format, ())
    one_prompt = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
    prompts: list[Any] = [body.prompt] if one_prompt else list(body.prompt)
    if body.echo and schema is not None and not isinstance(prompts[0], str):
        raise field_error(("echo",), "cannot go with `response_format` for a prompt of token ids; send it as text")
    if (choices := len(prompts) * sampling.n) > _MAX_CHOICES:
        problem = f"times `n` makes {choices:,} choices; ask for at most {_MAX_CHOICES}, or queue them as a batch"
        raise field_error(("prompt",), problem)
    forwarded = read_forwarded(value, "echo")
    shared = GenerateRequest(sampling=sampling, schema=schema, forwarded=forwarded, echo=bool(body.echo))
    requests = [
        replace(shared, text=prompt) if isinstance(prompt, str) else replace(shared, token_ids=prompt)
        for prompt in prompts
    ]
    if body.echo and len(prompts) > 1 and isinstance(prompts[0], str):
        # A worker counts the tokens of only its own prompt, and a text can have as many tokens as bytes.
        check_echo_size(sum(len(prompt.encode()) for prompt in prompts), sampling)
    elif body.echo:
        check_echo_size(estimate_prompt_tokens(requests), sampling)
    return _completion(body, requests)


def _completion(body: ChatCompletionRequest | CompletionRequest, requests: list[GenerateRequest]) -> ParsedCompletion:
    if body.options and body.options.queueRequest:
        raise field_error(("options", "queueRequest"), "works only on `ai/run`; submit the request there")
    include_usage = bool(body.stream_options and body.stream_options.include_usage)
    return ParsedCompletion(body.model, requests, body.request_options, include_usage)
