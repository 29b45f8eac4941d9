"""Chooses each token's experts, and sorts the pairs of a token and an expert into tiles that have one expert each."""

import triton
import triton.language as tl

_PAIRS = tl.constexpr(1024)  # that `sort_pairs` reads at a time


@triton.jit(do_not_specialize=["tokens"])
def choose_experts(
    logits, bias, experts, weights, tokens, scale,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, TOP_K: tl.constexpr, SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """A program for each `TOKENS` rows of `logits`. A row of NaN, as a graph's padding may be, gets real experts."""
    token, expert = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, PADDED)[None, :]
    real = expert < EXPERTS
    scores = tl.load(logits + tl.minimum(token, tokens - 1) * EXPERTS + expert, real, -float("inf"))
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    keys = scores + tl.load(bias + expert, real, 0)
    keys = tl.where(real, tl.where(keys == keys, keys, 0), -float("inf"))

    if TOP_GROUPS < GROUPS:
        group = expert // (EXPERTS // GROUPS)
        group_keys = tl.full((TOKENS, PADDED), -float("inf"), tl.float32)  # each expert holds its group's
        for each in range(GROUPS):
            members = tl.where(group == each, keys, -float("inf"))
            first, first_at = tl.max(members, 1, return_indices=True, keep_dims=True)
            second = tl.max(tl.where(expert == first_at, -float("inf"), members), 1, keep_dims=True)
            group_keys = tl.where(group == each, first + second, group_keys)
        for _ in range(TOP_GROUPS):
            best_group = tl.argmax(group_keys, 1, keep_dims=True) // (EXPERTS // GROUPS)
            group_keys = tl.where(group == best_group, -float("inf"), group_keys)
        keys = tl.where(group_keys == -float("inf"), keys, -float("inf"))

    rank = tl.full((TOKENS, PADDED), TOP_K, tl.int32)
    for place in range(TOP_K):
        best = expert == tl.argmax(keys, 1, keep_dims=True)
        rank, keys = tl.where(best, place, rank), tl.where(best, -float("inf"), keys)
    chosen = rank < TOP_K
    if RENORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0), 1, keep_dims=True) + 1e-20
    tl.store(experts + token * TOP_K + rank, expert, chosen & (token < tokens))
    tl.store(weights + token * TOP_K + rank, scores * scale, chosen & (token < tokens))


@triton.jit(do_not_specialize=["pairs", "tiles"])
def sort_pairs(experts, tile_experts, tile_pairs, pairs, tiles, PADDED: tl.constexpr, HEIGHT: tl.constexpr):
    """A program for each expert. Each counts every expert's pairs to find its own place, so none waits for another.

    The rest of an expert's last tile gets the pair -1, and the tiles that are left over get the expert -1.
    """
    own, expert, offset = tl.program_id(0), tl.arange(0, PADDED), tl.arange(0, _PAIRS)
    counts = tl.zeros((PADDED,), tl.int32)
    for start in range(0, pairs, _PAIRS):
        chosen = tl.load(experts + start + offset, start + offset < pairs, -1)
        counts += tl.histogram(tl.maximum(chosen, 0), PADDED, chosen >= 0)
    needed = (counts + HEIGHT - 1) // HEIGHT
    for unused in range(tl.sum(needed) + own, tiles, tl.num_programs(0)):
        tl.store(tile_experts + unused, -1)
    first, stop = tl.sum(tl.where(expert < own, needed, 0)), tl.sum(tl.where(expert <= own, needed, 0))
    if first == stop:
        return
    for tile in range(first, stop):
        tl.store(tile_experts + tile, own)

    filled = first * HEIGHT
    for start in range(0, pairs, _PAIRS):
        ours = (tl.load(experts + start + offset, start + offset < pairs, -1) == own).to(tl.int32)
        tl.store(tile_pairs + filled + tl.cumsum(ours) - 1, start + offset, ours == 1)
        filled += tl.sum(ours)
    rest = filled + tl.arange(0, HEIGHT)
    tl.store(tile_pairs + rest, -1, rest < stop * HEIGHT)
