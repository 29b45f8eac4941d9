"""Compares the sampler on the device with the one on the host. This also compiles every variant of its kernels."""

import numpy as np
import torch

from slackwater.core.requests import Sampling
from slackwater.engine.execution.gpu.sampler import DeviceSampler
from slackwater.engine.execution.sampler import sample
from slackwater.engine.scheduling.output import SamplingMetadata

_LIKELY = 24
"""Tokens that share nearly all of a row's probability, so that rounding does not decide a draw."""

_DRAWS = {"top_k": Sampling(top_k=9), "top_p": Sampling(temperature=0.7, top_p=0.8), "min_p": Sampling(min_p=0.5)}
_PENALTIES = {
    "repetition_penalty": Sampling(temperature=0, repetition_penalty=2.0),
    "presence_penalty and frequency_penalty": Sampling(presence_penalty=1.0, frequency_penalty=2.0, top_p=0.9),
}
_STEPS = (_DRAWS, 0), (_PENALTIES, 3), (_PENALTIES, 4)
"""Parameters and output lengths: a draw from the logits themselves, a step that builds counts, and one that adds."""


def disagreements(vocab_size: int, device: str, dtype: torch.dtype, repeats: int = 8) -> list[str]:
    """The parameters with which the two choose different tokens from logits of `dtype`."""
    random, faults = np.random.default_rng(0), set()
    sampler = DeviceSampler(vocab_size, device, repeats * len(_PENALTIES))
    for cases, output_length in _STEPS:
        names, sequences, bitmasks = [*cases] * repeats, [], {}
        values = random.normal(-30, 1, (len(names), vocab_size))
        for row, name in enumerate(names):
            likely = np.random.default_rng(row).permutation(vocab_size)[:_LIKELY].tolist()
            values[row, likely] = np.sort(random.uniform(1, 3, len(likely)))[::-1]
            output = [likely[1], likely[1], likely[2], likely[3]][:output_length]
            sequences.append(SamplingMetadata(cases[name], row, 1 + output_length, likely[:1], output))
            if output_length == 3:
                bitmasks[row] = random.bytes(-(-vocab_size // 8))
        logits = torch.tensor(values).to(dtype)
        last = torch.tensor([(one.prompt_token_ids + one.output_token_ids)[-1] for one in sequences], device=device)
        chosen = sampler.start(logits.to(device), last, list(enumerate(sequences)), bitmasks).token_ids.tolist()
        for row, (name, one) in enumerate(zip(names, sequences, strict=True)):
            if chosen[row] != sample(logits[row].float().numpy(), one, bitmasks.get(row)).token_id:
                faults.add(f"{name} under a grammar" if bitmasks else name)
    return sorted(faults)
