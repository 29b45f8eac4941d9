"""A decoder's step as plain data. It refers to none of the scheduler's state, so it can be sent to other processes."""

from typing import NamedTuple

from slackwater.core.requests import Sampling
from slackwater.engine.scheduling.cost_model import BatchShape
from slackwater.engine.scheduling.policy import StepKind

PLACEHOLDER = -1
"""Stands for the token that the step before is still sampling. A GPU puts the real one in its place."""


class SamplingMetadata(NamedTuple):
    """All that choosing one sequence's next token depends on, besides its logits and its grammar."""

    params: Sampling
    seed: int
    position: int
    """The position in the sequence of the token to be chosen."""
    prompt_token_ids: list[int]
    """Empty unless a repetition penalty needs them."""
    output_token_ids: list[int]
    """Empty unless a penalty needs them. The last may be `PLACEHOLDER`."""


class Scoring(NamedTuple):
    """The prompt tokens whose log probabilities a chunk computes."""

    start: int
    """The position whose logits give the first one's, which is the position before that token."""
    token_ids: list[int]
    top: int


class Chunk(NamedTuple):
    """One sequence's part of a step: a chunk of its prompt, or the one token of a decode."""

    request_id: int
    start: int
    """The position of the first token. The keys and values of all the tokens before it are in the KV cache."""
    token_ids: list[int]
    """The last may be `PLACEHOLDER`. In a step that only does deferred sampling, no chunk has any."""
    block_table: list[int]
    sampling: SamplingMetadata | None
    """None if the sequence has more tokens to compute before its next one is sampled."""
    scoring: Scoring | None = None

    @property
    def stop(self) -> int:
        return self.start + len(self.token_ids)


class SchedulerOutput(NamedTuple):
    step_id: int
    kind: StepKind
    chunks: list[Chunk]
    shape: BatchShape
    sync_shape: BatchShape
    """The shape of the sync chunks alone, without the piggybacked tokens."""
    may_overlap: bool = True

    @property
    def num_tokens(self) -> int:
        return self.shape.tokens

    @property
    def one_segment(self) -> bool:
        """Always False: a decoder's step under `min_share` is kept short by having few tokens."""
        return False
