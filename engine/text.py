"""Text in and out: chat templates, tokens, and turning tokens back into text up to a stop string.

This runs in the worker, so that none of it holds the engine's interpreter lock.
"""

from typing import Any

import jinja2
from transformers import PreTrainedTokenizerFast

from slackwater.core.errors import Kind, RequestError
from slackwater.core.requests import GenerateRequest
from slackwater.engine.checkpoint import Checkpoint

_CONTEXT_TOKENS = 6  # of a raw prompt, decoded with the answer so that its first token keeps its leading space
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._chat = PreTrainedTokenizerFast.from_pretrained(checkpoint.folder)  # AutoTokenizer would import torch
        self._codec = self._chat.backend_tokenizer
        self._codec.no_truncation()
        self._codec.no_padding()
        self._longest_token = max(map(len, self._codec.get_vocab()))
        self._vocab_size = checkpoint.config.vocab_size
        self.eos_token_ids = checkpoint.eos_token_ids | ({self._chat.eos_token_id} - {None})

    def prompt(self, request: GenerateRequest, context_length: int) -> list[int]:
        """The request's tokens, leaving room for at least one more."""
        param = "prompt" if request.messages is None else "messages"
        token_ids = request.token_ids
        if token_ids is None:
            text = (request.text or "") if request.messages is None else self._render(request.messages)
            if len(text) > context_length * self._longest_token:
                raise _too_long(f"{len(text)} characters", context_length, param)
            # A template writes its own special tokens. The batch call is the one that releases the interpreter lock.
            token_ids = self._codec.encode_batch_fast([text], add_special_tokens=request.messages is None)[0].ids
        if len(token_ids) >= context_length:
            raise _too_long(f"{len(token_ids)} tokens", context_length, param)
        if not token_ids:
            raise RequestError(Kind.INVALID_REQUEST, f"`{param}` is empty: send at least one token.", param)
        for field, ids in ((param, token_ids), ("logit_bias", request.sampling.logit_bias)):
            if ids and not 0 <= min(ids) <= max(ids) < self._vocab_size:
                message = f"`{field}` holds a token id that this model lacks: use ids from 0 to {self._vocab_size - 1}."
                raise RequestError(Kind.INVALID_REQUEST, message, field)
        return token_ids

    def _render(self, messages: list[dict[str, Any]]) -> str:
        if not self._chat.chat_template:
            message = "This model has no chat template: send a `prompt` with `raw: true`, or use /v1/completions."
            raise RequestError(Kind.INVALID_REQUEST, message, "messages")
        try:
            return str(self._chat.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            message = f"The model's chat template refused `messages`: {error}"
            raise RequestError(Kind.INVALID_REQUEST, message, "messages") from None

    def decode(self, token_ids: list[int]) -> str:
        return str(self._codec.decode(token_ids, skip_special_tokens=True))

    def token_text(self, token_id: int) -> str:
        """One token as it reads inside a text. Some decoders drop a leading space, so it is decoded after itself."""
        once, twice = (self._codec.decode([token_id] * count, skip_special_tokens=False) for count in (1, 2))
        return str(twice[len(once) :])


def _too_long(size: str, context_length: int, param: str) -> RequestError:
    message = f"`{param}` has {size}, but this model's maximum context length is {context_length} tokens: shorten it."
    return RequestError(Kind.CONTEXT_LENGTH_EXCEEDED, message, param)


class Detokenizer:
    """Gives text as soon as it is certain: never part of a character, nor what may yet become a stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: tuple[str, ...], continues: list[int]) -> None:
        self._tokenizer = tokenizer
        self._stop = stop
        self._window = continues[-_CONTEXT_TOKENS:]  # tokens already read, then those that are not yet
        while "\ufffd" in tokenizer.decode(self._window):  # it begins in mid-character, which would garble what follows
            del self._window[0]
        self._read = len(self._window)
        self._held = ""
        self.stopped = False

    def push(self, token_id: int | None, *, last: bool) -> str:
        if token_id is not None:
            self._window.append(token_id)
        text = self._held + self._decode_new(last)
        if found := [index for stop in self._stop if (index := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        certain = len(text) if last else min((_start_of_partial(text, stop) for stop in self._stop), default=len(text))
        self._held = text[certain:]
        return text[:certain]

    def _decode_new(self, last: bool) -> str:
        before, after = self._tokenizer.decode(self._window[: self._read]), self._tokenizer.decode(self._window)
        unfinished = after.endswith("\ufffd") and len(self._window) - self._read < 4 * _LONGEST_CHARACTER
        if (unfinished and not last) or len(after) <= len(before):
            return ""
        self._window = self._window[self._read :]
        self._read = len(self._window)
        return after[len(before) :]


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((start for start in starts if stop.startswith(text[start:])), len(text))
