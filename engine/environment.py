"""Defaults for the engine process's environment, which libraries read only as they load."""

ENGINE_ENV = {
    # A step's activations are freed and made again at every layer; keep glibc from returning them to the kernel.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    # A thread that spins for long at a barrier starves the very thread it waits for, once a neighbour takes a core.
    # Much shorter than this, and it falls asleep between the operations of one step.
    "GOMP_SPINCOUNT": "4000",
    # NumPy's own thread pool would compete with the kernels' for the same cores.
    "OPENBLAS_NUM_THREADS": "1",
}
