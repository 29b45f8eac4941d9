"""Dense products through torch's oneDNN, for CPUs on which it is faster than our microkernels."""

from collections.abc import Sequence

import torch

from slackwater.kernels.interface import AnyWeight, Floats, QuantizedWeight
from slackwater.kernels.matrix import Matrix


class OneDnnMatrix:
    """A bfloat16 weight, or an int8 one with a scale for each output, in oneDNN's own layout."""

    def __init__(self, weights: Sequence[AnyWeight], *, gated: bool = False) -> None:
        matrix, self._gated = Matrix.stack(weights, "cpu", torch.bfloat16), gated
        self._scales = None if matrix.scales is None else matrix.scales.float().flatten()
        if isinstance(weights[0], QuantizedWeight):
            self._weight = torch.ops.onednn.qlinear_prepack(matrix.values, None)
            self._zeros = torch.zeros(matrix.outputs, dtype=torch.int64)
        else:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(matrix.values, None)

    def __call__(self, x: Floats) -> Floats:
        inputs = torch.from_numpy(x)
        if self._scales is None:
            out = torch.ops.mkldnn._linear_pointwise(inputs.bfloat16(), self._weight, None, "none", [], "").float()
        else:
            # oneDNN takes one scale for all activations, so each token's own is applied afterwards.
            scales = inputs.abs().amax(1, keepdim=True).clamp_(min=1e-30) / 127
            unsigned = (inputs / scales).add_(128.5).to(torch.uint8)
            weight = self._weight, self._scales, self._zeros, None
            out = torch.ops.onednn.qlinear_pointwise(unsigned, 1.0, 128, *weight, 1.0, 0, torch.float32, "none", [], "")
            out *= scales
        if self._gated:
            gate, up = out.chunk(2, dim=1)
            out = torch.nn.functional.silu(gate) * up
        result: Floats = out.numpy()
        return result
