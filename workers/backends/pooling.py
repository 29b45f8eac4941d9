"""Turns a model's vectors or scores into the embeddings or the ranking that a request asked for."""

import numpy as np
from numpy.typing import NDArray

from slackwater.core.errors import Kind, RequestError
from slackwater.core.requests import EncodeRequest
from slackwater.core.results import PoolingOutput, Usage

Floats = NDArray[np.float32]


def to_pooling_output(
    request: EncodeRequest, usage: Usage, vectors: Floats, scores: list[float] | None, pooling: str | None
) -> PoolingOutput:
    """With a query and no `scores`, the first vector is the query's, and a score is a cosine."""
    if request.query is None:
        packed = tuple(vector.astype("<f4").tobytes() for vector in _truncate(vectors, request.dimensions))
        return PoolingOutput(usage, packed, pooling=pooling, form=request.form)
    return PoolingOutput(
        usage,
        scores=PoolingOutput.ranked(
            scores or (_normalize(vectors[1:]) @ _normalize(vectors[:1])[0]).tolist(), request.top_k
        ),
    )


def _truncate(vectors: Floats, dimensions: int | None) -> Floats:
    width = vectors.shape[1]
    if dimensions in (None, width):
        return vectors
    if dimensions and dimensions > width:
        raise RequestError(Kind.INVALID_REQUEST, f"`dimensions` must be at most this model's {width}.", "dimensions")
    return _normalize(vectors[:, :dimensions])


def _normalize(vectors: Floats) -> Floats:
    scaled: Floats = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    return scaled
