"""The sampler on the device: what `execution.sampler` does, for all of a step's sequences at once, with no wait."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from slackwater.engine.execution.gpu.token_counts import TokenCounts, upload
from slackwater.engine.execution.sampler import GREEDY_BELOW, Bitmask, uniform
from slackwater.engine.outputs import Sample
from slackwater.engine.scheduling.output import SamplingMetadata
from slackwater.kernels.gpu.sampling_launch import Adjustment, Draw, TorchSampling, TritonSampling


class Sampled(NamedTuple):
    token_ids: Tensor
    """[rows], on the device."""
    read: Callable[[], list[Sample]]
    """Call it once the device has done the work."""


class DeviceSampler:
    def __init__(self, vocab_size: int, device: str, max_rows: int) -> None:
        """`max_rows` is the most rows in one step."""
        self.kernels: TorchSampling = TritonSampling()
        self._vocab_size, self._device = vocab_size, torch.device(device)
        self._counts = TokenCounts(vocab_size, self._device, max_rows)

    def start(
        self,
        logits: Tensor,
        last_token_ids: Tensor,
        sequences: Sequence[tuple[int, SamplingMetadata] | None],
        bitmasks: dict[int, Bitmask],
    ) -> Sampled:
        """Launch the work. Every argument is by row of `logits`, and a row whose sequence is None gets any token.

        `last_token_ids` stands in for the last of each `output_token_ids`. A position may be sampled more than once.
        """
        if not logits.is_contiguous() or logits.data_ptr() % 16:  # Triton compiles again for an unaligned pointer.
            logits = logits.clone(memory_format=torch.contiguous_format)
        penalized, biases, draws, logprobs, vocab_size = {}, {}, [], {}, self._vocab_size
        for row, each in enumerate(sequences):
            if each is None:
                continue
            params = each[1].params
            if params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty:
                penalized[row] = each
            if params.logit_bias:
                biases[row] = params.logit_bias
            if params.temperature >= GREEDY_BELOW:
                top_k = min(params.top_k or vocab_size, vocab_size)
                draws.append(Draw(row, params.temperature, top_k, params.top_p, params.min_p, uniform(each[1])))
            if params.logprobs is not None:
                logprobs[row] = params.logprobs

        scores = logits
        if penalized or biases or bitmasks:
            try:
                scores = self._adjust(logits, last_token_ids, penalized, bitmasks)
            except torch.OutOfMemoryError:
                self._counts.forget()  # Some rows may not have been brought up to date.
                raise
        if biases:
            cells = np.array([row * vocab_size + token_id for row, bias in biases.items() for token_id in bias])
            amounts = np.array([amount for bias in biases.values() for amount in bias.values()], np.float32)
            scores.view(-1).index_add_(0, upload(cells, self._device), upload(amounts, self._device))
        tops, token_ids = scores.max(1)
        if draws:
            self.kernels.draw(scores, tops, self._upload_rows(draws), token_ids)
        del scores  # Log probabilities can then take its memory.
        return Sampled(token_ids, self._copy_to_host(logits, token_ids, logprobs))

    def _adjust(
        self,
        logits: Tensor,
        last_token_ids: Tensor,
        penalized: dict[int, tuple[int, SamplingMetadata]],
        bitmasks: dict[int, Bitmask],
    ) -> Tensor:
        # Requests at the same point of one grammar share one object for their mask, which is uploaded once.
        distinct, width = {id(mask): mask for mask in bitmasks.values()}, -(-self._vocab_size // 8)
        packed = np.empty((len(distinct), width), np.uint8)
        for into, mask in zip(packed, distinct.values(), strict=True):
            into[:] = np.frombuffer(mask, np.uint8, width)
        unpenalized = {key: Adjustment(index) for index, key in enumerate(distinct)}
        rows = [Adjustment()] * len(logits)
        for row, mask in bitmasks.items():
            rows[row] = unpenalized[id(mask)]
        counted = self._counts.advance(list(penalized.values())) if penalized else []
        for (row, (_, one)), in_counts in zip(penalized.items(), counted, strict=True):
            penalties = one.params.repetition_penalty, one.params.presence_penalty, one.params.frequency_penalty
            rows[row] = Adjustment(rows[row].bitmask_row, *in_counts, bool(one.output_token_ids), *penalties)
        adjustments = self._upload_rows(rows)
        return self.kernels.adjust(
            logits, adjustments, last_token_ids, self._counts.table, upload(packed, self._device)
        )

    def _upload_rows(self, rows: Sequence[tuple[float, ...]]) -> Tensor:
        """As float32, which holds any token id exactly."""
        return upload(np.fromiter(chain.from_iterable(rows), np.float32).reshape(len(rows), -1), self._device)

    def _copy_to_host(self, logits: Tensor, token_ids: Tensor, wanted: dict[int, int]) -> Callable[[], list[Sample]]:
        """`wanted` has the rows that report log probabilities, with how many of the likeliest tokens each reports."""
        results = [token_ids]
        if wanted:
            rows = upload(np.array(list(wanted)), self._device)
            logprobs = logits[rows].log_softmax(1, dtype=torch.float32)
            best = logprobs.topk(min(max(wanted.values()), self._vocab_size - 1))
            results += [logprobs.gather(1, token_ids[rows, None]), best.indices, best.values]
        on_host = [result.to("cpu", non_blocking=True) for result in results]

        def read() -> list[Sample]:
            chosen, *about = (result.tolist() for result in on_host)
            samples = [Sample(token_id) for token_id in chosen]
            for (row, count), (logprob,), ids, values in zip(wanted.items(), *about, strict=True) if wanted else ():
                samples[row] = Sample(chosen[row], logprob, tuple(zip(ids[:count], values[:count], strict=True)))
            return samples

        return read
