"""Compares routing, expert products and quantized products with the reference, on the model's own weights."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from slackwater.kernels.gpu.backend import TritonKernels
from slackwater.kernels.gpu.check import TOLERANCE, error
from slackwater.kernels.gpu.tiling import HEIGHTS
from slackwater.kernels.interface import AnyWeight, Routing, Weight
from slackwater.kernels.matrix import Matrix
from slackwater.kernels.reference import FP8, FP8_MAX, Assignment, ReferenceKernels, Router

_FEW_TOKENS = 3
_FP8_TOLERANCE = 3e-2  # Hopper's FP8 tensor cores keep about 14 bits of a sum, and cuBLAS's sums arrive in bfloat16.


class ProductCheck(ReferenceKernels):
    """Load the model with this, and it keeps one matrix of each kind: only the tensors say which formats there are."""

    def __init__(self, reference: ReferenceKernels) -> None:
        super().__init__(reference.device, reference.dtype, reference.kv_dtype)
        self._reference = reference
        self._router: Router | None = None
        self._matrices: dict[object, tuple[str, Matrix]] = {}
        self._generator = torch.Generator(self.device).manual_seed(0)

    def matrix(self, weights: Sequence[AnyWeight], biases: Sequence[Weight] = ()) -> Matrix:
        return self._keep("linear", self._reference.matrix(weights, biases))

    def gated_matrix(self, gate: AnyWeight, up: AnyWeight) -> Matrix:
        return self._keep("swiglu", self._reference.gated_matrix(gate, up))

    def expert_matrices(self, weights: Sequence[AnyWeight]) -> Matrix:
        return self._keep("expert_linear", self._reference.expert_matrices(weights))

    def gated_expert_matrices(self, gates: Sequence[AnyWeight], ups: Sequence[AnyWeight]) -> Matrix:
        return self._keep("expert_swiglu", self._reference.gated_expert_matrices(gates, ups))

    def router(self, weight: Weight, bias: Tensor | None, routing: Routing, local: range | None = None) -> Router:
        self._router = self._reference.router(weight, bias, routing, local)
        return self._router

    def disagreements(self, kernels: TritonKernels, max_step_tokens: int) -> list[str]:
        """The kernels that are wrong, at any height of tile that a step can use."""
        results = self._results(kernels, max_step_tokens)
        return sorted({name for name, ours, theirs, tolerance in results if error(ours, theirs) > tolerance})

    def quantizes_activations(self, kernels: TritonKernels) -> bool:
        """Whether these kernels do, for any of the model's matrices."""
        return any(kernels.quantizes_activations(matrix) for _, matrix in self._matrices.values())

    def _keep(self, operation: str, matrix: Matrix) -> Matrix:
        if matrix.format or operation.startswith("expert"):
            kind = operation, matrix.values.shape, matrix.format, matrix.bias is None, matrix.input_order is None
            self._matrices.setdefault(kind, (operation, matrix))
        return matrix

    def _results(self, kernels: TritonKernels, max_step_tokens: int) -> Iterator[tuple[str, Tensor, Tensor, float]]:
        if router := self._router:
            x = self._random(_FEW_TOKENS, router.weight.shape[1])
            ours, theirs = (_by_expert(each.route(x, router), router) for each in (kernels, self._reference))
            yield "route", ours, theirs, TOLERANCE[self.dtype]
        for operation, matrix in self._matrices.values():
            top_k = min(router.routing.top_k, matrix.experts) if router and operation.startswith("expert") else None
            in_fp8 = kernels.quantizes_activations(matrix)
            taller = [height * matrix.experts // (top_k or 1) + 1 for height in HEIGHTS[:-1]]
            for tokens in (_FEW_TOKENS, *(count for count in taller if count <= max_step_tokens)):
                x = self._random(tokens * (top_k or 1) if operation == "expert_linear" else tokens, matrix.inputs)
                # With inputs that FP8 already holds, the error of quantizing them cannot hide a kernel's own.
                x = _rounded_to_fp8(x) if in_fp8 else x
                assignment = [kernels.sort_pairs(self._assign(tokens, matrix, top_k), matrix.experts)] if top_k else []
                ours, theirs = (getattr(each, operation)(x, matrix, *assignment) for each in (kernels, self._reference))
                yield operation, ours, theirs, _FP8_TOLERANCE if in_fp8 else TOLERANCE[self.dtype]

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device).to(self.dtype)

    def _assign(self, tokens: int, matrix: Matrix, top_k: int) -> Assignment:
        weights, experts = self._random(tokens, matrix.experts).float().topk(top_k)
        return Assignment(experts, weights.softmax(1))


def _rounded_to_fp8(x: Tensor) -> Tensor:
    scales = x.float().abs().amax(1, keepdim=True) / FP8_MAX
    return ((x / scales).to(FP8).float() * scales).to(x.dtype)


def _by_expert(assignment: Assignment, router: Router) -> Tensor:
    """[tokens, experts]: the weights, in a form that does not depend on the order of a token's experts."""
    experts = torch.arange(len(router.weight), device=router.weight.device)
    return ((assignment.experts[..., None] == experts) * assignment.weights[..., None]).sum(1)
