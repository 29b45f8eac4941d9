"""`engine.sampling` for all of a step's rows at once, on the device. Nothing here waits for it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slackwater.engine.execution.sampler import GREEDY_BELOW, Sample, shifts, uniform
from slackwater.engine.scheduling.sequence import Sequence


def start_sampling(logits: Tensor, sequences: list[Sequence]) -> Callable[[], list[Sample]]:
    """Call the result once the device has caught up."""
    scores = _adjusted(logits, sequences)
    token_ids = scores.argmax(1)
    if drawn := [row for row, one in enumerate(sequences) if one.sampling.temperature >= GREEDY_BELOW]:
        rows = _upload(drawn, logits)
        token_ids[rows] = _draw(scores[rows].float(), [sequences[row] for row in drawn])

    counts = {row: one.sampling.logprobs for row, one in enumerate(sequences) if one.sampling.logprobs is not None}
    results = [token_ids]
    if counts:
        rows = _upload(list(counts), logits)
        logprobs = logits[rows].float().log_softmax(1)
        best = logprobs.topk(min(max(counts.values()), logits.shape[1] - 1))
        results += [logprobs.gather(1, token_ids[rows, None]), best.indices, best.values]
    on_host = [result.to("cpu", non_blocking=True) for result in results]

    def read() -> list[Sample]:
        chosen, *about = (result.tolist() for result in on_host)
        samples = [Sample(token_id) for token_id in chosen]
        for (row, count), (logprob,), ids, values in zip(counts.items(), *about, strict=True) if counts else ():
            samples[row] = Sample(chosen[row], logprob, tuple(zip(ids[:count], values[:count], strict=True)))
        return samples

    return read


def _upload(values: Any, beside: Tensor) -> Tensor:
    """From pageable memory, a copy would wait for everything before it."""
    tensor = torch.from_numpy(np.asarray(values))
    return tensor.pin_memory().to(beside.device, non_blocking=True) if beside.is_cuda else tensor


def _adjusted(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    scaled, shifted = [], []
    for row, one in enumerate(sequences):
        start = row * logits.shape[1]
        if one.sampling.repetition_penalty != 1:
            seen = np.unique(one.tokens)
            scaled.append((start + seen, np.full(len(seen), one.sampling.repetition_penalty)))
        shifted += [(start + token_ids, amounts) for token_ids, amounts in shifts(one)]
    guided = [row for row, one in enumerate(sequences) if one.guide]
    if not scaled and not shifted and not guided:
        return logits
    scores = logits.to(torch.float32, copy=True)
    cells = scores.view(-1)
    if scaled:
        at, penalty = (_upload(np.concatenate(parts), logits) for parts in zip(*scaled, strict=True))
        cells[at] = (cells[at] * torch.where(cells[at] > 0, 1 / penalty, penalty)).clamp(-1e30, 1e30).float()
    if shifted:
        at, amounts = (_upload(np.concatenate(parts), logits) for parts in zip(*shifted, strict=True))
        cells.index_add_(0, at, amounts.float())
    if guided:
        rows, packed = _upload(guided, logits), _upload([sequences[row].allowed() for row in guided], logits)
        bits = (packed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device)) & 1
        scores[rows] = scores[rows].masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)
    return scores


def _draw(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    """By the inverse of the distribution in the vocabulary's order, so a seed draws what it would on a CPU."""
    last = scores.shape[1] - 1
    rules = [
        (one.sampling.temperature, one.sampling.top_p, min((one.sampling.top_k or last + 1) - 1, last), uniform(one))
        for one in sequences
    ]
    temperature, top_p, last_kept, chance = _upload(rules, scores).split(1, dim=1)  # each [rows, 1]
    top, likeliest = scores.max(1, keepdim=True)
    weights = ((scores - top) / temperature.float()).exp()
    if cut := [row for row, (_, share, kept, _) in enumerate(rules) if share < 1 or kept < last]:
        rows = _upload(cut, scores)
        candidates = weights[rows]
        descending = candidates.sort(1, descending=True).values
        floor = descending.gather(1, last_kept[rows].long())
        sums = (descending * (descending >= floor)).cumsum(1, dtype=torch.float64)
        nucleus = torch.searchsorted(sums, top_p[rows] * sums[:, -1:]).clamp(max=last)
        weights[rows] = candidates * (candidates >= torch.maximum(floor, descending.gather(1, nucleus)))
    sums = weights.cumsum(1, dtype=torch.float64)
    drawn = torch.searchsorted(sums, chance * sums[:, -1:], right=True).clamp(max=last)
    return torch.where(top.isfinite(), drawn, likeliest)[:, 0]  # A 16-bit model may have overflowed.
