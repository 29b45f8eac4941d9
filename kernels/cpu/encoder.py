"""What a BERT layer needs beside its products, for texts that lie end to end."""

import numpy as np
from numba import njit, prange

from slackwater.core.models import BLOCK_TOKENS
from slackwater.kernels.cpu import attention
from slackwater.kernels.cpu.tile import PANEL, Microkernel, address_of, aligned
from slackwater.kernels.interface import Floats, Ints

_NO_WINDOW = 1 << 40


@njit(cache=True, parallel=True, fastmath={"reassoc", "contract"}, error_model="numpy")
def add_layer_norm(x: Floats, residual: Floats, scale: Floats, shift: Floats, eps: float) -> None:
    """x = LayerNorm(x + residual)"""
    rows, width = x.shape
    for row in prange(rows):
        total = np.float32(0)
        for d in range(width):
            x[row, d] += residual[row, d]
            total += x[row, d]
        mean, squares = np.float32(total / width), np.float32(0)
        for d in range(width):
            squares += (x[row, d] - mean) * (x[row, d] - mean)
        inverse = np.float32(1 / np.sqrt(squares / width + eps))
        for d in range(width):
            x[row, d] = (x[row, d] - mean) * inverse * scale[d] + shift[d]


class BidirectionalAttention:
    """One step's attention, in which each token sees all of its own text.

    This is the decoders' paged attention with every query placed at its text's last position. The keys and values are
    needed only within one call, so all layers share one set of blocks.
    """

    def __init__(self, lengths: Ints, rows: Ints, heads: int, size: int, threads: int) -> None:
        """Each text has `rows` rows, of which the first `lengths` are tokens. Nothing attends to the others."""
        blocks = -(-rows // BLOCK_TOKENS)
        first_blocks, count = blocks.cumsum() - blocks, int(blocks.sum())
        self._texts = np.repeat(np.arange(len(rows)), rows)
        self._last_positions = (lengths - 1)[self._texts]
        self._tables = first_blocks[:, None] + np.arange(blocks.max())
        self._slots = np.arange(rows.sum()) + (first_blocks * BLOCK_TOKENS - rows.cumsum() + rows)[self._texts]
        self._keys = _zeros(count, heads, BLOCK_TOKENS // PANEL, size, PANEL)
        self._values = _zeros(count, heads, -(-size // PANEL), BLOCK_TOKENS, PANEL)
        self._scale, self._threads = size**-0.5, threads

    def __call__(self, qkv: Floats) -> Floats:
        no_rope, out = np.empty((len(qkv), 0), np.float32), np.empty((len(qkv), qkv.shape[1] // 3), np.float32)
        attention.rope_store(qkv, self._keys, self._values, self._slots, no_rope, no_rope)
        kernel, tickets = address_of(Microkernel.FLOAT32), np.zeros(1, np.int64)
        where = self._keys, self._values, self._last_positions, self._texts, self._tables
        attention.attend(kernel, qkv, *where, _NO_WINDOW, self._scale, out, tickets, self._threads)
        return out


def _zeros(blocks: int, *shape: int) -> Floats:
    array: Floats = aligned(blocks, int(np.prod(shape))).reshape(blocks, *shape)
    array[:] = 0
    return array
