"""Feed-forward networks. Each has two halves, which are two segments of a forward pass."""

from collections.abc import Sequence
from typing import Any, Protocol

from slackwater.core.errors import StartupError
from slackwater.engine.models.interface import ForwardBatch, Weights
from slackwater.engine.models.layers.linear import GateUpLinear, RowParallelLinear
from slackwater.kernels.interface import AnyWeight, Kernels, QuantizedWeight, Routing

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

ExpertWeights = Sequence[Sequence[AnyWeight]]
"""Of the experts that this rank holds: every gate weight, then every up weight, then every down weight."""


class FeedForward(Protocol):
    def up(self, batch: ForwardBatch, x: Any) -> Any: ...

    def down(self, batch: ForwardBatch, from_up: Any) -> Any: ...


class MLP:
    """A SwiGLU network."""

    def __init__(self, kernels: Kernels, weights: Weights, name: str) -> None:
        self._gate_up_proj = GateUpLinear(kernels, weights, f"{name}.gate_proj", f"{name}.up_proj")
        self._down_proj = RowParallelLinear(kernels, weights, f"{name}.down_proj", weights.shard.mlp_width)

    def up(self, batch: ForwardBatch, x: Any) -> Any:
        return self._gate_up_proj(batch, x)  # [tokens, intermediate]

    def down(self, batch: ForwardBatch, from_up: Any) -> Any:
        return self._down_proj(batch, from_up)


class FusedMoE:
    """A mixture of SwiGLU experts. Each token goes through those that the router picks, and any shared ones."""

    def __init__(
        self,
        kernels: Kernels,
        weights: Weights,
        router: str,
        routing: Routing,
        experts: ExpertWeights,
        shared_experts: MLP | None = None,
    ) -> None:
        gates, ups, downs = experts
        if any(isinstance(each, QuantizedWeight) and each.input_order is not None for each in (*gates, *downs)):
            raise StartupError("Slackwater cannot run experts with activation order: choose desc_act false.")
        bias = weights[name][:] if (name := f"{router}.e_score_correction_bias") in weights else None
        shard, router_weight = weights.shard, weights.dequantized(router)
        local = shard.experts.within(len(router_weight)) if shard.expert_parallel else None
        self._router = kernels.router(router_weight, bias, routing, local)
        gates, ups = ([weights.part_of(each, outputs=shard.expert_width) for each in side] for side in (gates, ups))
        self._gate_up = kernels.gated_expert_matrices(gates, ups)
        self._down = kernels.expert_matrices([weights.part_of(each, inputs=shard.expert_width) for each in downs])
        self._shared = shared_experts

    def up(self, batch: ForwardBatch, x: Any) -> Any:
        assignment = batch.kernels.route(x, self._router)
        routed = batch.kernels.expert_swiglu(x, self._gate_up, assignment)
        return assignment, routed, self._shared.up(batch, x) if self._shared else None

    def down(self, batch: ForwardBatch, from_up: Any) -> Any:
        assignment, routed, shared = from_up
        out = batch.kernels.expert_linear(routed, self._down, assignment)
        if self._shared:
            out += self._shared.down(batch, shared)
        return out


def expert_weights(weights: Weights, name: str, count: int, projections: Sequence[str] = PROJECTIONS) -> ExpertWeights:
    """From a tensor for each expert and projection, or from the two stacked tensors that transformers can also save."""
    if f"{name}.gate_up_proj" in weights:
        return [*weights.stacked_experts(f"{name}.gate_up_proj", 2), *weights.stacked_experts(f"{name}.down_proj", 1)]
    own = weights.shard.experts.within(count)
    gates, ups, downs = ([f"{name}.{expert}.{projection}" for expert in own] for projection in projections)
    gates_and_ups = weights.linears([*gates, *ups])
    return [gates_and_ups[: len(own)], gates_and_ups[len(own) :], weights.linears(downs)]
