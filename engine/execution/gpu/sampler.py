"""The sampler on the device: what `execution.sampler` does, for all of a step's sequences at once, with no wait."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from slackwater.core.requests import Sampling
from slackwater.engine.execution.sampler import GREEDY_BELOW, Bitmask, logit_offsets, repeated_token_ids, uniform
from slackwater.engine.outputs import Sample
from slackwater.engine.scheduling.output import SamplingMetadata


class Sampled(NamedTuple):
    token_ids: Tensor
    """[rows], on the device."""
    read: Callable[[], list[Sample]]
    """Call it once the device has done the work."""


class DeviceSampler:
    def __init__(self, vocab_size: int, device: str, max_rows: int) -> None:
        self._max_rows = max_rows

    def start(
        self,
        logits: Tensor,
        last_token_ids: Tensor,
        sequences: list[tuple[int, SamplingMetadata] | None],
        bitmasks: dict[int, Bitmask],
    ) -> Sampled:
        rows = [each[1] if each else SamplingMetadata(Sampling(temperature=0), 0, 0, [], []) for each in sequences]
        for row, one in enumerate(rows):
            if one.output_token_ids:
                rows[row] = one._replace(output_token_ids=[*one.output_token_ids[:-1], int(last_token_ids[row])])
        return start_sampling(logits, rows, bitmasks)


def start_sampling(logits: Tensor, sequences: list[SamplingMetadata], bitmasks: dict[int, Bitmask]) -> Sampled:
    """Launches the work, and returns what to call once the device has done it. `bitmasks` is by row of `logits`."""
    scores = _adjusted(logits, sequences, bitmasks)
    token_ids = scores.argmax(1)
    if drawn := [row for row, one in enumerate(sequences) if one.params.temperature >= GREEDY_BELOW]:
        rows = _upload(drawn, logits)
        token_ids[rows] = _draw(scores[rows].float(), [sequences[row] for row in drawn])

    counts = {row: one.params.logprobs for row, one in enumerate(sequences) if one.params.logprobs is not None}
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

    return Sampled(token_ids, read)


def _upload(values: Any, beside: Tensor) -> Tensor:
    """Through pinned memory: a copy from pageable memory would wait for all the work that the device has queued."""
    tensor = torch.from_numpy(np.asarray(values))
    return tensor.pin_memory().to(beside.device, non_blocking=True) if beside.is_cuda else tensor


def _adjusted(logits: Tensor, sequences: list[SamplingMetadata], bitmasks: dict[int, Bitmask]) -> Tensor:
    scaled, shifted = [], []
    for row, one in enumerate(sequences):
        start = row * logits.shape[1]
        if one.params.repetition_penalty != 1:
            seen = repeated_token_ids(one)
            scaled.append((start + seen, np.full(len(seen), one.params.repetition_penalty)))
        shifted += [(start + token_ids, amounts) for token_ids, amounts in logit_offsets(one)]
    if not scaled and not shifted and not bitmasks:
        return logits
    scores = logits.to(torch.float32, copy=True)
    cells = scores.view(-1)
    if scaled:
        at, penalty = (_upload(np.concatenate(parts), logits) for parts in zip(*scaled, strict=True))
        cells[at] = (cells[at] * torch.where(cells[at] > 0, 1 / penalty, penalty)).clamp(-1e30, 1e30).float()
    if shifted:
        at, amounts = (_upload(np.concatenate(parts), logits) for parts in zip(*shifted, strict=True))
        cells.index_add_(0, at, amounts.float())
    if bitmasks:
        rows = _upload(list(bitmasks), logits)
        packed = _upload([np.frombuffer(mask, np.uint8) for mask in bitmasks.values()], logits)
        bits = (packed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device)) & 1
        scores[rows] = scores[rows].masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)
    return scores


def _draw(scores: Tensor, sequences: list[SamplingMetadata]) -> Tensor:
    """Inverts the cumulative distribution in the order of token ids, so that a seed draws what it would on a CPU."""
    last = scores.shape[1] - 1
    rules = [
        (one.params.temperature, one.params.top_p, min((one.params.top_k or last + 1) - 1, last), uniform(one))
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
