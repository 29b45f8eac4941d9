"""What a step produces, on its way from the model runner through the scheduler to the worker."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slackwater.core.activity import TargetEstimate
from slackwater.core.errors import Failure
from slackwater.core.results import FinishReason

Floats = NDArray[np.float32]


class Sample(NamedTuple):
    token_id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest token ids with their log probabilities, best first."""


class PromptLogprobs(NamedTuple):
    """Of a prompt's next few tokens. They come in order, each once, and all before the request's first token."""

    request_id: int
    logprobs: Floats
    """[tokens]"""
    top_token_ids: NDArray[np.int64]
    """[tokens, k], best first."""
    top_logprobs: Floats

    @property
    def finish_reason(self) -> None:
        return None


class ModelRunnerOutput(NamedTuple):
    samples: list[Sample | Failure | None]
    """One for each chunk of the step that is sampled, in the step's order.

    A failure is that of the request's grammar. None means that its mask was late: the runner keeps the logits, and
    sampling is deferred until the scheduler sends a chunk with no tokens.
    """
    prompt_logprobs: Sequence[PromptLogprobs] = ()


class TokenOutput(NamedTuple):
    request_id: int
    sample: Sample
    finish_reason: FinishReason | None
    cached_tokens: int


DecoderOutput = TokenOutput | PromptLogprobs

Ending = tuple[int, Failure | Floats]
"""A request's id, with the failure that ended it or, from an encoder, one output for each of its texts."""


class EngineStats(NamedTuple):
    """Totals since the engine started, except `blocks_in_use`, which is the current figure."""

    batch_tokens: int = 0
    flex_tokens: int = 0
    sync_s: float = 0.0
    queued_s: float = 0.0
    blocks_in_use: int = 0
    target_estimates: tuple[TargetEstimate, ...] = ()
    """Current too. The first is for `slack` alone, and the rest ascend. Empty until a live token has been decoded."""
    recomputed_tokens: int = 0
    """The part of `batch_tokens` and `flex_tokens` that was computed again after a preemption."""


class EngineOutput(NamedTuple):
    """Sent to the worker after every step, and when an abort has left nothing to run."""

    tokens: list[DecoderOutput]
    stats: EngineStats
    refused: tuple[int, ...] = ()
    """The ids of sync requests that were dropped because the device has no memory left."""
    ended: tuple[Ending, ...] = ()
