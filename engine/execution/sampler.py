"""The sampler on the host: chooses a sequence's next token from its logits."""

import hashlib

import numpy as np

from slackwater.core.requests import Sampling
from slackwater.engine.outputs import Floats, Sample
from slackwater.engine.scheduling.output import SamplingMetadata

Bitmask = bytes
"""The tokens that a grammar allows: a bit for each, the lowest id first."""

GREEDY_BELOW = 1e-5


def sample(logits: Floats, metadata: SamplingMetadata, bitmask: Bitmask | None = None) -> Sample:
    """Log probabilities are the model's own, before penalties, bias, grammar and temperature."""
    params = metadata.params
    scores = _apply_penalties(logits, metadata)
    if bitmask is not None:
        allowed = np.unpackbits(np.frombuffer(bitmask, np.uint8), count=len(logits), bitorder="little").view(np.bool_)
        scores = np.where(allowed, scores, np.float32(-np.inf))
    token_id = int(scores.argmax()) if params.temperature < GREEDY_BELOW else _draw(scores, params, uniform(metadata))
    if params.logprobs is None:
        return Sample(token_id)
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    count = min(params.logprobs, len(logits) - 1)
    best = sorted(np.argpartition(-logprobs, count)[:count].tolist(), key=lambda index: -logprobs[index])
    return Sample(token_id, float(logprobs[token_id]), tuple((index, float(logprobs[index])) for index in best))


def _apply_penalties(logits: Floats, metadata: SamplingMetadata) -> Floats:
    """As in transformers, the repetition penalty counts the prompt too. As at OpenAI, the other two do not."""
    params = metadata.params
    if (repetition := params.repetition_penalty) != 1:
        logits, seen = logits.copy(), np.unique(metadata.prompt_token_ids + metadata.output_token_ids)
        logits[seen] = np.clip(logits[seen] * np.where(logits[seen] > 0, 1 / repetition, repetition), -1e30, 1e30)
    if params.presence_penalty or params.frequency_penalty:
        seen, counts = np.unique(np.array(metadata.output_token_ids, np.int64), return_counts=True)
        logits = logits.copy()
        logits[seen] -= params.presence_penalty + params.frequency_penalty * counts.astype(np.float64)
    if params.logit_bias:
        logits = logits.copy()
        logits[list(params.logit_bias)] += np.array(list(params.logit_bias.values()), np.float64)
    return logits


def uniform(metadata: SamplingMetadata) -> float:
    """A number in [0, 1) from the seed and position alone, so that batching and preemption cannot change a draw."""
    digest = hashlib.blake2b(f"{metadata.seed} {metadata.position}".encode(), digest_size=6).digest()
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
    floor = max(floor, sampling.min_p)  # The likeliest token weighs 1.
    candidates = np.flatnonzero(weights >= floor) if floor else None
    cumulative = (weights if candidates is None else weights[candidates]).cumsum(dtype=np.float64)
    index = min(int(np.searchsorted(cumulative, uniform * cumulative[-1], side="right")), len(cumulative) - 1)
    return index if candidates is None else int(candidates[index])
