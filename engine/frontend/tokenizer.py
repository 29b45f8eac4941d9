"""Turns a request into a prompt's tokens, with its grammar and the places of its images."""

import hashlib
import json
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from transformers import PreTrainedTokenizerFast

from slackwater.core.errors import Kind, RequestError
from slackwater.core.requests import GenerateRequest
from slackwater.engine.frontend.chat_template import ChatTemplate
from slackwater.engine.frontend.tiktoken_file import read_tiktoken, tokenizer_config
from slackwater.engine.frontend.token_bytes import bytes_of
from slackwater.engine.frontend.tool_formats import END_THINK, MARKERS, THINK, Thinking, grammar_for
from slackwater.engine.inputs import ImageInput, ImageTile

CONTEXT_TOKENS = 6
"""How much of a prompt's end is decoded with what follows, so that the first output token keeps its leading space."""
_MISTRAL_TYPES = ("mistral", "ministral")


class ImagePrompts(Protocol):
    """How a vision model writes an image into a prompt. Each family in `models/vision` provides this."""

    placeholder: str
    tile_token_id: int

    def expansion(self, size: tuple[int, int], low_detail: bool) -> str: ...


class TokenizerSource(Protocol):
    """The part of a `Checkpoint` that tokenizing needs."""

    @property
    def folder(self) -> Path: ...

    @property
    def tokenizer_file(self) -> Path: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def eos_token_ids(self) -> frozenset[int]: ...

    @property
    def reasoning(self) -> bool: ...

    @property
    def vision(self) -> Callable[[Path], ImagePrompts] | None: ...


class Prompt(NamedTuple):
    token_ids: list[int]
    thinking: Thinking
    grammar: str | None
    tiles: tuple[ImageTile, ...]


