"""Text in and out: chat templates, tokens, and turning tokens back into text up to a stop string.

This runs in the worker, so that none of it holds the engine's interpreter lock.
"""

import hashlib
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

from transformers import PreTrainedTokenizerFast

from slackwater.core.errors import Kind, RequestError
from slackwater.core.requests import GenerateRequest
from slackwater.engine.frontend.chat_template import ChatTemplate
from slackwater.engine.frontend.output_parser import start_of_partial
from slackwater.engine.frontend.tool_formats import END_THINK, MARKERS, THINK, Thinking, grammar_for
from slackwater.engine.models.checkpoint import Checkpoint
from slackwater.engine.scheduling.sequence import ImageInput, Tile

_CONTEXT_TOKENS = 6  # of a raw prompt, decoded with the answer so that its first token keeps its leading space
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class Prompt(NamedTuple):
    token_ids: list[int]
    thinking: Thinking
    grammar: str | None
    pictures: tuple[ImageInput, ...]
    tiles: tuple[Tile, ...]


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        loaded = PreTrainedTokenizerFast.from_pretrained(checkpoint.folder)  # AutoTokenizer would import torch
        self._codec = loaded.backend_tokenizer
        self._codec.no_truncation()
        self._codec.no_padding()
        self._longest_token = max(map(len, self._codec.get_vocab()))
        self._vocab_size = checkpoint.config.vocab_size
        self.eos_token_ids = checkpoint.eos_token_ids | ({loaded.eos_token_id} - {None})
        added = self._codec.get_added_tokens_decoder()
        self._marker_ids = {token.content: id for id, token in added.items() if token.content in MARKERS}
        self._hidden = {id for id, token in added.items() if token.special and token.content not in MARKERS}
        self._reasons = checkpoint.reasoning
        self._family = checkpoint.family(checkpoint.folder) if checkpoint.family else None
        self.chat = ChatTemplate(loaded, self._family.placeholder if self._family else None)

    def prepare(self, request: GenerateRequest, context_length: int, pictures: Sequence[ImageInput] = ()) -> Prompt:
        token_ids = self.prompt(request, context_length, pictures)
        thinking = self._thinking(token_ids) if self._reasons and request.messages else Thinking.NO
        grammar = grammar_for(request, self.chat.format, thinking, self._marker_ids)
        return Prompt(token_ids, thinking, grammar, tuple(pictures), self._tiles(token_ids, pictures))

    def prompt(self, request: GenerateRequest, context_length: int, pictures: Sequence[ImageInput] = ()) -> list[int]:
        """The request's tokens, leaving room for at least one more."""
        param = "prompt" if request.messages is None else "messages"
        token_ids = request.token_ids
        if token_ids is None:
            text = (request.text or "") if request.messages is None else self._render(request, pictures)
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

    def _render(self, request: GenerateRequest, pictures: Sequence[ImageInput]) -> str:
        text = self.chat.render(request)
        if not pictures:
            return text
        if self._family is None or len(between := text.split(self._family.placeholder)) != len(pictures) + 1:
            message = "This model has no place for the images in `messages`: put them in a user's message."
            raise RequestError(Kind.INVALID_REQUEST, message, "messages")
        expansions = [self._family.expansion(picture.size, picture.low_detail) for picture in pictures]
        return "".join(map(str.__add__, between, [*expansions, ""]))

    def _tiles(self, token_ids: list[int], pictures: Sequence[ImageInput]) -> tuple[Tile, ...]:
        if not pictures or self._family is None:
            return ()
        digests = []
        for data, size, low_detail in pictures:
            ids = self._codec.encode(self._family.expansion(size, low_detail), add_special_tokens=False).ids
            digests += [hashlib.sha256(data).digest() + bytes([low_detail])] * len(self._runs(ids))
        return tuple(Tile(*run, digest) for run, digest in zip(self._runs(token_ids), digests, strict=True))

    def _runs(self, token_ids: list[int]) -> list[tuple[int, int]]:
        tile_token_id, runs = self._family.tile_token_id if self._family else None, []
        for is_tile, run in groupby(enumerate(token_ids), lambda pair: pair[1] == tile_token_id):
            if is_tile:
                positions = [position for position, _ in run]
                runs.append((positions[0], positions[-1] + 1))
        return runs

    def _thinking(self, token_ids: list[int]) -> Thinking:
        ending = self.decode(token_ids[-_CONTEXT_TOKENS:], markers=True).rstrip()
        return (
            Thinking.BEGUN if ending.endswith(THINK) else Thinking.NO if ending.endswith(END_THINK) else Thinking.MAYBE
        )

    def decode(self, token_ids: list[int], *, markers: bool = False) -> str:
        """Without special tokens, but for the `markers` of thoughts and calls."""
        if markers:
            return str(self._codec.decode([each for each in token_ids if each not in self._hidden], False))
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

    def __init__(
        self, tokenizer: Tokenizer, stop: tuple[str, ...], continues: list[int], *, markers: bool = False
    ) -> None:
        self._decode = partial(tokenizer.decode, markers=markers)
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
        certain = len(text) if last else min((start_of_partial(text, stop) for stop in self._stop), default=len(text))
        self._held = text[certain:]
        return text[:certain]

    def _decode_new(self, last: bool) -> str:
        before, after = self._decode(self._window[: self._read]), self._decode(self._window)
        unfinished = after.endswith("\ufffd") and len(self._window) - self._read < 4 * _LONGEST_CHARACTER
        if (unfinished and not last) or len(after) <= len(before):
            return ""
        self._window = self._window[self._read :]
        self._read = len(self._window)
        return after[len(before) :]
