"""OpenAI's chat and text completion requests."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from slackwater.core.requests import GenerateRequest
from slackwater.protocol.generation import (
    MAX_INT32,
    MAX_LOGPROBS,
    ChatFields,
    GenerationBody,
    Manner,
    validate_generation,
)
from slackwater.protocol.messages import MESSAGES, Messages
from slackwater.protocol.reading import refusal
from slackwater.protocol.schema import optional, required
from slackwater.protocol.tools import read_schema

_MAX_CHOICES = 128
_MODEL = "the name of a model, as /v1/models lists it"

_Filled = Field(min_length=1, fail_fast=True)
_Text = Annotated[str, Field(min_length=1)]
_TokenIds = Annotated[list[Annotated[int, Field(ge=0, le=MAX_INT32)]], _Filled]


class ChatCompletionRequest(ChatFields):
    model: str = required(_MODEL)
    messages: Messages = required(MESSAGES, min_length=1)


class CompletionRequest(GenerationBody):
    model: str = required(_MODEL)
    prompt: _Text | _TokenIds | Annotated[list[_Text], _Filled] | Annotated[list[_TokenIds], _Filled] = required(
        "a string or a list of token ids, or a list of either, with none empty; it skips the chat template"
    )
    logprobs: int | None = optional(
        f"a whole number from 0 to {MAX_LOGPROBS}; how many alternatives to report per token", ge=0, le=MAX_LOGPROBS
    )


@dataclass(frozen=True, slots=True)
class Completion:
    """A chat or text completion to make. Choice `i` of request `r` has the index `r * n + i` in the answer."""

    model: str
    requests: list[GenerateRequest]
    manner: Manner
    include_usage: bool

    @property
    def choices(self) -> int:
        return sum(request.sampling.n for request in self.requests)


def parse_chat(value: Any) -> Completion:
    body = validate_generation(ChatCompletionRequest, value)
    if value.get("image") is not None:
        raise refusal(("image",), "works only on `ai/run`; send an `image_url` part in a message")
    return _completion(body, [body.chat(body.messages, ())])


def parse_completion(value: Any) -> Completion:
    body = validate_generation(CompletionRequest, value)
    for name in ("tools", "image", "chat_template_kwargs"):
        if value.get(name):
            raise refusal((name,), "needs a chat; use /v1/chat/completions")
    sampling, schema = body.sampling((), logprobs=body.logprobs), read_schema(body.response_format, ())
    one_prompt = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
    prompts: list[Any] = [body.prompt] if one_prompt else list(body.prompt)
    if (choices := len(prompts) * sampling.n) > _MAX_CHOICES:
        problem = f"times `n` makes {choices:,} choices; ask for at most {_MAX_CHOICES}, or queue them as a batch"
        raise refusal(("prompt",), problem)
    requests = [
        GenerateRequest(text=prompt, sampling=sampling, schema=schema)
        if isinstance(prompt, str)
        else GenerateRequest(token_ids=prompt, sampling=sampling, schema=schema)
        for prompt in prompts
    ]
    return _completion(body, requests)


def _completion(body: ChatCompletionRequest | CompletionRequest, requests: list[GenerateRequest]) -> Completion:
    if body.options and body.options.queueRequest:
        raise refusal(("options", "queueRequest"), "works only on `ai/run`; submit the request there")
    include_usage = bool(body.stream_options and body.stream_options.include_usage)
    return Completion(body.model, requests, body.manner, include_usage)
