"""Choose a sequence's next token from its logits."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slackwater.core.requests import Sampling
from slackwater.engine.scheduling.sequence import Sequence

Floats = NDArray[np.float32]

GREEDY_BELOW = 1e-5


class Sample(NamedTuple):
    token_id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()


def sample(logits: Floats, sequence: Sequence) -> Sample:
    """Log probabilities are the model's own, before penalties, bias and temperature."""
    sampling = sequence.sampling
    adjusted = _adjust(logits, sequence)
    if sampling.temperature < GREEDY_BELOW:
        token_id = int(adjusted.argmax())
    else:
        token_id = _draw(adjusted, sampling, uniform(sequence))
    if sampling.logprobs is None:
        return Sample(token_id)
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    count = min(sampling.logprobs, len(logits) - 1)
    best = sorted(np.argpartition(-logprobs, count)[:count].tolist(), key=lambda index: -logprobs[index])
    return Sample(token_id, float(logprobs[token_id]), tuple((index, float(logprobs[index])) for index in best))


def _adjust(logits: Floats, sequence: Sequence) -> Floats:
    """The repetition penalty counts the prompt too, as in transformers; OpenAI's two count only the answer."""
    sampling = sequence.sampling
    if sampling.repetition_penalty != 1:
        logits, seen = logits.copy(), np.unique(sequence.tokens)
        penalty = np.where(logits[seen] > 0, 1 / sampling.repetition_penalty, sampling.repetition_penalty)
        logits[seen] = np.clip(logits[seen] * penalty, -1e30, 1e30)
    for token_ids, amounts in shifts(sequence):
        logits = logits.copy()
        logits[token_ids] += amounts
    if (allowed := sequence.allowed()) is not None:
        bits = np.unpackbits(allowed, count=len(logits), bitorder="little").view(np.bool_)
        logits = np.where(bits, logits, np.float32(-np.inf))
    return logits


def shifts(sequence: Sequence) -> Iterator[tuple[NDArray[np.int64], NDArray[np.float64]]]:
    """Tokens, and what is added to their logits."""
    sampling = sequence.sampling
    if sampling.presence_penalty or sampling.frequency_penalty:
        seen, counts = np.unique(np.array(sequence.tokens[sequence.prompt_length :], np.int64), return_counts=True)
        yield seen, -(sampling.presence_penalty + sampling.frequency_penalty * counts.astype(np.float64))
    if sampling.logit_bias:
        yield np.array(list(sampling.logit_bias)), np.array(list(sampling.logit_bias.values()), np.float64)


def uniform(sequence: Sequence) -> float:
    """In [0, 1), from the seed and position alone, so that batching and eviction cannot change what is drawn."""
    digest = hashlib.blake2b(f"{sequence.seed} {len(sequence.tokens)}".encode(), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48


def _draw(logits: Floats, sampling: Sampling, uniform: float) -> int:
    if not np.isfinite(top := logits.max()):  # a 16-bit model overflowed, which must not take the engine down
        return int(logits.argmax())
    weights = np.exp(np.maximum((logits - top) / np.float32(sampling.temperature), -80))
    weights *= logits > -np.inf
    floor = 0.0
    if sampling.top_k and sampling.top_k < len(weights):
        floor = np.partition(weights, -sampling.top_k)[-sampling.top_k]
    if sampling.top_p < 1:
        total = weights[weights >= floor].sum() if floor else weights.sum()
        # Tokens this unlikely weigh less than 1 - top_p all together, so they need no sorting.
        negligible = min(1, total * (1 - sampling.top_p) / len(weights))
        descending = np.sort(weights[weights >= max(floor, negligible)])[::-1]
        kept = np.searchsorted(descending.cumsum(dtype=np.float64), sampling.top_p * total)
        floor = descending[min(kept, len(descending) - 1)]
    candidates = np.flatnonzero(weights >= floor) if floor else None
    cumulative = (weights if candidates is None else weights[candidates]).cumsum(dtype=np.float64)
    index = min(int(np.searchsorted(cumulative, uniform * cumulative[-1], side="right")), len(cumulative) - 1)
    return index if candidates is None else int(candidates[index])
