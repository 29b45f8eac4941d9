"""The bodies of `/tokenize` and `/detokenize`. Each server has its own fields, so only what could harm is checked."""

from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict, Field

from slackwater.protocol.common.body import Body, optional, validate
from slackwater.protocol.common.field_errors import field_error
from slackwater.protocol.common.images import is_data_url
from slackwater.protocol.common.messages import MESSAGES, Message, Messages, Part, read_messages


class _TokenizerBody(Body):
    model_config = ConfigDict(extra="allow")

    model: str | None = optional("a model's name or alias; it can be left out if the key may use only one model")


class TokenizeBody(_TokenizerBody):
    prompt: Any = Field(default=None, description="The text, for vLLM and SGLang.")
    content: Any = Field(default=None, description="The text, for llama.cpp.")
    messages: Messages | None = optional(f"{MESSAGES}; an image must be a data URL")
    chat_template_kwargs: dict[str, Any] | None = optional('an object such as {"enable_thinking": false}')


class DetokenizeBody(_TokenizerBody):
    tokens: Any = Field(default=None, description="The token ids.")


@dataclass(frozen=True, slots=True)
class ParsedTokenization:
    model: str | None
    fields: dict[str, Any]
    """What the server is sent, beside its own name for the model."""


def parse_tokenization(value: dict[str, Any]) -> ParsedTokenization:
    """Parses the body of either route."""
    body = validate(TokenizeBody, value)
    if "chat_template" in (body.chat_template_kwargs or {}):  # The server would run it.
        raise field_error(("chat_template_kwargs", "chat_template"), "is not supported; leave it out")
    fields = {name: each for name, each in value.items() if name != "model"}
    if body.messages:
        for image in read_messages(body.messages, ())[1]:
            if not is_data_url(image.url):
                at_image = ("messages", image.message, "content")
                raise field_error(at_image, "has an image_url to fetch, which this route does not; send a data URL")
        fields["messages"] = [sent | _parts(each) for sent, each in zip(value["messages"], body.messages, strict=True)]
    return ParsedTokenization(body.model, fields)


def _parts(message: Message) -> dict[str, Any]:
    return {"content": list(map(_part, message.content))} if isinstance(message.content, list) else {}


def _part(part: Part) -> dict[str, Any]:
    """Only the keys that were checked. Given a `uuid`, vLLM fetches a URL from a part of any type."""
    if part.type == "text" or part.image_url is None:
        return {"type": "text", "text": part.text}
    if isinstance(part.image_url, str):
        return {"type": "image_url", "image_url": {"url": part.image_url}}
    return {"type": "image_url", "image_url": part.image_url.model_dump(include={"url", "detail"}, exclude_none=True)}
