"""How often each token has occurred in each sequence that has a penalty, kept on the device from step to step."""

from collections import OrderedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slackwater.engine.scheduling.output import SamplingMetadata
from slackwater.kernels.gpu.sampling_launch import MOST_COUNT


def upload(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """Through pinned memory: a copy from pageable memory would wait for all the work that the device has queued."""
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    pinned.numpy()[:] = array  # torch would wake its thread pool for a large copy.
    return pinned.to(device, non_blocking=True)


class TokenCounts:
    """A row holds a sequence's tokens but for the newest of its output, which the host may not know yet.

    Nothing announces the end of a request, so a new one takes the row that was used least recently.
    """

    def __init__(self, vocab_size: int, device: torch.device, max_rows: int) -> None:
        self.table = torch.empty(0, vocab_size, dtype=torch.int16, device=device)
        """It has no rows until a sequence needs one."""
        self._max_rows = max_rows
        self._held: OrderedDict[int, tuple[int, int]] = OrderedDict()  # by request id: its row, and its position

    def advance(self, sequences: list[tuple[int, SamplingMetadata]]) -> list[tuple[int, int]]:
        """Each sequence's row, and the token that the caller must add to the row to bring it up to date, or -1."""
        assert len(sequences) <= self._max_rows, "a step has more rows than the sampler was made for"
        held, rows, stale = self._held, [], {}
        if not len(self.table):
            self.table = self.table.new_empty(self._max_rows, self.table.shape[1])
        for request_id, _ in sequences:  # First, so that no sequence of this step loses its row to another.
            if request_id in held:
                held.move_to_end(request_id)
        for request_id, one in sequences:
            row, position = held.get(request_id) or (self._free_row(), None)
            held[request_id], output = (row, one.position), one.output_token_ids
            if not output or position not in (one.position, one.position - 1):
                stale[row] = one
            rows.append((row, output[-2] if position == one.position - 1 and len(output) > 1 else -1))
        if stale:
            self._rebuild(stale)
        return rows

    def forget(self) -> None:
        """Have every row rebuilt when it is next used."""
        self._held.clear()

    def _free_row(self) -> int:
        return len(self._held) if len(self._held) < self._max_rows else self._held.popitem(last=False)[1][0]

    def _rebuild(self, stale: dict[int, SamplingMetadata]) -> None:
        cells, values, device = [], [], self.table.device
        for row, one in stale.items():
            in_output, times = np.unique(np.array(one.output_token_ids[:-1], np.int64), return_counts=True)
            only_in_prompt = np.setdiff1d(np.array(one.prompt_token_ids, np.int64), in_output)
            cells += [row * self.table.shape[1] + token_ids for token_ids in (in_output, only_in_prompt)]
            values += [np.minimum(times + 1, MOST_COUNT), np.ones_like(only_in_prompt)]
        self.table.index_fill_(0, upload(np.array(list(stale)), device), 0)
        at, counts = upload(np.concatenate(cells), device), upload(np.concatenate(values).astype(np.int16), device)
        self.table.view(-1).index_copy_(0, at, counts)
