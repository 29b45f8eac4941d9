"""Linear layers. A model names their tensors and calls them; their weights' format and shard are hidden here."""

from collections.abc import Mapping
from typing import Any

from slackwater.engine.models.interface import ForwardBatch, Weights
from slackwater.engine.models.shard import WHOLE, Part
from slackwater.kernels.interface import Kernels


class Linear:
    _matrix: Any

    def __call__(self, batch: ForwardBatch, x: Any) -> Any:
        return batch.kernels.linear(x, self._matrix)


class ColumnParallelLinear(Linear):
    """Each rank computes a part of the outputs."""

    def __init__(self, kernels: Kernels, weights: Weights, parts: Mapping[str, Part]) -> None:
        """`parts` is by layer. Several layers are merged into one product, whose output is theirs side by side."""
        own, biases = [], []
        for (name, part), weight in zip(parts.items(), weights.linears(list(parts)), strict=True):
            own.append(weights.part_of(weight, outputs=part))
            if f"{name}.bias" in weights:
                outputs = part.within(weight.shape[0])
                biases.append(weights[f"{name}.bias"][outputs.start : outputs.stop])
        self._matrix = kernels.matrix(own, biases)


class ReplicatedLinear(ColumnParallelLinear):
    def __init__(self, kernels: Kernels, weights: Weights, name: str) -> None:
        super().__init__(kernels, weights, {name: WHOLE})


class RowParallelLinear(Linear):
    """Each rank multiplies a part of the inputs. The layer's output is the sum of theirs, so only one adds the bias."""

    def __init__(self, kernels: Kernels, weights: Weights, name: str, inputs: Part) -> None:
        biases = [weights[f"{name}.bias"]] if f"{name}.bias" in weights and inputs.number == 0 else []
        self._matrix = kernels.matrix([weights.part_of(weights.linears([name])[0], inputs=inputs)], biases)


class GateUpLinear:
    """The first half of a SwiGLU feed-forward network: silu(gate(x)) * up(x)."""

    def __init__(self, kernels: Kernels, weights: Weights, gate: str, up: str) -> None:
        own = (weights.part_of(each, outputs=weights.shard.mlp_width) for each in weights.linears([gate, up]))
        self._matrix = kernels.gated_matrix(*own)

    def __call__(self, batch: ForwardBatch, x: Any) -> Any:
        return batch.kernels.swiglu(x, self._matrix)


class VocabParallelEmbedding(Linear):
    """The embeddings of a rank's tokens. Called as a linear layer, it is the output layer of a model that ties them."""

    def __init__(self, kernels: Kernels, weights: Weights, name: str) -> None:
        (table,), part = weights.linears([name]), weights.shard.part
        self._matrix = kernels.embedding(weights.part_of(table, outputs=part))
        self._token_ids = None if part == WHOLE else part.within(table.shape[0])

    def look_up(self, batch: ForwardBatch) -> Any:
        """[tokens, hidden], with the batch's images in their places, and zeros for the tokens of other ranks."""
        embedded = batch.kernels.embed(self._matrix, batch.token_ids, self._token_ids)
        for first, embeddings in batch.image_embeddings:
            embedded[first : first + len(embeddings)] = batch.kernels.vector(embeddings)
        return embedded
