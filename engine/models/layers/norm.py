"""RMS normalization."""

from typing import Any

from slackwater.engine.models.interface import ForwardBatch, Weights
from slackwater.kernels.interface import Heads, Kernels


class RMSNorm:
    def __init__(self, kernels: Kernels, weights: Weights, name: str, eps: float) -> None:
        self._weight, self._eps = kernels.vector(weights[f"{name}.weight"][:]), eps

    def __call__(self, batch: ForwardBatch) -> Any:
        """Add the batch's hidden states, if it has any yet, to its residual, and return that sum normalized."""
        return batch.kernels.add_rms_norm(batch.hidden_states, batch.residual, self._weight, self._eps)


class QKNorm:
    """Normalizes each query head and each key head, in place."""

    def __init__(self, kernels: Kernels, weights: Weights, q_norm: str, k_norm: str, heads: Heads, eps: float) -> None:
        self._q_weight, self._k_weight = (kernels.vector(weights[f"{name}.weight"][:]) for name in (q_norm, k_norm))
        self._heads, self._eps = heads, eps

    def __call__(self, batch: ForwardBatch, qkv: Any) -> Any:
        batch.kernels.head_norm(qkv, self._heads, self._q_weight, self._k_weight, self._eps)
        return qkv
