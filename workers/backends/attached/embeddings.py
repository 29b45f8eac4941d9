"""Embeddings and scores from an attached server."""

from collections.abc import Awaitable, Callable

import numpy as np

from slackwater.core.errors import Kind, RequestError
from slackwater.core.requests import EncodeRequest
from slackwater.core.results import Delta, Usage
from slackwater.workers.backends.attached.fields import pooling_fields
from slackwater.workers.backends.attached.server_info import ServerInfo
from slackwater.workers.backends.attached.upstream import ServerError
from slackwater.workers.backends.attached.wire import Body, usage_of
from slackwater.workers.backends.pooling import to_pooling_output

_QUEUED_TEXTS = 16
"""Texts per call for queued work. A server cannot preempt a call, so this bounds how long a sync request waits."""


async def encode(
    request: EncodeRequest, info: ServerInfo, ask: Callable[[str, Body], Awaitable[Body]], *, queued: bool
) -> Delta:
    if request.pooling:
        raise RequestError(Kind.INVALID_REQUEST, "An attached server sets its own `pooling`; leave it out.", "pooling")
    if request.forwarded and "prompt_name" in request.forwarded.fields:
        message = "An attached server takes no `prompt_name`; put the prompt's text before each text."
        raise RequestError(Kind.INVALID_REQUEST, message, "prompt_name")
    scoring = info.capabilities.task == "rerank"
    texts = request.texts if scoring or request.query is None else (request.query, *request.texts)
    extra = pooling_fields(request, info)
    rows, usage, step = [], Usage(), _QUEUED_TEXTS if queued else len(texts)
    try:
        for start in range(0, len(texts), step):
            some = texts[start : start + step]
            if scoring:
                answer = await ask("/v1/rerank", {"query": request.query, "documents": some} | extra)
                found = {each["index"]: each["relevance_score"] for each in answer["results"]}
            else:
                answer = await ask("/v1/embeddings", {"input": some} | extra)
                found = {each["index"]: each["embedding"] for each in answer["data"]}
            rows += [found[index] for index in range(len(some))]
            usage += usage_of(answer) or Usage()
        with np.errstate(over="ignore"):
            values = np.array(rows, np.float32)
        if values.ndim != (1 if scoring else 2) or not values.size or not np.isfinite(values).all():
            raise ValueError("not a finite number in each place")
        scores = [float(row) for row in rows] if scoring else None
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError):
        raise ServerError("an answer that is not in OpenAI's form") from None
    return Delta(usage=usage, pooling_output=to_pooling_output(request, usage, values, scores, None))
