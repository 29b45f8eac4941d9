"""How many sequences and tokens a step may have: what the operator has set, or else what suits the device."""

from typing import NamedTuple

from slackwater.core.settings import DEFAULT_SLOTS
from slackwater.engine.config import EngineConfig
from slackwater.engine.scheduling.cost_model import BatchShape, CostModel


class Limits(NamedTuple):
    slots: int
    step_tokens: int
    graph_tokens: int = 0


CPU_LIMITS = Limits(DEFAULT_SLOTS, step_tokens=192)

_GPU_SLOTS = (DEFAULT_SLOTS, 128, 256, 512)
_GPU_STEP_TOKENS = {2048: 0, 4096: 8 << 30, 8192: 32 << 30}  # each with the least memory beside the weights for it
MAX_GPU_STEP_TOKENS = max(_GPU_STEP_TOKENS)
_TYPICAL_CONTEXT = 512
_SAMPLER_BYTES = 96  # set aside for a slot, for each token of the vocabulary: logits, their copies and token counts
_NEARLY_BEST = 0.95
_LIVE_DECODES = 128
_GRAPH_TOKENS = 768  # Past this a step outlasts its launches, and padding it would only waste the device.


def cpu_limits(config: EngineConfig) -> Limits:
    return Limits(config.slots or CPU_LIMITS.slots, config.max_step_tokens or CPU_LIMITS.step_tokens)


def gpu_limits(config: EngineConfig, spare_bytes: float, token_bytes: int, vocab_size: int) -> Limits:
    """`spare_bytes` is the memory beside the weights, and `token_bytes` what the KV cache takes for one token."""
    slot_bytes = _TYPICAL_CONTEXT * token_bytes + _SAMPLER_BYTES * vocab_size
    fitting = (slots for slots in _GPU_SLOTS if slots * slot_bytes <= spare_bytes)
    slots = config.slots or max(fitting, default=DEFAULT_SLOTS)
    roomy = (tokens for tokens, least_bytes in _GPU_STEP_TOKENS.items() if least_bytes <= max(spare_bytes, 0))
    step_tokens = config.max_step_tokens or max(roomy)
    decodes = max(min(3 * slots, _GRAPH_TOKENS), slots + _LIVE_DECODES)  # Each of the three tiers has its own slots.
    return Limits(slots, step_tokens, min(config.max_graph_tokens or decodes, step_tokens))


def smallest_efficient(config: EngineConfig, most: Limits, cost_model: CostModel) -> Limits:
    """For a GPU: the fewest slots and tokens that reach nearly its best rate. More would only lengthen its steps."""

    def decodes_per_s(count: int) -> float:
        return count / cost_model.predict_s(BatchShape().plus_decodes(count, count * _TYPICAL_CONTEXT))

    def prefill_per_s(tokens: int) -> float:
        return tokens / cost_model.predict_s(BatchShape(tokens))

    def first_near_best(rates: dict[int, float]) -> int:
        return min(size for size, rate in rates.items() if rate >= _NEARLY_BEST * max(rates.values()))

    slots = config.slots or first_near_best({each: decodes_per_s(each) for each in _GPU_SLOTS if each <= most.slots})
    sizes = [size for size in cost_model.tokens if size >= min(2 * (slots + _LIVE_DECODES), most.step_tokens)]
    step_tokens = config.max_step_tokens or first_near_best({size: prefill_per_s(size) for size in sizes})
    return most._replace(slots=slots, step_tokens=step_tokens)
