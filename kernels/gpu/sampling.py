"""Penalties, grammar masks, `top_k`, `top_p`, `min_p` and the draw. Nothing is sorted: thresholds are found by search.

A row's parameters are float32, in the order of the fields of `Adjustment` or `Draw` in `sampling_launch`.
"""

import triton
import triton.language as tl

_PIVOTS = tl.constexpr(8)  # that one pass over the vocabulary tries
_NEGLIGIBLE = tl.constexpr(-28.0)  # A million tokens with this log weight have under a millionth of the probability.


@triton.jit(do_not_specialize_on_alignment=["last_token_ids"])
def adjust(
    logits, scores, parameters, last_token_ids, counts, bitmasks,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, MOST_COUNT: tl.constexpr,
):  # fmt: skip
    """A program for each `BLOCK` tokens of each row. It alone reads and writes their counts."""
    row, token = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real, own = token < VOCAB, parameters + row * 7
    score = tl.load(logits + row * VOCAB + token, real).to(tl.float32)
    bitmask, counts_row = tl.load(own).to(tl.int64), tl.load(own + 1).to(tl.int64)
    if counts_row >= 0:
        to_count, has_output = tl.load(own + 2).to(tl.int32), tl.load(own + 3) != 0
        repetition, presence, frequency = tl.load(own + 4), tl.load(own + 5), tl.load(own + 6)
        cells = counts + counts_row * VOCAB + token
        count = tl.load(cells, real, 0).to(tl.int32)
        count = tl.where(token == to_count, tl.minimum(tl.maximum(count, 1) + 1, MOST_COUNT), count)
        if to_count // BLOCK == tl.program_id(0):
            tl.store(cells, count.to(tl.int16), real)
        last = tl.where(has_output, tl.load(last_token_ids + row), -1).to(tl.int32)
        count = tl.where(token == last, tl.maximum(count, 1) + 1, count)
        if repetition != 1:
            scaled = score * tl.where(score > 0, 1 / repetition, repetition)
            score = tl.where(count > 0, tl.clamp(scaled, -1e30, 1e30, tl.PropagateNan.ALL), score)
        score -= tl.where(count > 1, presence + frequency * (count - 1), 0)
    if bitmask >= 0:
        byte = tl.load(bitmasks + bitmask * ((VOCAB + 7) // 8) + (token >> 3), real, 0).to(tl.int32)
        score = tl.where((byte >> (token & 7)) & 1 == 1, score, -float("inf"))
    tl.store(scores + row * VOCAB + token, score, real)


@triton.jit
def _log_weights(scores, token, real, top, scale):
    return (tl.load(scores + token, real, -float("inf")).to(tl.float32) - top) * scale


@triton.jit
def _threshold(scores, top, scale, low, goal, BY_COUNT: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The highest log weight that keeps `goal` tokens, or else the share `goal` of the weight at or above `low`.

    The answer stays in [low, high] and under `too_high`. Each pass narrows the range to one gap between pivots, and to
    the log weights that occur in it, so the search ends as soon as one value is left: in about five passes.
    """
    pivot, offset = tl.arange(0, _PIVOTS)[None, :], tl.arange(0, BLOCK)[:, None]
    high, too_high = tl.zeros((), tl.float32), tl.full((), 1, tl.float32)
    needed = goal if BY_COUNT else tl.full((), -1, tl.float32)
    while low < high:
        pivots = tl.where(pivot == _PIVOTS - 1, high, low + (high - low) * (pivot / (_PIVOTS - 1)))
        sums = tl.zeros((BLOCK, _PIVOTS), tl.float32)
        least, most = tl.zeros((BLOCK, 1), tl.float32), tl.full((BLOCK, 1), -float("inf"), tl.float32)
        for start in tl.range(0, VOCAB, BLOCK, loop_unroll_factor=4):
            x = _log_weights(scores, start + offset, start + offset < VOCAB, top, scale)
            sums = tl.where(x >= pivots, sums + (1.0 if BY_COUNT else tl.exp(x)), sums)
            least = tl.where(x >= low, tl.minimum(least, x), least)
            most = tl.where(x < too_high, tl.maximum(most, x), most)
        kept = tl.sum(sums, 0, keep_dims=True)
        needed = tl.where(needed < 0, goal * tl.max(kept), needed)
        low = tl.maximum(tl.max(tl.where(kept >= needed, pivots, low)), tl.min(least))
        too_high = tl.min(tl.where(kept >= needed, too_high, pivots))
        high = tl.minimum(tl.max(most), too_high)
    return low


@triton.jit
def _invert(weights, index, target):
    """Where the running sum passes `target`. Whatever the rounding, that place has some weight."""
    passed = tl.where((tl.cumsum(weights) > target) & (weights > 0), index, 1 << 30)
    return tl.minimum(tl.min(passed), tl.max(tl.where(weights > 0, index, 0)))


@triton.jit
def draw(
    scores, tops, parameters, token_ids,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, SPANS: tl.constexpr, COLUMNS: tl.constexpr, SPAN: tl.constexpr,
    PADDED_SPAN: tl.constexpr,
):  # fmt: skip
    """A program for each row that is drawn. It finds one of `SPANS` spans of `SPAN` token ids, and then the token."""
    own = parameters + tl.program_id(0) * 6
    row = tl.load(own).to(tl.int64)
    scale, top_k, top_p = 1 / tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    min_p, chance = tl.load(own + 4), tl.load(own + 5)
    top = tl.load(tops + row).to(tl.float32)
    if tl.abs(top) < float("inf"):  # A 16-bit model may have overflowed.
        scores += row * VOCAB
        floor = tl.full((), _NEGLIGIBLE, tl.float32)
        if top_k < VOCAB:
            floor = _threshold(scores, top, scale, floor, top_k, True, VOCAB, BLOCK)
        if top_p < 1:
            floor = _threshold(scores, top, scale, floor, top_p, False, VOCAB, BLOCK)
        if min_p > 0:  # The likeliest token, whose log weight is 0, stays however the logarithm rounds.
            floor = tl.maximum(floor, tl.minimum(tl.log(min_p), 0))

        span, sums = tl.arange(0, SPANS), tl.zeros((SPANS, COLUMNS), tl.float32)
        for start in range(0, SPAN, COLUMNS):
            tile = span[:, None] * SPAN + start + tl.arange(0, COLUMNS)[None, :]
            x = _log_weights(scores, tile, tile < VOCAB, top, scale)
            sums += tl.where(x >= floor, tl.exp(x), 0)
        span_weights = tl.sum(sums, 1).to(tl.float64)
        target = chance * tl.sum(span_weights)
        chosen = _invert(span_weights, span, target)
        target -= tl.sum(tl.where(span < chosen, span_weights, 0))

        token = chosen * SPAN + tl.arange(0, PADDED_SPAN)
        y = _log_weights(scores, token, token < tl.minimum((chosen + 1) * SPAN, VOCAB), top, scale)
        tl.store(token_ids + row, _invert(tl.where(y >= floor, tl.exp(y), 0).to(tl.float64), token, target))
