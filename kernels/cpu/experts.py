"""What an expert layer needs besides its products: choosing and sorting by expert before them, and summing after."""

import numpy as np
from numba import njit, prange

from slackwater.kernels.interface import Floats, Ints


@njit(cache=True)
def _take_largest(keys: Floats) -> int:
    """The index of the first largest key, which is then struck out. It is in range even if every key is NaN."""
    best = 0
    for index in range(1, len(keys)):
        if keys[index] > keys[best]:
            best = index
    keys[best] = -np.inf
    return best


@njit(cache=True)
def _keep_best_groups(keys: Floats, groups: int, top_groups: int) -> None:
    size, sums = len(keys) // groups, np.empty(groups, np.float32)
    for group in range(groups):
        first = second = np.float32(-np.inf)
        for key in keys[group * size : (group + 1) * size]:
            first, second = max(first, key), max(second, min(first, key))
        sums[group] = first + second
    for _ in range(top_groups):
        _take_largest(sums)
    for index in range(len(keys)):
        if sums[index // size] != -np.inf:
            keys[index] = -np.inf


@njit(cache=True, error_model="numpy")
def route(
    logits: Floats,
    bias: Floats,
    top_k: int,
    sigmoid: bool,
    renormalize: bool,
    scale: float,
    groups: int,
    top_groups: int,
) -> tuple[Ints, Ints, Ints, Floats]:
    """Choose each token's experts, and sort the pairs of token and expert by expert.

    Returns each sorted pair's token, where each expert's pairs start, and two [tokens, top_k]: the places of a token's
    pairs in that order, and their weights.
    """
    tokens, experts = len(logits), len(bias)
    chosen, weights = np.empty((tokens, top_k), np.int64), np.empty((tokens, top_k), np.float32)
    scores, keys, starts = np.empty(experts, np.float32), np.empty(experts, np.float32), np.zeros(experts + 1, np.int64)
    for token in range(tokens):
        top, total = np.float32(-np.inf), np.float32(0)
        for e in range(experts):
            top = max(top, logits[token, e])
        for e in range(experts):
            scores[e] = 1 / (1 + np.exp(-logits[token, e])) if sigmoid else np.exp(logits[token, e] - top)
            total += scores[e]
        for e in range(experts):
            scores[e] /= 1 if sigmoid else total
            keys[e] = scores[e] + bias[e]
        if top_groups < groups:
            _keep_best_groups(keys, groups, top_groups)
        total = np.float32(1e-20)
        for slot in range(top_k):
            chosen[token, slot] = e = _take_largest(keys)
            starts[e + 1] += 1
            total += scores[e]
        for slot in range(top_k):
            weights[token, slot] = scores[chosen[token, slot]] * scale / (total if renormalize else 1)

    for e in range(experts):
        starts[e + 1] += starts[e]
    sources, free = np.empty(tokens * top_k, np.int64), starts.copy()
    for token in range(tokens):
        for slot in range(top_k):
            e = chosen[token, slot]
            sources[free[e]], chosen[token, slot] = token, free[e]
            free[e] += 1
    return sources, starts, chosen, weights


@njit(cache=True, parallel=True)
def combine(pairs: Floats, places: Ints, weights: Floats) -> Floats:
    """[tokens, width]: the weighted sum of each token's pairs. A place of -1 is left out."""
    width = pairs.shape[1]
    out = np.empty((len(places), width), np.float32)
    for token in prange(len(places)):
        for d in range(width):
            out[token, d] = 0
        for slot in range(places.shape[1]):
            place, weight = places[token, slot], weights[token, slot]
            for d in range(width if place >= 0 else 0):
                out[token, d] += weight * pairs[place, d]
    return out
