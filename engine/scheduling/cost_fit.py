"""Fits a cost model to the steps that a server runs anyway, for a scheduler that cannot time steps of its own."""

from collections import defaultdict, deque
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from slackwater.engine.scheduling.cost_model import BatchShape, CostModel

_KEPT, _ENOUGH = 16, 3  # steps of each size
_REFIT_EVERY = 64
_SMOOTHING = 0.5
"""How strongly a token is taken to cost the same at neighbouring sizes. One measured step has the weight 1."""


class CostFit:
    def __init__(self) -> None:
        self.model = CostModel(tokens=[1], layers_s=[1.0], output_s=[0.0], kv_read_s=0.0, kv_pair_s=0.0)
        """It is changed in place, and means nothing while `timed_tokens` is 0."""
        self.timed_tokens = 0
        """The largest step whose size has been timed a few times."""
        self._steps: dict[tuple[int, int], deque[tuple[float, ...]]] = defaultdict(lambda: deque(maxlen=_KEPT))
        self._count = 0

    def observe(self, shape: BatchShape, seconds: float) -> None:
        """The latest steps of each size are kept, so that hours of one size do not make it forget the others."""
        steps = self._steps[shape.tokens.bit_length(), shape.sampled.bit_length()]
        steps.append((shape.tokens, shape.sampled, shape.kv_reads, shape.kv_pairs, seconds))
        self._count += 1
        if len(steps) >= _ENOUGH:
            self.timed_tokens = max(self.timed_tokens, shape.tokens)
        if len(steps) <= _ENOUGH or not self._count % _REFIT_EVERY:
            self._refit()
        self.model.observe(shape, seconds)

    def _refit(self) -> None:
        """A step costs a fixed time, a time for each token that depends on its size, and its sampling and attention.

        Errors are taken relative to the measured time, so one very slow step, such as the first, has little weight.
        """
        tokens, sampled, reads, pairs, seconds = np.array([row for rows in self._steps.values() for row in rows]).T
        sizes = [1 << power for power in range(int(tokens.max() - 1).bit_length() + 1)]
        slopes = [np.clip(tokens - low, 0, high - low) for low, high in pairwise(sizes)]
        measured = np.column_stack([np.ones_like(tokens), *slopes, sampled, reads, pairs]) / seconds[:, None]
        smooth = np.zeros((max(len(slopes) - 1, 0), measured.shape[1]))
        for index, row in enumerate(smooth):
            weight = _SMOOTHING * sizes[index + 1] / seconds[np.abs(tokens - sizes[index + 1]).argmin()]
            row[index + 1 : index + 3] = weight, -weight
        wanted = np.concatenate([np.ones(len(measured)), np.zeros(len(smooth))])
        fixed_s, *token_s, sampled_s, read_s, pair_s = _non_negative_fit(np.vstack([measured, smooth]), wanted).tolist()

        model = self.model
        model.tokens, model.kv_read_s, model.kv_pair_s = sizes, read_s, pair_s
        # Even a step that samples nothing has a fixed time, which the fit may have given to sampling.
        fixed_s = max(fixed_s, float(seconds.min()) / max(tokens.min(), 2))
        model.layers_s = np.cumsum([fixed_s, *(np.diff(sizes) * token_s)]).tolist()
        model.output_s = [size * sampled_s for size in sizes]


def _non_negative_fit(rows: NDArray[np.float64], wanted: NDArray[np.float64]) -> NDArray[np.float64]:
    """Least squares, fitted again without the most negative coefficient until none is negative."""
    scale = np.maximum(np.linalg.norm(rows, axis=0), 1e-12)
    rows = rows / scale
    gram, moments = rows.T @ rows + 1e-4 * np.eye(len(scale)), rows.T @ wanted
    used = np.ones(len(scale), bool)
    while True:
        coefficients = np.zeros(len(scale))
        coefficients[used] = np.linalg.solve(gram[np.ix_(used, used)], moments[used])
        if coefficients.min() >= 0:
            return np.asarray(coefficients / scale)
        used[coefficients.argmin()] = False
