"""The two operations of sampling on a device, in Triton and in plain torch. Neither waits for the device."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from slackwater.kernels.gpu import backend, sampling

MOST_COUNT = 32767
"""Counts are int16: 0 for a token that has not occurred, and otherwise 1 more than the times it is in the output."""

_BLOCK, _SPANS, _COLUMNS = 2048, 128, 64


class Adjustment(NamedTuple):
    """One row's penalties and grammar mask. -1 stands for no row and for no token."""

    bitmask_row: int = -1
    counts_row: int = -1
    token_to_count: int = -1
    """It is added to the counts. The row's last token is penalized too if `has_output`, but is not added."""
    has_output: bool = False
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


class Draw(NamedTuple):
    row: int
    temperature: float
    top_k: int
    """At most the size of the vocabulary."""
    top_p: float
    min_p: float
    uniform: float


class TorchSampling:
    def adjust(
        self, logits: Tensor, adjustments: Tensor, last_token_ids: Tensor, counts: Tensor, bitmasks: Tensor
    ) -> Tensor:
        """Scores in float32. `adjustments` has an `Adjustment` for each row, and `bitmasks` is uint8."""
        bitmask_row, counts_row, to_count, has_output, repetition, presence, frequency = adjustments.split(1, dim=1)
        scores, token = logits.float(), torch.arange(logits.shape[1], device=logits.device)
        if len(counts):
            count = counts[counts_row[:, 0].long()].int() * (counts_row >= 0)
            before = count.gather(1, to_count.long().clamp(min=0))
            added = ((before.clamp(min=1) + 1).clamp(max=MOST_COUNT) - before) * (to_count >= 0)
            count.scatter_add_(1, to_count.long().clamp(min=0), added)
            cells = counts_row.long().clamp(min=0) * len(token) + to_count.long().clamp(min=0)
            counts.view(-1).index_add_(0, cells[:, 0], added[:, 0].short())
            count = torch.where((token == last_token_ids[:, None]) & (has_output != 0), count.clamp(min=1) + 1, count)
            scaled = (scores * torch.where(scores > 0, 1 / repetition, repetition)).clamp(-1e30, 1e30)
            scores = torch.where((count > 0) & (repetition != 1), scaled, scores)
            scores -= (presence + frequency * (count - 1)) * (count > 1)
        if len(bitmasks):
            bits = bitmasks[bitmask_row[:, 0].long()][:, token >> 3] >> (token & 7).byte()
            scores = scores.masked_fill((bits & 1 == 0) & (bitmask_row >= 0), -torch.inf)
        return scores.clone() if scores is logits else scores

    def draw(self, scores: Tensor, tops: Tensor, draws: Tensor, token_ids: Tensor) -> None:
        """For each `Draw`, invert the cumulative distribution in the order of token ids, as the host's sampler does.

        `tops` and `token_ids` are each row's maximum and its place. A row whose maximum is not finite keeps that token.
        """
        rows, last = draws[:, 0].long(), scores.shape[1] - 1
        temperature, top_k, top_p, min_p, uniform = draws[:, 1:].split(1, dim=1)
        weights = ((scores[rows].float() - tops[rows, None]) / temperature).exp()
        descending = weights.sort(1, descending=True).values
        floor = descending.gather(1, top_k.long() - 1)
        sums = (descending * (descending >= floor)).cumsum(1, dtype=torch.float64)
        nucleus = torch.searchsorted(sums, top_p * sums[:, -1:]).clamp(max=last)
        floor = torch.maximum(floor, descending.gather(1, nucleus)).maximum(min_p)
        sums = (weights * (weights >= floor)).cumsum(1, dtype=sums.dtype)
        drawn = torch.searchsorted(sums, uniform.clamp(max=1 - 2**-24) * sums[:, -1:], right=True).clamp(max=last)
        token_ids[rows] = torch.where(tops[rows].isfinite(), drawn[:, 0], token_ids[rows])


class TritonSampling(TorchSampling):
    """Each kernel has one variant for each vocabulary and dtype, whatever the rows ask for."""

    def adjust(
        self, logits: Tensor, adjustments: Tensor, last_token_ids: Tensor, counts: Tensor, bitmasks: Tensor
    ) -> Tensor:
        scores, (rows, vocab) = torch.empty_like(logits, dtype=torch.float32), logits.shape
        block = min(_BLOCK, next_power_of_2(vocab))
        arguments = logits, scores, adjustments, last_token_ids.long().contiguous(), counts, bitmasks
        grid = cdiv(vocab, block), rows
        backend.launch(sampling.adjust, grid, *arguments, VOCAB=vocab, BLOCK=block, MOST_COUNT=MOST_COUNT, num_warps=8)
        return scores

    def draw(self, scores: Tensor, tops: Tensor, draws: Tensor, token_ids: Tensor) -> None:
        vocab = scores.shape[1]
        span = _COLUMNS * cdiv(vocab, _SPANS * _COLUMNS)
        constants = {
            "VOCAB": vocab,
            "BLOCK": min(_BLOCK, next_power_of_2(vocab)),
            "SPANS": next_power_of_2(cdiv(vocab, span)),
            "COLUMNS": _COLUMNS,
            "SPAN": span,
            "PADDED_SPAN": next_power_of_2(span),
        }
        backend.launch(sampling.draw, (len(draws),), scores, tops, draws, token_ids, num_warps=16, **constants)
