"""A request's tokens in the scheduler. Prefill and decode are one thing: `computed` catching up with `tokens`."""

import hashlib
from array import array
from dataclasses import replace

from slackwater.core.models import BLOCK_TOKENS
from slackwater.core.requests import Tier
from slackwater.engine.inputs import GenerationRequest, ImageTile
from slackwater.engine.scheduling.output import PLACEHOLDER, Chunk, SamplingMetadata, Scoring

_SUPPRESSED = -1e30
"""A logit bias. It is finite, so that a grammar that allows nothing else can still end the answer."""


class Sequence:
    def __init__(self, request: GenerationRequest) -> None:
        self.id = request.id
        self.account = request.cache_salt
        self.alone = request.alone
        self.for_export = request.for_export
        self.tier = request.tier
        self.sync = request.tier is Tier.SYNC
        self.tokens = list(request.prompt_token_ids)
        """The prompt and the output so far. The last is `PLACEHOLDER` while the device is still sampling it."""
        self.prompt_length = len(self.tokens)
        self.max_length = request.max_length
        self.stop_token_ids = request.stop_token_ids
        self.tiles = request.tiles
        self.encoded_tiles: set[ImageTile] = set()
        """The tiles that a step has reached, so that the model runner holds their embeddings."""

        self.computed = 0
        """How many tokens have their keys and values in the KV cache."""
        self.max_computed = 0
        """The most that `computed` has ever been. Work below it is recomputation, which usage never counts."""
        self.cached_tokens = 0
        """How many tokens of the prompt came from the prefix cache."""
        self.block_table: list[int] = []
        """It is replaced and never changed, so steps can share it, and a runner can tell that it is still the same."""
        self.last_step = 0
        """The id of the latest step that it was in."""
        self.unscored = 0 if request.prompt_logprobs is None else self.prompt_length - 1
        """How many of the prompt's last tokens are still owed their log probabilities. Preemption does not undo any."""

        self._top_logprobs = request.prompt_logprobs or 0
        self._hashes: list[bytes] = []
        self._sampling, self._seed = (sampling := request.sampling), request.seed
        self._penalized_prompt = request.prompt_token_ids if sampling.repetition_penalty != 1 else []
        self._needs_output = bool(self._penalized_prompt or sampling.presence_penalty or sampling.frequency_penalty)
        self._min_length, self._sampling_without_stops = self.prompt_length + sampling.min_tokens, sampling
        if sampling.min_tokens:
            bias = sampling.logit_bias | dict.fromkeys(self.stop_token_ids, _SUPPRESSED)
            self._sampling_without_stops = replace(sampling, logit_bias=bias)

    @property
    def pending(self) -> int:
        """How many tokens are still to be computed before the next one can be sampled."""
        return len(self.tokens) - self.computed

    @property
    def known(self) -> int:
        """How many tokens there are, not counting a `PLACEHOLDER`."""
        return len(self.tokens) - (self.tokens[-1] == PLACEHOLDER)

    @property
    def is_starting(self) -> bool:
        """Whether its first token is still to come."""
        return self.max_computed < self.prompt_length

    @property
    def uncounted_cache_hits(self) -> int:
        """Whatever `computed` has over `max_computed` came from the prefix cache, and is not in `cached_tokens` yet."""
        return max(0, min(self.computed, self.prompt_length) - self.max_computed)

    @property
    def is_full(self) -> bool:
        return len(self.tokens) >= self.max_length

    def next_chunk(self, count: int) -> Chunk:
        """The next `count` tokens to compute. The chunk stays as it is when the sequence moves on."""
        tokens, stop, sampling = self.tokens, self.computed + count, None
        if stop == len(tokens):
            output = tokens[self.prompt_length :] if self._needs_output else []
            params = self._sampling if stop >= self._min_length else self._sampling_without_stops
            sampling = SamplingMetadata(params, self._seed, stop, self._penalized_prompt, output)
        scoring = None
        if self.unscored and (scored := self.scored_by(count)):
            first = self.prompt_length - self.unscored
            scoring = Scoring(first - 1, tokens[first : first + scored], self._top_logprobs)
        return Chunk(self.id, self.computed, tokens[self.computed : stop], self.block_table, sampling, scoring)

    def scored_by(self, count: int) -> int:
        """How many prompt tokens get their log probabilities from the logits of the next `count` tokens."""
        return max(0, min(self.computed + count + 1 + self.unscored - self.prompt_length, self.unscored))

    def tiles_in(self, start: int, stop: int) -> list[ImageTile]:
        return [tile for tile in self.tiles if tile.start < stop and start < tile.stop]

    def tokens_before_vision_encoder(self) -> int:
        """How many of the pending tokens can be computed without running the vision encoder."""
        starts = (tile.start for tile in self.tiles if tile.stop > self.computed and tile not in self.encoded_tiles)
        return max(next(starts, len(self.tokens)) - self.computed, 0)

    def block_hash(self, index: int) -> bytes:
        """Names a full block by every token and image up to its end. Being SHA-256, it needs no check of the tokens."""
        while len(self._hashes) <= index:
            start = len(self._hashes) * BLOCK_TOKENS
            parent = self._hashes[-1] if self._hashes else hashlib.sha256(self.account).digest()
            block = array("i", self.tokens[start : start + BLOCK_TOKENS])
            images = b"".join(tile.digest for tile in self.tiles_in(start, start + BLOCK_TOKENS))
            self._hashes.append(hashlib.sha256(parent + block.tobytes() + images).digest())
        return self._hashes[index]

    def next_cacheable_hash(self) -> bytes | None:
        """The hash of the block that starts at `computed`, if the prefix cache could supply that block.

        It cannot supply the block with the last token, which has to run to give logits, nor one whose logits are
        needed for the prompt's log probabilities.
        """
        if self.computed % BLOCK_TOKENS or self.pending <= BLOCK_TOKENS or self.scored_by(BLOCK_TOKENS):
            return None
        return self.block_hash(self.computed // BLOCK_TOKENS)

    def hashes_written_by(self, count: int) -> list[bytes]:
        """The hashes of the blocks that the next `count` tokens write to, if all of a block's tokens are known."""
        stop = min(-(-(self.computed + count) // BLOCK_TOKENS), self.known // BLOCK_TOKENS)
        return [self.block_hash(index) for index in range(self.computed // BLOCK_TOKENS, stop)]
