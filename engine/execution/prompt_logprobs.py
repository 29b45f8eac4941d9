"""The log probabilities of a prompt's tokens, from one step's logits on whichever device holds them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from slackwater.engine.outputs import PromptLogprobs
from slackwater.engine.scheduling.output import Scoring
from slackwater.kernels.interface import Ints


def start_scoring(
    logits: Tensor, scorings: dict[int, Scoring], upload: Callable[[Ints], Tensor] = torch.from_numpy
) -> Callable[[], list[PromptLogprobs]]:
    """Launch the work, and return a function to call once the device has done it.

    `scorings` is by request id, and `logits` has a row for each of their tokens, in order.
    """
    token_ids = upload(np.array([token_id for each in scorings.values() for token_id in each.token_ids], np.int64))
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    best = logprobs.topk(min(max(each.top for each in scorings.values()), logits.shape[1]))
    results = logprobs.gather(1, token_ids[:, None])[:, 0], best.indices, best.values
    on_host = [result.to("cpu", non_blocking=True) for result in results]

    def read() -> list[PromptLogprobs]:
        ends = np.cumsum([len(each.token_ids) for each in scorings.values()])[:-1]
        parts = zip(scorings.items(), *(np.split(result.numpy(), ends) for result in on_host), strict=True)
        return [
            PromptLogprobs(request_id, own, top_ids[:, : scoring.top], top[:, : scoring.top])
            for (request_id, scoring), own, top_ids, top in parts
        ]

    return read