class Tokenizer:
    def __init__(self, checkpoint: TokenizerSource) -> None:
        loaded = _load(checkpoint.tokenizer_file)
        self._codec = loaded.backend_tokenizer
        self._codec.no_truncation()
        self._codec.no_padding()
        self._longest_token = max(map(len, self._codec.get_vocab()))
        self._vocab_size = checkpoint.vocab_size
        endings = checkpoint.eos_token_ids | ({loaded.eos_token_id} - {None})
        self.eos_token_ids = frozenset(each for each in endings if each in range(self._vocab_size))
        self._tokens: dict[int, tuple[str, bytes | None]] = {}
        added = self._codec.get_added_tokens_decoder()
        self._marker_ids = {token.content: id for id, token in added.items() if token.content in MARKERS}
        self._hidden = {id for id, token in added.items() if token.special and token.content not in MARKERS}
        self._reasoning = checkpoint.reasoning
        self._vision = checkpoint.vision(checkpoint.folder) if checkpoint.vision else None
        self.chat_template = ChatTemplate(loaded, self._vision.placeholder if self._vision else None)

    def prepare(self, request: GenerateRequest, context_length: int, images: Sequence[ImageInput] = ()) -> Prompt:
        token_ids = self.prompt(request, context_length, images)
        thinking = self._thinking(request, token_ids) if self._reasoning and request.messages else Thinking.NO
        grammar = grammar_for(request, self.chat_template.format, thinking, self._marker_ids)
        return Prompt(token_ids, thinking, grammar, self._tiles(token_ids, images))

    def prompt(self, request: GenerateRequest, context_length: int, images: Sequence[ImageInput] = ()) -> list[int]:
        """The request's tokens, leaving room for at least one more."""
        param = "prompt" if request.messages is None else "messages"
        token_ids = request.token_ids
        if token_ids is None:
            text = (request.text or "") if request.messages is None else self._render(request, images)
            if len(text) > context_length * self._longest_token:
                raise _too_long(f"{len(text)} characters", context_length, param)
            # A template writes its own special tokens.
            token_ids = self._encode(text, add_special_tokens=request.messages is None)
        if len(token_ids) >= context_length:
            raise _too_long(f"{len(token_ids)} tokens", context_length, param)
        if not token_ids:
            raise RequestError(Kind.INVALID_REQUEST, f"`{param}` is empty: send at least one token.", param)
        biased, stops = request.sampling.logit_bias, request.sampling.stop_token_ids
        for field, ids in ((param, token_ids), ("logit_bias", biased), ("stop_token_ids", stops)):
            if ids and not 0 <= min(ids) <= max(ids) < self._vocab_size:
                message = f"`{field}` holds a token id that this model lacks: use ids from 0 to {self._vocab_size - 1}."
                raise RequestError(Kind.INVALID_REQUEST, message, field)
        return token_ids

    def count(self, request: GenerateRequest, context_length: int, images: Sequence[ImageInput] = ()) -> int:
        """A chat's tokens. They may be past the context, but a text that no tokens could fit there is refused."""
        if len(text := self._render(request, images)) > context_length * self._longest_token:
            raise _too_long(f"{len(text)} characters", context_length, "messages")
        return len(self._encode(text, add_special_tokens=False))

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """A text that starts with the BOS token keeps that one, and is given no second."""
        # The batch call is the one that releases the interpreter lock.
        encoding = self._codec.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]
        token_ids: list[int] = encoding.ids
        # The mask marks the tokens that the tokenizer added, and none that the text spells.
        if token_ids[:1] == token_ids[1:2] and encoding.special_tokens_mask[:2] == [1, 0]:
            del token_ids[0]
        return token_ids

    def _render(self, request: GenerateRequest, images: Sequence[ImageInput]) -> str:
        text = self.chat_template.render(request)
        if not images:
            return text
        if self._vision is None or len(between := text.split(self._vision.placeholder)) != len(images) + 1:
            message = "This model has no place for the images in `messages`: put them in a user's message."
            raise RequestError(Kind.INVALID_REQUEST, message, "messages")
        expansions = [self._vision.expansion(image.size, image.low_detail) for image in images]
        return "".join(map(str.__add__, between, [*expansions, ""]))

    def _tiles(self, token_ids: list[int], images: Sequence[ImageInput]) -> tuple[ImageTile, ...]:
        if not images or self._vision is None:
            return ()
        digests = []
        for data, size, low_detail in images:
            ids = self._codec.encode(self._vision.expansion(size, low_detail), add_special_tokens=False).ids
            digests += [hashlib.sha256(data).digest() + bytes([low_detail])] * len(self._runs(ids))
        return tuple(ImageTile(*run, digest) for run, digest in zip(self._runs(token_ids), digests, strict=True))

    def _runs(self, token_ids: list[int]) -> list[tuple[int, int]]:
        """Where each run of tile tokens starts and stops."""
        tile_token_id, runs = self._vision.tile_token_id if self._vision else None, []
        for is_tile, run in groupby(enumerate(token_ids), lambda pair: pair[1] == tile_token_id):
            if is_tile:
                positions = [position for position, _ in run]
                runs.append((positions[0], positions[-1] + 1))
        return runs

    def _thinking(self, request: GenerateRequest, token_ids: list[int]) -> Thinking:
        if request.continue_final_message and request.messages:
            begun = request.messages[-1]["content"]
            return Thinking.BEGUN if begun.rfind(THINK) > begun.rfind(END_THINK) else Thinking.NO
        ending = self.decode(token_ids[-CONTEXT_TOKENS:], markers=True).rstrip()
        return (
            Thinking.BEGUN if ending.endswith(THINK) else Thinking.NO if ending.endswith(END_THINK) else Thinking.MAYBE
        )

    def decode(self, token_ids: list[int], *, markers: bool = False) -> str:
        """The text without special tokens. With `markers`, those that mark thoughts and tool calls are kept."""
        if markers:
            return str(self._codec.decode([each for each in token_ids if each not in self._hidden], False))
        return str(self._codec.decode(token_ids, skip_special_tokens=True))

    def decode_all(self, token_ids: list[int]) -> str:
        """The text with its special tokens. The batch call is the one that releases the interpreter lock."""
        return str(self._codec.decode_batch([token_ids], skip_special_tokens=False)[0])

    def token(self, token_id: int) -> tuple[str, bytes | None]:
        """One token as it reads inside a text, and its bytes if it has a part of a character."""
        if token_id not in self._tokens:
            # Some decoders drop a leading space, so it is decoded after itself.
            once, twice = (self._codec.decode([token_id] * count, skip_special_tokens=False) for count in (1, 2))
            own = bytes_of(self._codec.id_to_token(token_id)) if "\ufffd" in once else None
            self._tokens[token_id] = (once, own) if own else (twice[len(once) :], None)
        return self._tokens[token_id]


def _load(file: Path) -> Any:
    """transformers' tokenizer, which also renders the chat template. Its `AutoTokenizer` would import torch."""
    if file.suffix == ".json":
        # Mistral's large tokenizers were converted with a wrong pattern, which transformers corrects only if asked.
        model = file.with_name("config.json")
        is_mistral = model.exists() and json.loads(model.read_bytes()).get("model_type") in _MISTRAL_TYPES
        return PreTrainedTokenizerFast.from_pretrained(file.parent, **{"fix_mistral_regex": True} if is_mistral else {})
    config, template = tokenizer_config(file.parent), file.with_name("chat_template.jinja")
    return PreTrainedTokenizerFast(
        tokenizer_object=read_tiktoken(file),
        chat_template=template.read_text(encoding="utf-8") if template.exists() else config.get("chat_template"),
        **{name: config[name] for name in ("bos_token", "eos_token") if isinstance(config.get(name), str)},
    )


def _too_long(size: str, context_length: int, param: str) -> RequestError:
    message = f"`{param}` has {size}, but this model's maximum context length is {context_length} tokens: shorten it."
    return RequestError(Kind.CONTEXT_LENGTH_EXCEEDED, message, param)
