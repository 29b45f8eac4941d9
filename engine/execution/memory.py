"""How large a KV cache is when the operator has not said."""

from slackwater.core.errors import StartupError
from slackwater.engine.models.fit import GPU_SHARE

WORKING_BYTES = 256 << 20  # what a step is taken to need where that has not been measured
_CPU_BYTES = 1 << 30  # unless one full context needs more
_CPU_SHARE = 0.25  # of the free memory
_GPU_FREE_SHARE = 0.9  # of what is free, when other programs hold part of the device


def cpu_kv_bytes(free_bytes: int, context_bytes: int, share: float) -> float:
    return min(max(_CPU_BYTES, context_bytes), free_bytes * _CPU_SHARE * share)


def gpu_kv_bytes(free_bytes: int, total_bytes: int, weight_bytes: int, share: float, working_bytes: int = 0) -> float:
    """`share` is of the whole device and covers the weights, so the result is the same whichever model loads first."""
    return min(total_bytes * GPU_SHARE * share - weight_bytes, free_bytes * _GPU_FREE_SHARE) - working_bytes


def blocks_in(name: str, kv_bytes: float, block_bytes: int, free_bytes: int) -> int:
    if not block_bytes <= kv_bytes <= free_bytes:
        raise StartupError(
            f"A KV cache of {max(kv_bytes, 0) / 2**20:.0f} MB cannot serve {name}: "
            f"raise its --memory-share, or set --kv-cache-mb between {-(-block_bytes >> 20)} and {free_bytes >> 20}."
        )
    return int(kv_bytes // block_bytes)
