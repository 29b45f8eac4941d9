"""How large a KV cache is when the operator has not said."""

_CPU_BYTES = 1 << 30  # unless one full context needs more
_CPU_SHARE = 0.25  # of the free memory
_GPU_SHARE = 0.85  # of the whole device, for all its models' weights and caches; the rest is for activations
_GPU_FREE_SHARE = 0.9  # of what is free, when other programs hold part of the device


def cpu_kv_bytes(free_bytes: int, context_bytes: int, share: float) -> float:
    return min(max(_CPU_BYTES, context_bytes), free_bytes * _CPU_SHARE * share)


def gpu_kv_bytes(free_bytes: int, total_bytes: int, weight_bytes: int, share: float) -> float:
    """The share is of the whole device and covers the weights, so it is the same whichever model loads first."""
    return min(total_bytes * _GPU_SHARE * share - weight_bytes, free_bytes * _GPU_FREE_SHARE)
