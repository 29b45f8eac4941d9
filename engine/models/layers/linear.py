"""Linear layers. A model names their tensors and calls them; how the weights are read and stored is hidden here."""

from typing import Any

from slackwater.engine.models.interface import ForwardBatch, Weights
from slackwater.kernels.interface import Kernels


class Linear:
    def __init__(self, kernels: Kernels, weights: Weights, *names: str) -> None:
        """Several names are merged into one product, whose output is theirs side by side."""
        biases = [weights[f"{name}.bias"] for name in names] if f"{names[0]}.bias" in weights else []
        self._matrix = kernels.matrix(weights.linears(names), biases)

    def __call__(self, batch: ForwardBatch, x: Any) -> Any:
        return batch.kernels.linear(x, self._matrix)


class GateUpLinear:
    """The first half of a SwiGLU feed-forward network: silu(gate(x)) * up(x)."""

    def __init__(self, kernels: Kernels, weights: Weights, gate: str, up: str) -> None:
        self._matrix = kernels.gated_matrix(*weights.linears([gate, up]))

    def __call__(self, batch: ForwardBatch, x: Any) -> Any:
        return batch.kernels.swiglu(x, self._matrix)


class Embedding(Linear):
    """The table of token embeddings. Called as a linear layer, it is the output layer of a model that ties the two."""

    def __init__(self, kernels: Kernels, weights: Weights, name: str) -> None:
        self._matrix = kernels.embedding(*weights.linears([name]))

    def look_up(self, batch: ForwardBatch) -> Any:
        """[tokens, hidden], with the embeddings of the batch's images in their places."""
        embedded = batch.kernels.embed(self._matrix, batch.token_ids)
        for first, embeddings in batch.image_embeddings:
            embedded[first : first + len(embeddings)] = batch.kernels.vector(embeddings)
        return embedded
