"""RMS normalization, fused with the residual sum that comes before it."""

import numpy as np
from numba import njit, prange

from slackwater.kernels.interface import Floats

_VECTORIZE_SUMS = {"reassoc", "contract"}


@njit(cache=True, parallel=True, fastmath=_VECTORIZE_SUMS, error_model="numpy")
def add_rms_norm(x: Floats | None, residual: Floats, weight: Floats, eps: float) -> Floats:
    rows, width = residual.shape
    out = np.empty_like(residual)
    for row in prange(rows):
        if x is not None:
            for d in range(width):
                residual[row, d] += x[row, d]
        squares = np.float32(0)
        for d in range(width):
            squares += residual[row, d] * residual[row, d]
        scale = np.float32(1 / np.sqrt(squares / width + eps))
        for d in range(width):
            out[row, d] = residual[row, d] * scale * weight[d]
    return out
